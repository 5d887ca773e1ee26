//! Keeps the tree in the store's journal: replays it, appends to it and rewrites it.

use std::sync::Arc;

use donjon_core::folder::{self, JOURNAL, SLACK};
use donjon_core::store::{Draft, Encoded, Store};
use donjon_protocol::fault::Fault;
use donjon_tree::{Change, Time, Tree};
use rustix::io::Errno;

use crate::Shared;
use crate::backlog::RECORD;

pub fn replay(store: &Store, capacity: u64) -> Result<Tree, Fault> {
    let now = Time::now();
    let mut tree = Tree::new(now);
    folder::each_change(store, |change| {
        // Only contents count here, since a folder that was stored by paths paid for nothing else.
        let replayed = tree.replay(change, now, &mut |tree, time, edit| {
            tree.apply(time, &edit)?;
            if tree.used_by_contents() > capacity { Err(Errno::NOSPC) } else { Ok(()) }
        });
        Ok(replayed?)
    })?;
    Ok(tree)
}

pub struct Sealer {
    shared: Arc<Shared>,
    store: &'static Store,
    /// After a rewrite has failed, the journal's size at which to try again.
    next_rewrite: u64,
    /// While the disk is failing, the tree's size when that began or a rewrite last failed.
    failed_at: Option<u64>,
}

impl Sealer {
    pub fn new(shared: Arc<Shared>, store: &'static Store) -> Self {
        Self { shared, store, next_rewrite: 0, failed_at: None }
    }

    pub fn run(mut self) {
        loop {
            self.shared.backlog.wait_until_due();
            match self.append() {
                Ok(_) => {
                    self.failed_at = None;
                    self.compact();
                }
                Err(fault) => self.recover(fault),
            }
        }
    }

    /// Seals one record. Gives the number of its first change, and its changes.
    fn append(&self) -> Result<(u64, Vec<Change>), Fault> {
        let backlog = &self.shared.backlog;
        let (first, record) = backlog.take_record();
        if !record.is_empty()
            && let Err(fault) = self.store.append(JOURNAL, Encoded(&record))
        {
            backlog.put_back(record);
            return Err(fault);
        }
        backlog.confirm(first + record.len() as u64);
        Ok((first, record))
    }

    fn live_size(&self) -> u64 {
        self.shared.files.lock().tree().used()
    }

    /// Rewrites a journal that is mostly history.
    fn compact(&mut self) {
        let size = self.store.size(JOURNAL);
        if size >= self.next_rewrite.max(SLACK) && size >= 2 * self.live_size() + SLACK {
            self.next_rewrite = if self.rewrite().is_ok() { 0 } else { size + SLACK };
        }
    }

    /// If files were deleted since the disk filled, what is left of them may fit where the backlog
    /// does not.
    fn recover(&mut self, fault: Fault) {
        let live = self.live_size();
        match self.failed_at {
            // The workload gets only a number, so the log says why: once for each spell.
            None => self.shared.host.remark(&fault.message),
            Some(before) if live < before && self.shared.host.space() > Some(live) => {
                if self.rewrite().is_ok() {
                    self.failed_at = None;
                    return;
                }
            }
            Some(_) => return self.shared.backlog.fail(fault),
        }
        self.failed_at = Some(live);
        self.shared.backlog.fail(fault);
    }

    fn rewrite(&self) -> Result<(), Fault> {
        let backlog = &self.shared.backlog;
        let files = self.shared.files.lock();
        let (snapshot, end) = (files.tree().clone(), backlog.begin_rewrite());
        drop(files);
        let result = self.install(snapshot, end);
        backlog.end_rewrite();
        result.map(|()| backlog.confirm(end))
    }

    /// `snapshot` holds the changes before `end`. Meanwhile later ones are sealed in the old
    /// journal, so that no sync waits for the whole rewrite, and are then copied to the new one.
    fn install(&self, snapshot: Tree, end: u64) -> Result<(), Fault> {
        let mut writer = Writer { draft: self.store.draft()?, record: Vec::new(), size: 0 };
        let mut later = Vec::new();
        snapshot.describe(|change| {
            if writer.push(change)? && self.shared.backlog.is_due() {
                // The draft may have taken the last of the disk. Giving up frees it.
                let (first, record) = self.append()?;
                later.extend(record.into_iter().skip(end.saturating_sub(first) as usize));
            }
            Ok::<_, Fault>(())
        })?;
        drop(snapshot);
        later.into_iter().try_for_each(|change| writer.push(change).map(drop))?;
        writer.flush()?;
        self.store.commit(|change| change.install(JOURNAL, writer.draft))
    }
}

/// Gathers changes into the records of a draft.
struct Writer {
    draft: Draft<'static>,
    record: Vec<Change>,
    size: usize,
}

impl Writer {
    /// Gives whether that ended a record.
    fn push(&mut self, change: Change) -> Result<bool, Fault> {
        self.size += change.size();
        self.record.push(change);
        if self.size < RECORD { Ok(false) } else { self.flush().map(|()| true) }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.size = 0;
        self.draft.push(Encoded(std::mem::take(&mut self.record)))
    }
}
