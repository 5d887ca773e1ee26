//! What a caller remembers of an enclave that has had a coordinator.
//!
//! The bundle from before can still open its old disk, and shows an endorsement that old tokens accept.
//! So once a caller has seen the change, it refuses what was endorsed before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use donjon_local_files::Home;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::encoding::Stored;
use donjon_protocol::evidence::Endorsement;
use donjon_protocol::identity::{Identity, Name};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::{Error, Result};

#[derive(Clone, Copy, Encode, Decode)]
struct SeenCoordinator {
    /// `None` once the enclave has left its coordinator.
    #[n(0)]
    key: Option<PublicKey>,
    /// The serial of the first endorsement that was seen with it.
    #[n(1)]
    since: u64,
}

impl Stored for SeenCoordinator {
    const FORMAT: &'static str = "seen coordinator";
}

/// It is kept in memory too, for a program that has no home or cannot write it.
#[derive(Clone, Default)]
pub struct SeenCoordinators(Arc<Mutex<BTreeMap<Name, SeenCoordinator>>>);

impl SeenCoordinators {
    /// Call it with what a verified enclave has shown.
    pub fn check(&self, home: &Home, identity: &Identity, shown: &Endorsement) -> Result<()> {
        let Endorsement { name, serial, .. } = shown;
        let path = home.seen_coordinator(&identity.owner, name);
        // Another thread may have held the lock during a fork.
        let memory = || self.0.try_lock_for(std::time::Duration::from_millis(100));
        let saved = donjon_local_files::load::<SeenCoordinator>(&path).ok().flatten();
        let remembered = memory().and_then(|it| it.get(name).copied());
        let seen = saved.into_iter().chain(remembered).max_by_key(|it| it.since);
        let key = identity.coordinator.as_ref().map(|it| it.key);
        let newest = match seen {
            Some(seen) if *serial < seen.since && (key.is_none() || key != seen.key) => {
                return Err(Error::Untrusted(format!(
                    "`{name}` runs a bundle from before its coordinator was added or changed, so its \
                     state may be an older copy"
                )));
            }
            Some(seen) if key == seen.key => seen,
            None if key.is_none() => return Ok(()),
            _ => SeenCoordinator { key, since: *serial },
        };
        memory().iter_mut().for_each(|it| _ = it.insert(name.clone(), newest));
        if saved.is_none_or(|it| it.since < newest.since) {
            let _ = donjon_local_files::save(&path, &newest);
        }
        Ok(())
    }
}
