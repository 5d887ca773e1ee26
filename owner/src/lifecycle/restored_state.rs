//! Tells the owner which keys and grants have come back with older state.

use anyhow::Result;
use donjon_admin::Restoration;
use donjon_protocol::identity::Name;
use donjon_protocol::keys::KeyInfo;
use donjon_protocol::text::Escaped;

use crate::Owner;

pub fn tell_of_keys(owner: &Owner, name: &Name, keys: &[KeyInfo]) -> Result<()> {
    const MOST_NAMED: usize = 20;
    let labels = keys.iter().take(MOST_NAMED).map(|key| format!("`{}`", Escaped(&key.label)));
    let labels = Vec::from_iter(labels).join(", ");
    let held = match keys.len() {
        0 => "no keys".into(),
        1 => format!("the key {labels}"),
        2..=MOST_NAMED => format!("the keys {labels}"),
        count => format!("{count} keys, which `donjon key list --in {name}` shows"),
    };
    let since = match donjon_admin::cluster::replicas(owner, name)? {
        Some(_) => "it now catches up with its cluster on the keys made and deleted since",
        None => "any key that was deleted since is back, and any that was made since is gone",
    };
    owner.notice(format!("this state has {held}; {since}"));
    Ok(())
}

pub fn tell_of_undone_grants(owner: &Owner, restoration: &Restoration) {
    for caller in &restoration.undone {
        owner.notice(format!(
            "the grant of `{caller}` in this state was revoked or changed since, and stays so"
        ));
    }
}

pub fn tell_of_grants(owner: &Owner, name: &Name, restoration: &Restoration) {
    tell_of_undone_grants(owner, restoration);
    for caller in &restoration.unchecked {
        owner.notice(format!(
            "this state has a grant for `{caller}`, and this machine has no list of grants to \
             check it against; if it was revoked since, run `donjon revoke {name} {caller}`"
        ));
    }
}
