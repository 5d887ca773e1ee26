//! Snapshots of all that a workload has stored: `/data`, and its sealed storage.

use donjon_protocol::fault::Fault;
use donjon_store::Store;

use super::ledger::DeployLedger;
use crate::sandbox::{Snapshots, WorkloadSandbox};
use crate::storage::WorkloadStorage;

/// A snapshot's copy of the sealed storage is the journal of this name plus the snapshot's id.
const COPY_PREFIX: &str = "storage-at-";

pub struct DataSnapshots {
    /// Without a sandbox there are no snapshots.
    pub sandbox: Option<&'static dyn WorkloadSandbox>,
    pub storage: &'static WorkloadStorage,
}

fn copy_of(id: u32) -> String {
    format!("{COPY_PREFIX}{id}")
}

fn copy_journal(store: &Store, from: &str, to: &str) -> Result<(), Fault> {
    if store.size(from) + store.size(to) == 0 {
        return Ok(());
    }
    let mut draft = store.draft()?;
    store.read(from).try_for_each(|record| draft.push(&record?))?;
    store.commit(|change| change.install(to, draft))
}

impl DataSnapshots {
    fn of_folder(&self) -> Option<&dyn Snapshots> {
        self.sandbox.map(|sandbox| sandbox.snapshots())
    }

    /// The snapshots of `/data` alone.
    pub fn require_folder(&self) -> Result<&dyn Snapshots, Fault> {
        self.of_folder().ok_or(Fault::failed("this platform has no snapshots"))
    }

    /// `None` on a platform that has no snapshots.
    pub fn list(&self) -> Option<Vec<u32>> {
        self.of_folder().map(|it| it.list())
    }

    pub fn has(&self, id: u32) -> bool {
        self.list().is_some_and(|all| all.contains(&id))
    }

    /// No workload may be running. `None` on a platform that has no snapshots.
    pub fn take(&self, store: &Store) -> Result<Option<u32>, Fault> {
        let Some(snapshots) = self.of_folder() else { return Ok(None) };
        let id = snapshots.take()?;
        copy_journal(store, &self.storage.journal(), &copy_of(id)).map(|()| Some(id))
    }

    /// A failure can leave it half done. It is safe to repeat, and must then be repeated.
    pub fn revert(&self, store: &Store, id: u32) -> Result<(), Fault> {
        self.require_folder()?.revert(id)?;
        self.storage.close();
        copy_journal(store, &copy_of(id), &self.storage.journal())
    }

    /// Removes the snapshots that the ledger does not name, and removes from the ledger the
    /// snapshots that are gone.
    pub fn tidy(&self, store: &Store) -> Result<(), Fault> {
        let (ledger, all) = (DeployLedger::read(store)?, self.list());
        let (needed, all) = (ledger.needed_snapshots(), all.unwrap_or_default());
        let mut spare =
            Vec::from_iter(ledger.previous_snapshot().into_iter().chain(ledger.set_aside));
        spare.retain(|id| !needed.contains(id));
        let (kept, unused): (Vec<u32>, Vec<u32>) =
            all.iter().partition(|id| needed.contains(id) || spare.contains(id));
        let copies = Vec::from_iter(kept.iter().map(|id| copy_of(*id)));
        let is_used = |journal: &str| {
            !journal.starts_with(COPY_PREFIX) || copies.iter().any(|it| it == journal)
        };
        let is_stale = spare.iter().any(|id| !kept.contains(id));
        if let Some(snapshots) = self.of_folder() {
            snapshots.arrange(spare, ledger.set_aside);
            unused.into_iter().try_for_each(|id| snapshots.remove(id))?;
        }
        if is_stale || !store.journals().iter().all(|it| is_used(it)) {
            DeployLedger::edit(store, |ledger, change| {
                change.retain_journals(is_used);
                ledger.forget_snapshots(|id| !kept.contains(&id));
                Ok(())
            })?;
        }
        Ok(())
    }
}
