//! Writes the tree's commits and checkpoints to the host.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use donjon_core::folder;
use donjon_core::store::{SegmentFiles, Store};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_tree::{Commit, Dead, JOURNAL, Lane};

use crate::reserve::Reserve;
use crate::shared::{Shared, State, full};

/// How often a failed disk is tried when nobody asks.
const RETRY: Duration = Duration::from_secs(1);
/// The most that the host is handed at once.
const PIECE: u64 = 512 << 10;

type Outcome = Result<(), Fault>;

/// How far the conversion of a journal of paths has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The tree is not whole yet.
    Importing,
    /// Its first checkpoint is to take the place of that journal.
    Imported,
    /// That was tried and has failed, but the host may have kept it.
    Offered,
    Installed,
}

pub struct Sealer {
    pub store: &'static Store,
    pub files: Arc<SegmentFiles>,
    pub stage: Stage,
    pub reserve: Reserve,
    pub dead: Vec<Dead>,
    /// The segment that is being cleaned, and the offset that is reached.
    pub cleaning: Option<(u32, Lane, u64)>,
    /// Whether this boot has written to the journal. Until then, what it has read may not be synced.
    pub has_written: bool,
    journalled_edits: u64,
    /// No checkpoint is tried before this, after one has failed.
    next_checkpoint: Instant,
}

impl Sealer {
    /// `others` are the files that are named like segments and are none.
    pub fn new(
        store: &'static Store,
        files: Arc<SegmentFiles>,
        mut others: BTreeSet<String>,
    ) -> Self {
        Self {
            store,
            files,
            stage: Stage::Installed,
            reserve: Reserve::among(&mut others),
            dead: others.into_iter().map(Dead::stray).collect(),
            cleaning: None,
            has_written: false,
            journalled_edits: store.size(JOURNAL),
            next_checkpoint: Instant::now(),
        }
    }

    /// Asks the host how much room it has.
    pub fn measure(&mut self, shared: &Shared) {
        let (space, journal) = (shared.host.space(), self.store.size(JOURNAL));
        let state = &mut *shared.state.lock();
        state.budget.journal = journal;
        self.publish(state);
        if let Some(space) = space {
            state.budget.total = space.min(u64::MAX / 2) + state.room().on_disk();
        }
        state.measured = Instant::now();
        let size = state.room().segment_size();
        state.files.tree.limit_segments(size);
    }

    pub fn publish(&self, state: &mut State) {
        state.budget.journalled_edits = self.journalled_edits;
        state.budget.reserve = self.reserve.size();
        state.budget.dead = self.dead.iter().map(|it| it.size).sum();
    }

    /// Makes every change so far durable.
    pub fn commit(&mut self, shared: &Shared, must_flush: bool) -> Outcome {
        loop {
            let result = match self.stage {
                Stage::Installed => self.append(shared, must_flush),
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

    fn conclude(&self, shared: &Shared, result: Outcome) -> Outcome {
        let Err(fault) = &result else { return result };
        let mut state = shared.state.lock();
        state.due = Some(Instant::now() + RETRY);
        // The workload gets only a number, so the log says why: once for each spell.
        if state.failure.replace(fault.clone()).is_none() {
            drop(state);
            shared.host.remark(&format!("changes to /data are not being stored: {fault}"));
        }
        shared.alarm.ring(false);
        result
    }

    fn append(&mut self, shared: &Shared, must_flush: bool) -> Outcome {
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

    fn flush(&self, shared: &Shared, commit: &Commit) -> Outcome {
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

    fn confirm(&mut self, shared: &Shared, commit: &Commit, changes: u64, journal: u64) {
        let state = &mut *shared.state.lock();
        self.dead.extend(state.files.tree.confirm(commit));
        (state.failure, state.budget.journal) = (None, journal);
        self.publish(state);
        shared.is_sealed.store(state.changes == changes, Release);
    }

    /// A commit that also starts the journal afresh. If it fails, the old journal goes on.
    pub fn checkpoint(&mut self, shared: &Shared) -> Outcome {
        if self.stage != Stage::Installed {
            return self.commit(shared, true);
        }
        self.try_checkpoint(shared).inspect_err(|_| {
            self.next_checkpoint = Instant::now() + RETRY;
            self.measure(shared);
        })
    }

    /// On a disk that is failing or has no room for one, it would only take memory.
    pub fn may_checkpoint(&self, shared: &Shared) -> bool {
        let state = shared.state.lock();
        state.failure.is_none()
            && state.room().spare() > 0
            && Instant::now() >= self.next_checkpoint
    }

    fn try_checkpoint(&mut self, shared: &Shared) -> Outcome {
        let mut state = shared.state.lock();
        if self.stage != Stage::Installed {
            // No record will carry them, and they would pile up until deleting is refused.
            state.files.tree.forget_edits();
        }
        let (commit, changes) = (state.files.tree.checkpoint(), state.changes);
        if let Stage::Importing | Stage::Imported = self.stage {
            self.dead.extend(state.files.tree.remove_dead(&commit));
        }
        drop(state);
        if self.stage != Stage::Installed && !self.has_room_to_convert(shared) {
            return if self.stage == Stage::Importing { Ok(()) } else { Err(full()) };
        } else if self.stage == Stage::Importing {
            // What cannot be written stays in memory, as the whole folder used to.
            return self.flush(shared, &commit).or(Ok(()));
        }
        self.flush(shared, &commit)?;
        let mut draft = self.store.draft()?;
        commit.record.iter().try_for_each(|record| draft.push(record))?;
        if self.stage == Stage::Imported {
            self.stage = Stage::Offered;
        }
        self.store.commit(|change| {
            change.remove(folder::JOURNAL);
            change.install(JOURNAL, draft)
        })?;
        if std::mem::replace(&mut self.stage, Stage::Installed) != Stage::Installed {
            shared.state.lock().due = Some(Instant::now());
        }
        (self.has_written, self.journalled_edits) = (true, 0);
        self.confirm(shared, &commit, changes, 0);
        self.measure(shared);
        Ok(())
    }

    /// A conversion that cannot end must not take the last of the disk from the log and deploys.
    fn has_room_to_convert(&mut self, shared: &Shared) -> bool {
        while self.remove_dead(shared) {}
        self.measure(shared);
        let room = shared.room();
        let to_come = match self.stage {
            Stage::Importing => self.store.size(folder::JOURNAL).saturating_sub(room.usage.live),
            _ => 0,
        };
        room.spare() > to_come + (64 << 10)
    }

    /// For a thread that is about to add to the work. A disk that has failed is tried only if the
    /// thread `insists`.
    pub fn catch_up(&mut self, shared: &Shared, insists: bool) -> Outcome {
        let is_failing = shared.state.lock().failure.is_some();
        let is_due = if is_failing { insists } else { shared.room().is_behind_with_commits() };
        if is_due {
            self.commit(shared, false)?;
        }
        let room = shared.room();
        if room.is_out_of_memory() && insists {
            let result = self.checkpoint(shared);
            return self.conclude(shared, result);
        } else if room.is_behind_with_checkpoints() && self.may_checkpoint(shared) {
            // The journal can go on for a while without.
            let _ = self.checkpoint(shared);
        }
        Ok(())
    }
}
