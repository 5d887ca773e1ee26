//! Asks before `donjon rm` destroys private keys.

use anyhow::{Context as _, Result, ensure};
use donjon_admin::Opening;
use donjon_host::bundle::Label;
use donjon_host::standalone::{LABEL, SEALED};
use donjon_protocol::identity::Name;
use donjon_protocol::keys::KeyInfo;
use donjon_session::record::{Location, Record};

use crate::packing::Bundle;
use crate::records::{is_remote, packed_here};
use crate::{Owner, place};

const MOST_LISTED: usize = 20;

pub fn to_destroy_keys(
    owner: &Owner,
    name: &Name,
    record: Option<Record>,
    forget: bool,
) -> Result<()> {
    let folder = owner.home.enclave(name);
    let is_here = !donjon_local_files::names_in(&folder.join(SEALED))?.is_empty();
    let record = record.filter(|record| record.token.is_none());
    if !is_here && (forget || !record.as_ref().is_some_and(is_remote)) {
        return Ok(());
    }
    let label = || donjon_local_files::load::<Label>(&folder.join(LABEL)).ok().flatten();
    let kind = record.as_ref().and_then(|record| Some(record.packed.as_ref()?.identity.kind));
    if kind.or_else(|| Some(label()?.identity.kind)).is_some_and(|kind| kind.runs_code()) {
        return Ok(());
    }
    let keys = record.context("it has another owner").and_then(|it| keys_of(owner, name, it));
    owner.notice(match keys {
        Ok(keys) if keys.is_empty() => return Ok(()),
        Ok(keys) => format!("`{name}` holds these private keys:{}", list(&keys)),
        Err(error) => format!("`{name}` may hold private keys, which cannot be listed: {error:#}"),
    });
    ensure!(
        owner.console.can_ask(),
        "nothing is deleted; `donjon rm {name} --force` destroys its copy of them"
    );
    owner.console.confirm(&format!("Remove `{name}`, and destroy its copy of them for good?"))
}

fn keys_of(owner: &Owner, name: &Name, record: Record) -> Result<Vec<KeyInfo>> {
    let is_stopped =
        matches!(record.place, Location::Local { .. }) && !place::runs_here(owner, name);
    if is_stopped {
        let bundle = Bundle::again(owner, name, packed_here(name, &record)?)?;
        place::launch(owner, name, &record, &bundle)?;
    }
    let keys = owner.enclave_with(name, record).and_then(|enclave| {
        let mut session = enclave.impatient().open(Opening::Routine)?;
        let runs_code = session.attested().identity.kind.runs_code();
        Ok(if runs_code { Vec::new() } else { session.keys()? })
    });
    if is_stopped {
        place::stop_here(owner, name)?;
    }
    keys
}

fn list(keys: &[KeyInfo]) -> String {
    let lines =
        keys.iter().take(MOST_LISTED).map(|it| format!("\n  {} ({})", it.label, it.key_type));
    let more = keys.len().checked_sub(MOST_LISTED).filter(|more| *more > 0);
    lines.chain(more.map(|more| format!("\n  and {more} more"))).collect()
}
