//! Snapshots of the whole folder, without its provided files.

use donjon_protocol::fault::Fault;
use donjon_protocol::workload::SET_ASIDE;
use donjon_tree::{Error, MAX_SNAPSHOTS, REVERT_STEP, ROOT, RevertProgress, Snapshot, Stale, View};
use rustix::io::Errno;

use crate::Volume;
use crate::shared::SharedVolume;

impl Volume {
    /// The cost does not depend on the folder's size. The snapshot is on the host's disk when this
    /// returns.
    ///
    /// It holds every write that has returned, as the folder would after a crash of the workload.
    pub fn take_snapshot(&self) -> Result<Snapshot, Fault> {
        let snapshot =
            self.shared.change(0, |files| files.tree.take_snapshot()).map_err(explain)?;
        self.sync().map(|()| snapshot).inspect_err(|_| drop(self.drop_snapshot(snapshot.id)))
    }

    /// Oldest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.shared.state.lock().files.tree.snapshots().collect()
    }

    /// The data that only this snapshot held is freed in the background.
    pub fn drop_snapshot(&self, id: u32) -> Result<(), Fault> {
        self.shared.delete(|files| files.tree.drop_snapshot(id)).map_err(explain)?;
        self.sync()
    }

    /// Makes the folder what it was at this snapshot, and withdraws the provided files. The
    /// workload should be stopped, since its changes fail meanwhile. After a crash, the revert has
    /// either happened completely or not at all.
    ///
    /// It takes time in proportion to what has changed, and space for a second copy of what has
    /// been overwritten. Without that space, the later snapshots are dropped.
    pub fn revert(&self, id: u32) -> Result<(), Fault> {
        self.withdraw_all();
        // An earlier revert that failed midway is finished first.
        finish_rollback(&self.shared, |stale| self.invalidate(stale))?;
        self.shared.delete(|files| files.tree.begin_revert(id)).map_err(explain)?;
        finish_rollback(&self.shared, |stale| self.invalidate(stale))?;
        self.sync()
    }

    /// These snapshots are dropped before a write is refused for want of space.
    pub fn set_expendable(&self, ids: Vec<u32>) {
        self.shared.state.lock().expendable = ids;
    }

    /// Lets the workload read this snapshot, under the name [`SET_ASIDE`].
    pub fn show_snapshot(&self, id: Option<u32>) {
        let shown = id.map(View);
        if std::mem::replace(&mut self.shared.state.lock().files.shown, shown) != shown {
            self.invalidate(&[Stale::Name(ROOT, SET_ASIDE.into())]);
        }
    }
}

pub fn finish_rollback(shared: &SharedVolume, invalidate: impl Fn(&[Stale])) -> Result<(), Fault> {
    let mut progress = RevertProgress::default();
    while shared.state.lock().files.tree.reverting().is_some() {
        match shared.change(REVERT_STEP, |files| files.tree.revert(&mut progress)) {
            Err(Error::Refused(Errno::NOSPC)) => {
                shared.delete(|files| files.tree.turn_revert_into_rollback())?
            }
            step => invalidate(&step?.unwrap_or_default()),
        }
    }
    while let Some(stale) = shared.delete(|files| files.tree.restore())? {
        invalidate(&stale);
    }
    Ok(())
}

fn explain(error: Error) -> Fault {
    match error {
        Error::Refused(Errno::NOENT) => Fault::missing("the data folder has no such snapshot"),
        Error::Refused(Errno::BUSY) => Fault::failed("the data folder is being rolled back"),
        Error::Refused(Errno::MLINK) => {
            Fault::limit(format!("the data folder may have {MAX_SNAPSHOTS} snapshots; drop one"))
        }
        error => error.into(),
    }
}
