//! The ways into the sealed store: the platform's sealing key, a coordinator, and the owner.

use std::time::Duration;

use donjon_platforms::SealingKey;
use donjon_protocol::coordinator::Term;
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::identity::Unlock;
use donjon_protocol::session::Unlocking;
use donjon_protocol::state::{Protection, StoreKey};
use donjon_store::{Sealed, Store, Wrapping};
use parking_lot::Mutex;

use crate::access::Access;
use crate::cluster::ClusterState;
use crate::common::CommonParts;
use crate::coordinator::CoordinatorLink;
use crate::evidence::Attester;
use crate::flusher::Flusher;
use crate::shutdown::ShutdownControl;
use crate::state::CoreState;
use crate::supervision::Supervision;

/// The longest pause between two requests to be unlocked, by whether the coordinator has answered.
const LONGEST_PAUSE_IF_SILENT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE_IF_REFUSED: Duration = Duration::from_secs(60);

pub struct Unlocker {
    pub common: CommonParts,
    pub attester: &'static Attester,
    pub coordinator: Option<&'static CoordinatorLink>,
    pub access: &'static Access,
    pub cluster: &'static ClusterState,
    pub flusher: &'static Flusher,
    pub shutdown: &'static ShutdownControl,
    pub supervision: &'static Supervision,
    /// Held while the owner or the coordinator unlocks.
    pub unlocking: Mutex<()>,
}

/// An open store, or the reason why it stays locked.
type Opened = Result<Store, Fault>;

/// A pinned enclave chooses its own key, since its owner must not be able to make up its state.
fn own_key() -> StoreKey {
    StoreKey { salt: Nonce::random(), key: Secret::random() }
}

impl Unlocker {
    /// What a named enclave does as it starts. State that it cannot open is left as it is.
    pub fn unattended(&'static self) {
        if self.try_unattended().is_some() {
            // Without a thread the enclave waits for its owner.
            let _ = crate::spawn("donjon-unlock", || self.keep_asking());
        }
    }

    fn keep_asking(&self) {
        let mut pause = Duration::from_millis(100);
        loop {
            std::thread::sleep(pause);
            let _one_at_a_time = self.unlocking.lock();
            let is_locked = matches!(self.common.state.current(), CoreState::Locked { .. });
            let Some(longest) = is_locked.then(|| self.try_unattended()).flatten() else { return };
            pause = longest.min(2 * pause);
        }
    }

    /// If the coordinator may yet unlock the enclave, gives the longest pause before it is asked again.
    fn try_unattended(&self) -> Option<Duration> {
        let CommonParts { identity, host, state, .. } = self.common;
        let opened = Sealed::find(&host.launcher, identity).and_then(|found| {
            let Some(sealed) = found else { return Ok(Some(CoreState::Empty)) };
            match self.open_unattended(&sealed)? {
                Ok(store) => self.adopt(store).map(|()| None),
                Err(reason) => Ok(Some(CoreState::Locked { reason, sealed })),
            }
        });
        let closed = opened.unwrap_or_else(|fault| Some(CoreState::Broken(fault)))?;
        state.enter(closed.clone());
        let CoreState::Locked { reason, .. } = closed else { return None };
        match reason.kind {
            FaultKind::Host => Some(LONGEST_PAUSE_IF_SILENT),
            FaultKind::Refused => Some(LONGEST_PAUSE_IF_REFUSED),
            _ => None,
        }
    }

    /// The outer error says that the state is broken.
    fn open_unattended(&self, sealed: &Sealed) -> Result<Opened, Fault> {
        let identity = self.common.identity;
        let is_own = identity.unlock == Unlock::Platform && sealed.was_sealed_by(identity);
        let Some(coordinator) = self.coordinator.filter(|_| is_own) else {
            let store = self.open_by_platform(sealed)?;
            return Ok(store.ok_or_else(|| Fault::failed(self.why_locked(sealed))));
        };
        let mut store = match coordinator.store_key(sealed.salt()) {
            Ok(key) => sealed.open(key)?,
            Err(reason) => return Ok(Err(reason)),
        };
        store.coordinate(coordinator);
        let term = coordinator.claim(store.found_position(), false);
        Ok(term.and_then(|term| coordinator.begin(&store, term)).map(|()| store))
    }

    /// A pinned enclave's owner cannot unlock it, so it opens state of earlier microcode by itself.
    /// Any other enclave waits for its owner, who checks the new platform and the state first.
    fn open_by_platform(&self, sealed: &Sealed) -> Result<Option<Store>, Fault> {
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
        let is_kept = identity.unlock == Unlock::Platform && self.coordinator.is_none();
        is_kept.then(|| host.platform.sealing_key(&host.launcher)).transpose()
    }

    pub fn by_owner(&self, keys: Unlocking) -> Result<(), Fault> {
        let CommonParts { identity, host, state, .. } = self.common;
        let _one_at_a_time = self.unlocking.lock();
        let pinned = identity.pin.is_some();
        let wrapping = || self.sealing_key().map(|key| key.map(Wrapping::from));
        let (mut store, term) = match state.current() {
            CoreState::Empty => {
                let term = self.coordinator.map(|it| it.claim(None, true)).transpose()?;
                let key = if pinned { own_key() } else { keys.fresh };
                (Store::create(&host.launcher, identity, &key, wrapping()?.as_ref())?, term)
            }
            CoreState::Locked { reason, .. } if pinned => {
                return Err(Fault::refused(format!(
                    "{reason}, and a pinned enclave takes no state from its owner; \
                     run its own bundle where it ran before, or remove it and start it afresh"
                )));
            }
            CoreState::Locked { sealed, .. } => {
                let key = keys.current.ok_or(Fault::failed("the key is missing"))?;
                // A term that was begun and not recorded has left a newer root.
                let again =
                    self.coordinator.map(|_| Sealed::find(&host.launcher, identity)).transpose()?;
                let sealed = again.flatten().unwrap_or(sealed);
                let store = sealed.open(key)?;
                let is_checked_alone = keys.seen.is_some() && keys.recorded.is_none();
                keys.seen.as_ref().map_or(Ok(()), |seen| store.check(seen))?;
                keys.recorded.map_or(Ok(()), |it| it.require(store.found_position().as_ref()))?;
                let is_alike = Protection::of(&sealed.salt()) == Protection::of(&keys.fresh.salt);
                let is_same = is_alike && sealed.was_sealed_by(identity);
                let term = self.claim_for_owner(&store, is_same, is_checked_alone)?;
                let store = match wrapping()? {
                    _ if is_same && !sealed.has_platform_wrap() => store,
                    // Each boot needs this, so it must work on a full disk too.
                    Some(it) if is_same && !it.sealing_key.outlasts_boot => {
                        store.rewrap(identity, &it)
                    }
                    wrapping => store.rekey(identity, &keys.fresh, wrapping.as_ref())?,
                };
                (store, term)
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
        if let Some(coordinator) = self.coordinator {
            store.coordinate(coordinator);
            // After a failure it runs as it would without a term.
            let _ = term.map(|term| coordinator.begin(&store, term));
        }
        self.adopt(store)?;
        self.flusher.flush_audit();
        Ok(())
    }

    /// If the coordinator gives no verdict, the enclave's own state opens without a term. It can then be
    /// read, and nothing is acknowledged until the coordinator has given one.
    fn claim_for_owner(
        &self,
        store: &Store,
        is_own: bool,
        is_checked_alone: bool,
    ) -> Result<Option<Term>, Fault> {
        let Some(coordinator) = self.coordinator else { return Ok(None) };
        match coordinator.claim(store.found_position(), true) {
            Err(fault) if is_own && fault.kind != FaultKind::State => {
                if is_checked_alone {
                    coordinator.vouch();
                }
                Ok(None)
            }
            claimed => claimed.map(Some),
        }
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
        if let (Some(coordinator), shutdown) = (self.coordinator, self.shutdown) {
            crate::spawn("donjon-heartbeat", || shutdown.abort(coordinator.await_fence(store)))?;
        }
        if state.is_core_alone {
            state.enter(CoreState::Stopped);
            return Ok(());
        }
        self.supervision.start(store)
    }
}
