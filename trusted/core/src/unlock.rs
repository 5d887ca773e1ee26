//! The two ways into the sealed store: the platform's sealing key, and the owner.

use donjon_platforms::SealingKey;
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Unlock;
use donjon_protocol::session::Unlocking;
use donjon_protocol::state::{Protection, StoreKey};
use donjon_store::{Sealed, Store, Wrapping};
use parking_lot::Mutex;

use crate::access::Access;
use crate::cluster::ClusterState;
use crate::common::CommonParts;
use crate::evidence::Attester;
use crate::flusher::Flusher;
use crate::state::CoreState;
use crate::supervision::Supervision;

pub struct Unlocker {
    common: CommonParts,
    attester: &'static Attester,
    access: &'static Access,
    cluster: &'static ClusterState,
    flusher: &'static Flusher,
    supervision: &'static Supervision,
    /// Held while the owner's request to unlock is served.
    unlocking: Mutex<()>,
}

/// A pinned enclave chooses its own key, since its owner must not be able to make up its state.
fn own_key() -> StoreKey {
    StoreKey { salt: Nonce::random(), key: Secret::random() }
}

impl Unlocker {
    pub fn new(
        common: CommonParts,
        attester: &'static Attester,
        access: &'static Access,
        cluster: &'static ClusterState,
        flusher: &'static Flusher,
        supervision: &'static Supervision,
    ) -> Self {
        let unlocking = Mutex::default();
        Self { common, attester, access, cluster, flusher, supervision, unlocking }
    }

    /// What a named enclave does as it starts. State that it cannot open is left as it is.
    pub fn unattended(&self) {
        let CommonParts { identity, host, state, .. } = self.common;
        let opened = Sealed::find(&host.launcher, identity).and_then(|found| {
            let Some(sealed) = found else { return Ok(Some(CoreState::Empty)) };
            match self.open_unattended(&sealed)? {
                Some(store) => self.adopt(store).map(|()| None),
                None => Ok(Some(CoreState::Locked { reason: self.why_locked(&sealed), sealed })),
            }
        });
        if let Some(closed) = opened.unwrap_or_else(|fault| Some(CoreState::Broken(fault))) {
            state.enter(closed);
        }
    }

    /// A pinned enclave's owner cannot unlock it, so it opens state of earlier microcode by itself.
    /// Any other enclave waits for its owner, who checks the new platform and the state first.
    fn open_unattended(&self, sealed: &Sealed) -> Result<Option<Store>, Fault> {
        let CommonParts { identity, host, .. } = self.common;
        let Some(current) = self.sealing_key()? else { return Ok(None) };
        let is_pinned = identity.pin.is_some();
        let earlier = sealed.cpusvn().filter(|it| is_pinned && Some(*it) != current.cpusvn);
        let key = match earlier {
            None if sealed.cpusvn() != current.cpusvn => None,
            None => sealed.unwrap_key(&current.key),
            Some(cpusvn) => {
                let earlier = host.platform.earlier_sealing_key(&host.launcher, cpusvn);
                earlier.and_then(|it| sealed.unwrap_key(&it.key))
            }
        };
        let Some(key) = key else { return Ok(None) };
        let mut store = sealed.open(key)?;
        let earlier_cpusvn = sealed.lowest_cpusvn().filter(|it| Some(*it) != current.cpusvn);
        if earlier.is_some() {
            // Whoever breaks the earlier microcode must not read what is written after this.
            let wrapping = Wrapping { sealing_key: current, earlier_cpusvn };
            store = store.rekey(identity, &own_key(), Some(&wrapping))?;
        }
        if let Some(cpusvn) = earlier_cpusvn {
            self.attester.set_lowest_cpusvn(cpusvn);
        }
        Ok(Some(store))
    }

    fn why_locked(&self, sealed: &Sealed) -> &'static str {
        if !sealed.was_sealed_by(self.common.identity) {
            "its state was sealed under another measurement"
        } else if self.common.identity.unlock == Unlock::Owner {
            "it waits for its owner at each boot"
        } else if matches!(self.sealing_key(), Ok(Some(SealingKey { outlasts_boot: false, .. }))) {
            "its VM has booted again, and has no sealing key that outlasts a boot"
        } else {
            "the platform's sealing key has changed"
        }
    }

    fn sealing_key(&self) -> Result<Option<SealingKey>, Fault> {
        let CommonParts { identity, host, .. } = self.common;
        match identity.unlock {
            Unlock::Platform => host.platform.sealing_key(&host.launcher).map(Some),
            Unlock::Owner => Ok(None),
        }
    }

    pub fn by_owner(&self, keys: Unlocking) -> Result<(), Fault> {
        let CommonParts { identity, host, state, .. } = self.common;
        let _one_at_a_time = self.unlocking.lock();
        let pinned = identity.pin.is_some();
        let wrapping = || self.sealing_key().map(|key| key.map(Wrapping::from));
        let store = match state.current() {
            CoreState::Empty => {
                let key = if pinned { own_key() } else { keys.fresh };
                Store::create(&host.launcher, identity, &key, wrapping()?.as_ref())?
            }
            CoreState::Locked { reason, .. } if pinned => {
                return Err(Fault::refused(format!(
                    "{reason}, and a pinned enclave takes no state from its owner; \
                     run its own bundle where it ran before, or remove it and start it afresh"
                )));
            }
            CoreState::Locked { sealed, .. } => {
                let key = keys.current.ok_or(Fault::failed("the key is missing"))?;
                let store = sealed.open(key)?;
                keys.seen.map_or(Ok(()), |seen| store.check(&seen))?;
                let is_alike = Protection::of(&sealed.salt()) == Protection::of(&keys.fresh.salt);
                let is_same = is_alike && sealed.was_sealed_by(identity);
                match wrapping()? {
                    _ if is_same && !sealed.has_platform_wrap() => store,
                    // Each boot needs this, so it must work on a full disk too.
                    Some(it) if is_same && !it.sealing_key.outlasts_boot => {
                        store.rewrap(identity, &it)
                    }
                    wrapping => store.rekey(identity, &keys.fresh, wrapping.as_ref())?,
                }
            }
            CoreState::Broken(fault) => return Err(fault),
            CoreState::Booting
            | CoreState::Running
            | CoreState::Restarting
            | CoreState::Stopped => {
                self.flusher.flush_audit();
                return Ok(());
            }
        };
        self.adopt(store)?;
        self.flusher.flush_audit();
        Ok(())
    }

    /// Has each part read its state from the open store, and then begins the boot.
    fn adopt(&self, store: Store) -> Result<(), Fault> {
        let CommonParts { identity, logs, state, .. } = self.common;
        self.access.restore(&store)?;
        // Members of a cluster run code in each other. So a pinned enclave is never a member, even
        // if forged state says so.
        if identity.pin.is_none() {
            self.cluster.restore(&store)?;
        }
        logs.audit.restore(&store)?;
        state.history.restore(&store, !state.is_core_alone)?;
        let store = state.set_store(store);
        if state.is_core_alone {
            state.enter(CoreState::Stopped);
            return Ok(());
        }
        self.supervision.start(store)
    }
}
