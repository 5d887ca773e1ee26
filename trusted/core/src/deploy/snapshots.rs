//! Snapshots of all that a workload has stored: `/data`, and its sealed storage.

use donjon_protocol::fault::Fault;

use super::ledger::DeployLedger;
use crate::Enclave;
use donjon_store::Store;

/// Before a snapshot's id, in the name of its copy of the sealed storage.
const COPY_PREFIX: &str = "storage-at-";

/// Those of `/data`.
pub trait Snapshots {
    fn list(&self) -> Vec<u32>;

    /// It is on the host's disk when this returns.
    fn take(&self) -> Result<u32, Fault>;

    /// Makes the folder what it was then. The later snapshots stay, if there is room for that.
    fn revert(&self, id: u32) -> Result<(), Fault>;

    fn remove(&self, id: u32) -> Result<(), Fault>;

    /// The `expendable` ones make way when the disk is full. `set_aside` is shown to the workload.
    fn arrange(&self, expendable: Vec<u32>, set_aside: Option<u32>);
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

impl Enclave {
    pub(super) fn snapshots(&self) -> Option<&dyn Snapshots> {
        self.image.sandbox().map(|sandbox| sandbox.snapshots())
    }

    pub(super) fn require_snapshots(&self) -> Result<&dyn Snapshots, Fault> {
        self.snapshots().ok_or(Fault::failed("this platform has no snapshots"))
    }

    pub(super) fn has_snapshot(&self, id: u32) -> bool {
        self.snapshots().is_some_and(|it| it.list().contains(&id))
    }

    /// No workload may be running. `None` on a platform that has no snapshots.
    pub(super) fn take_snapshot(&self, store: &Store) -> Result<Option<u32>, Fault> {
        let Some(snapshots) = self.snapshots() else { return Ok(None) };
        let id = snapshots.take()?;
        copy_journal(store, &self.storage_journal(), &copy_of(id)).map(|()| Some(id))
    }

    /// It can be repeated, and must be if it fails.
    pub(super) fn revert(&self, store: &Store, id: u32) -> Result<(), Fault> {
        self.require_snapshots()?.revert(id)?;
        *self.storage.lock() = None;
        copy_journal(store, &copy_of(id), &self.storage_journal())
    }

    /// Removes the snapshots that the ledger does not name, and has it forget those that are gone.
    pub(super) fn tidy_snapshots(&self, store: &Store) -> Result<(), Fault> {
        let (ledger, all) = (DeployLedger::read(store)?, self.snapshots().map(|it| it.list()));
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
        if let Some(snapshots) = self.snapshots() {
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
