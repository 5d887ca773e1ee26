//! Snapshots of the whole folder, without its provided files.

use donjon_protocol::fault::Fault;
use donjon_protocol::workload::SET_ASIDE;
use donjon_tree::{
    Entry, Error, Inode, MAX_SNAPSHOTS, Number, Place, REVERT_STEP, ROOT, RevertProgress, Snapshot,
    Stale, Tree, View,
};
use rustix::io::Errno;

use crate::Volume;
use crate::shared::Shared;

impl Volume {
    /// Its cost does not depend on the folder's size. It is on the host's disk when this returns.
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

    pub fn read_snapshot(&self, id: u32) -> Result<SnapshotReader<'_>, Fault> {
        let snapshot = self.snapshots().into_iter().find(|it| it.id == id);
        let view = snapshot.ok_or_else(|| explain(Errno::NOENT.into()))?.view();
        Ok(SnapshotReader { shared: &self.shared, view })
    }

    /// What only it held is freed in the background.
    pub fn drop_snapshot(&self, id: u32) -> Result<(), Fault> {
        self.shared.delete(|files| files.tree.drop_snapshot(id)).map_err(explain)?;
        self.sync()
    }

    /// Makes the folder what it was at this snapshot, which stays. All later ones are dropped, and
    /// the provided files are withdrawn. The workload should be stopped: its changes fail meanwhile.
    ///
    /// It takes time in proportion to what has changed. After a crash it is whole or not begun.
    pub fn roll_back(&self, id: u32) -> Result<(), Fault> {
        self.read_snapshot(id)?;
        self.withdraw_all();
        if !self.shared.state.lock().files.tree.is_rolling_back() {
            self.shared.delete(|files| files.tree.begin_rollback(id)).map_err(explain)?;
        } else if self.snapshots().last().is_none_or(|it| it.id != id) {
            return Err(explain(Errno::BUSY.into()));
        }
        finish_rollback(&self.shared, |stale| self.invalidate(stale))?;
        self.sync()
    }

    /// Like [`Volume::roll_back`], but the later snapshots stay. That takes room for a second copy
    /// of what has been written over. Without such room, they are dropped after all.
    pub fn revert(&self, id: u32) -> Result<(), Fault> {
        self.withdraw_all();
        // One that has failed is finished first.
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

pub fn finish_rollback(shared: &Shared, invalidate: impl Fn(&[Stale])) -> Result<(), Fault> {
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

/// Names files by their inode numbers, from [`ROOT`](crate::ROOT) down. All of it fails once the
/// snapshot is dropped.
pub struct SnapshotReader<'a> {
    shared: &'a Shared,
    view: View,
}

impl SnapshotReader<'_> {
    fn with<T>(&self, read: impl FnOnce(&mut Tree) -> donjon_tree::Result<T>) -> Result<T, Fault> {
        Ok(self.shared.read(|files| read(&mut files.tree))?)
    }

    pub fn find(&self, directory: Number, name: &[u8]) -> Result<Option<Number>, Fault> {
        self.with(|tree| tree.find(self.view, Place { directory, name }))
    }

    pub fn inode(&self, number: Number) -> Result<Inode, Fault> {
        self.with(|tree| tree.inode(self.view, number))
    }

    /// Some of the entries past a position, which is 0 at first; none only at the end.
    pub fn list(&self, directory: Number, after: u64) -> Result<Vec<Entry>, Fault> {
        self.with(|tree| tree.list(self.view, directory, after))
    }

    pub fn link_target(&self, number: Number) -> Result<Vec<u8>, Fault> {
        self.with(|tree| tree.link_target(self.view, number))
    }

    /// Up to 1M, as far as the file goes.
    pub fn read(&self, number: Number, offset: u64) -> Result<Vec<u8>, Fault> {
        let reading = self.with(|tree| tree.read(self.view, number, offset, 1 << 20))?;
        Ok(self.shared.noting_damage(reading.fetch())?)
    }

    /// The first offset from this one on that is not in a hole.
    pub fn next_data(&self, number: Number, offset: u64) -> Result<Option<u64>, Fault> {
        self.with(|tree| match tree.next_data(self.view, number, offset) {
            Err(Error::Refused(Errno::NXIO)) => Ok(None),
            found => found.map(Some),
        })
    }
}
