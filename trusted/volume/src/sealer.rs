//! Writes the tree's commits and checkpoints to the host.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use donjon_core::folder;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_store::{SegmentFiles, Store};
use donjon_tree::{Commit, DeadSegment, JOURNAL, SegmentKind};

use crate::reserve::Reserve;
use crate::shared::{SharedVolume, VolumeState, full};

/// How often a failed disk is tried again when no sync asks for it.
const RETRY: Duration = Duration::from_secs(1);
/// The most that the host is handed at once.
const PIECE: u64 = 512 << 10;

type CommitResult = Result<(), Fault>;

/// How far the conversion of a journal of paths has come.
#[derive(Clone, Copy, PartialEq)]
pub enum ConversionStage {
    /// The tree is still being built.
    Importing,
    /// The tree is complete. Its first checkpoint is to replace the journal of paths.
    Imported,
    /// Writing that checkpoint has failed, but the host may have kept it.
    Offered,
    /// The tree is the folder's true state.
    Installed,
}

pub struct Sealer {
    pub store: &'static Store,
    pub files: Arc<SegmentFiles>,
    pub stage: ConversionStage,
    pub reserve: Reserve,
    pub dead: Vec<DeadSegment>,
    /// The segment that is being cleaned, and the offset that is reached.
    pub cleaning: Option<(u32, SegmentKind, u64)>,
    /// Whether this boot has written to the journal. Until it has, the records that it replayed may
    /// not be synced.
    pub has_written: bool,
    journalled_edits: u64,
    /// No checkpoint is tried before this, after one has failed.
    next_checkpoint: Instant,
}

impl Sealer {
    /// `others` are the files that are named like segments, but are not the tree's.
    pub fn new(
        store: &'static Store,
        files: Arc<SegmentFiles>,
        mut others: BTreeSet<String>,
    ) -> Self {
        Self {
            store,
            files,
            stage: ConversionStage::Installed,
            reserve: Reserve::among(&mut others),
            dead: others.into_iter().map(DeadSegment::stray).collect(),
            cleaning: None,
            has_written: false,
            journalled_edits: store.size(JOURNAL),
            next_checkpoint: Instant::now(),
        }
    }

    /// Asks the host how much space it has.
    pub fn measure(&mut self, shared: &SharedVolume) {
        let (left, journal) = (shared.context.space(), self.store.size(JOURNAL));
        let state = &mut *shared.state.lock();
        state.budget.journal = journal;
        self.publish(state);
        if let Some(left) = left {
            state.budget.total = left.min(u64::MAX / 2) + state.space().on_disk();
        }
        state.measured = Instant::now();
        let size = state.space().segment_size();
        state.files.tree.limit_segments(size);
    }

    pub fn publish(&self, state: &mut VolumeState) {
        state.budget.journalled_edits = self.journalled_edits;
        state.budget.reserve = self.reserve.size();
        state.budget.dead = self.dead.iter().map(|it| it.size).sum();
    }

    /// Makes every change so far durable.
    pub fn commit(&mut self, shared: &SharedVolume, must_flush: bool) -> CommitResult {
        loop {
            let result = match self.stage {
                ConversionStage::Installed => self.append(shared, must_flush),
                _ => self.try_checkpoint(shared),
            };
            let is_full = result.as_ref().is_err_and(|it| it.kind == FaultKind::Limit);
            if !(is_full && (self.remove_dead(shared) || self.reserve.spend(&self.files))) {
                if is_full && self.shrink_checkpoint(shared) && self.checkpoint(shared).is_ok() {
                    return Ok(());
                }
                return self.conclude(shared, result);
            }
            self.measure(shared);
        }
    }

    fn conclude(&self, shared: &SharedVolume, result: CommitResult) -> CommitResult {
        let Err(fault) = &result else { return result };
        let mut state = shared.state.lock();
        state.due = Some(Instant::now() + RETRY);
        // The workload gets only an errno, so the log gives the cause, once for each run of
        // failures.
        if state.failure.replace(fault.clone()).is_none() {
            drop(state);
            shared.context.remark(&format!("changes to /data are not being stored: {fault}"));
        }
        shared.wakeup.notify(false);
        result
    }

    fn append(&mut self, shared: &SharedVolume, must_flush: bool) -> CommitResult {
        let mut state = shared.state.lock();
        let (commit, changes) = (state.files.tree.commit(must_flush), state.changes);
        let (edits, mut journal) = (state.files.tree.usage().edits, state.budget.journal);
        state.due = None;
        drop(state);
        self.flush(shared, &commit)?;
        if let Some(record) = &commit.record {
            journal = self.store.append(JOURNAL, record)?;
            self.has_written = true;
        }
        self.journalled_edits += edits;
        self.confirm(shared, &commit, changes, journal);
        Ok(())
    }

    fn flush(&self, shared: &SharedVolume, commit: &Commit) -> CommitResult {
        let mut bytes = Vec::new();
        for flush in &commit.flushes {
            if !flush.has_file {
                self.files.set_length(&flush.file, 0)?;
            }
            for start in flush.range.clone().step_by(PIECE as usize) {
                let range = start..flush.range.end.min(start + PIECE);
                shared.state.lock().files.tree.bytes_to_flush(flush, range).clone_into(&mut bytes);
                self.files.write(&flush.file, start, &bytes)?;
            }
            self.files.set_length(&flush.file, flush.range.end)?;
            shared.state.lock().files.tree.confirm_flush(flush);
        }
        Ok(())
    }

    fn confirm(&mut self, shared: &SharedVolume, commit: &Commit, changes: u64, journal: u64) {
        let state = &mut *shared.state.lock();
        self.dead.extend(state.files.tree.confirm(commit));
        (state.failure, state.budget.journal) = (None, journal);
        self.publish(state);
        shared.is_sealed.store(state.changes == changes, Release);
    }

    /// A commit that also starts the journal afresh. If it fails, the old journal goes on.
    pub fn checkpoint(&mut self, shared: &SharedVolume) -> CommitResult {
        if self.stage != ConversionStage::Installed {
            return self.commit(shared, true);
        }
        self.try_checkpoint(shared).inspect_err(|_| {
            self.next_checkpoint = Instant::now() + RETRY;
            self.measure(shared);
        })
    }

    /// On a disk that is failing or full, a checkpoint would only take memory.
    pub fn may_checkpoint(&self, shared: &SharedVolume) -> bool {
        let state = shared.state.lock();
        state.failure.is_none()
            && state.space().spare() > 0
            && Instant::now() >= self.next_checkpoint
    }

    fn try_checkpoint(&mut self, shared: &SharedVolume) -> CommitResult {
        let mut state = shared.state.lock();
        if self.stage != ConversionStage::Installed {
            // No record will carry these edits, and they would pile up until deleting is refused.
            state.files.tree.forget_edits();
        }
        let (commit, changes) = (state.files.tree.checkpoint(), state.changes);
        if let ConversionStage::Importing | ConversionStage::Imported = self.stage {
            self.dead.extend(state.files.tree.remove_dead(&commit));
        }
        drop(state);
        if self.stage != ConversionStage::Installed && !self.has_space_to_convert(shared) {
            return if self.stage == ConversionStage::Importing { Ok(()) } else { Err(full()) };
        } else if self.stage == ConversionStage::Importing {
            // What cannot be written stays in memory. A folder that was kept as a journal of paths
            // had to fit there whole.
            return self.flush(shared, &commit).or(Ok(()));
        }
        self.flush(shared, &commit)?;
        let mut draft = self.store.draft()?;
        commit.record.iter().try_for_each(|record| draft.push(record))?;
        if self.stage == ConversionStage::Imported {
            self.stage = ConversionStage::Offered;
        }
        self.store.commit(|change| {
            change.remove(folder::JOURNAL);
            change.install(JOURNAL, draft)
        })?;
        if std::mem::replace(&mut self.stage, ConversionStage::Installed)
            != ConversionStage::Installed
        {
            shared.state.lock().due = Some(Instant::now());
        }
        (self.has_written, self.journalled_edits) = (true, 0);
        self.confirm(shared, &commit, changes, 0);
        self.measure(shared);
        Ok(())
    }

    /// A conversion that cannot finish must leave the last of the disk to the log and to deploys.
    fn has_space_to_convert(&mut self, shared: &SharedVolume) -> bool {
        while self.remove_dead(shared) {}
        self.measure(shared);
        let space = shared.space();
        let to_come = match self.stage {
            ConversionStage::Importing => {
                self.store.size(folder::JOURNAL).saturating_sub(space.usage.live)
            }
            _ => 0,
        };
        space.spare() > to_come + (64 << 10)
    }

    /// Commits or checkpoints if either is overdue. For a thread that is about to add more work. A
    /// disk that has failed is tried again only if the caller `insists`.
    pub fn catch_up(&mut self, shared: &SharedVolume, insists: bool) -> CommitResult {
        let is_failing = shared.state.lock().failure.is_some();
        let is_due = if is_failing { insists } else { shared.space().is_behind_with_commits() };
        if is_due {
            self.commit(shared, false)?;
        }
        let space = shared.space();
        if space.is_out_of_memory() && insists {
            let result = self.checkpoint(shared);
            return self.conclude(shared, result);
        } else if space.is_behind_with_checkpoints() && self.may_checkpoint(shared) {
            // The journal can go on for a while without a checkpoint.
            let _ = self.checkpoint(shared);
        }
        Ok(())
    }
}
