//! What is deployed: the sealed ledger, the deployments' files, and the snapshots that go with
//! them.

pub mod layers;
mod ledger;
mod snapshots;

use std::collections::BTreeMap;

use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use donjon_protocol::workload::{Contents, Part};
use parking_lot::{Mutex, RwLockReadGuard};

pub use self::ledger::{DeployLedger, Proposal, Trial};
pub use self::snapshots::DataSnapshots;
use crate::image::Deployment;
use crate::state::StateTracker;

/// The deployments that the workload runs.
pub struct Deployed {
    identity: &'static Identity,
    state: &'static StateTracker,
    running: Mutex<Vec<Deployment>>,
    /// The deployments' environment variables, which the owner's programs get too.
    pub(crate) variables: Mutex<BTreeMap<String, String>>,
}

impl Deployed {
    pub(crate) fn new(identity: &'static Identity, state: &'static StateTracker) -> Self {
        Self { identity, state, running: Mutex::default(), variables: Mutex::default() }
    }

    /// Oldest first.
    pub(crate) fn running(&self) -> Vec<Deployment> {
        self.running.lock().clone()
    }

    pub(crate) fn set_running(&self, deployments: Vec<Deployment>) {
        *self.running.lock() = deployments;
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        self.running.lock().iter().map(|it| it.id).collect()
    }

    pub(crate) fn newest(&self) -> Option<Deployment> {
        self.running.lock().last().cloned()
    }

    pub(crate) fn merged_contents(&self) -> Contents {
        layers::merged(&self.running.lock())
    }

    /// Returns the guard of [`StateTracker::hold_boot`].
    pub(crate) fn wait_until_callable(&self) -> Result<RwLockReadGuard<'static, ()>, Fault> {
        let boot = self.state.hold_boot()?;
        match self.identity.pin.is_some() && self.running.lock().is_empty() {
            true => Err(Fault::failed("the pinned code has not been deployed yet")),
            false => Ok(boot),
        }
    }

    /// The bytes of the newest deployment, for an image whose deployments are one file.
    pub(crate) fn newest_file(&self) -> Result<Vec<u8>, Fault> {
        let id = self.newest().ok_or(Fault::missing("nothing is deployed"))?.id;
        let mut file = Vec::new();
        for parts in layers::decoded(self.state.store()?.read(&layers::journal(id))) {
            for part in parts? {
                if let Part::Data(bytes) = part {
                    file.extend_from_slice(&bytes);
                }
            }
        }
        Ok(file)
    }

    /// The deployments that have passed their trial, and either still run or can be rolled back to.
    pub fn proven(&self) -> Vec<u64> {
        let DeployLedger { current, previous, .. } =
            self.state.store().and_then(DeployLedger::read).unwrap_or_default();
        previous.into_iter().flat_map(|(layers, _)| layers).chain(current).map(|it| it.id).collect()
    }

    pub(crate) fn is_on_trial(&self) -> bool {
        let has_trial = |store| DeployLedger::read(store).is_ok_and(|it| it.trial.is_some());
        self.state.open_store().is_some_and(has_trial)
    }

    /// To be called before a workload first deals with the outside. The data that a trial has
    /// written then stays even if the trial fails, since somebody may act on what they have seen.
    pub fn note_contact(&self) {
        let Ok(store) = self.state.store() else { return };
        if DeployLedger::read(store).is_ok_and(|it| it.trial.is_some_and(|it| !it.is_exposed)) {
            // This fails only if the ledger cannot be read, and it has just been read.
            let _ = DeployLedger::force_edit(store, |ledger| {
                ledger.trial.iter_mut().for_each(|it| it.is_exposed = true)
            });
        }
    }
}
