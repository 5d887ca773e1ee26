//! Gives the disk its space back, in steps that each take a few milliseconds.

use std::time::Instant;

use donjon_protocol::fault::Fault;
use donjon_tree::{CLEANING_STEP, CleaningCandidate, JOURNAL, Result, SealedTree, SegmentKind};

use crate::sealer::{ConversionStage, Sealer};
use crate::shared::{DELAY, SharedVolume};

/// Freeing a file's blocks can take the host a millisecond for each megabyte.
const REMOVAL_STEP: u64 = 8 << 20;
/// Each boot begins new segments. When there are more small segments than this, or more than
/// `SEGMENTS` in all, the smallest are merged.
const SMALL_SEGMENTS: usize = 16;
const SEGMENTS: usize = 8192;

impl Sealer {
    /// Does one step of each kind of work that is due, and lets writers take the sealer in between.
    /// Returns whether there was any work.
    pub fn tidy(shared: &SharedVolume, is_at_rest: bool) -> bool {
        let steps: [&dyn Fn(&mut Self) -> bool; 4] = [
            &|sealer| sealer.remove_dead(shared),
            &|sealer| {
                shared.space().wants_checkpoint(is_at_rest)
                    && sealer.may_checkpoint(shared)
                    && sealer.checkpoint(shared).is_ok()
            },
            &|sealer| sealer.sweep(shared),
            &|sealer| sealer.clean(shared, shared.space().wants_cleaning(is_at_rest)),
        ];
        let done = steps.map(|step| step(&mut shared.sealer.lock()));
        done.contains(&true) || shared.sealer.lock().keep_reserve(shared)
    }

    /// Frees space for a change that writes `size` bytes and keeps `growth` more bytes for good.
    /// Returns whether the change fits.
    pub fn make_space(
        &mut self,
        shared: &SharedVolume,
        size: u64,
        growth: u64,
    ) -> std::result::Result<bool, Fault> {
        self.catch_up(shared, true)?;
        for _ in 0..(size * shared.space().cleaning_share()).div_ceil(CLEANING_STEP) {
            let is_behind = shared.space().is_behind_with_cleaning();
            if !(is_behind && (self.remove_dead(shared) | self.clean(shared, true))) {
                break;
            }
        }
        let fits = || shared.space().fits(size, growth);
        if fits() {
            return Ok(true);
        }
        self.measure(shared);
        while !fits() && self.sweep(shared) {}
        // Cleaning makes some garbage of its own, so the number of steps is bounded.
        for _ in 0..shared.space().usage.size / (8 << 10) + 64 {
            if fits() || shared.space().free() < growth || !self.reclaim_step(shared)? {
                break;
            }
        }
        Ok(fits())
    }

    /// Takes one step to free space. Returns `false` if there was nothing left to try.
    fn reclaim_step(&mut self, shared: &SharedVolume) -> std::result::Result<bool, Fault> {
        let space = shared.space();
        if self.remove_dead(shared) {
            Ok(true)
        } else if space.usage.edits > 0 && self.cleaning.is_none() {
            self.commit(shared, true).map(|()| true)
        } else {
            let is_long = space.budget.journal > 32 << 10;
            Ok(self.clean(shared, true) || is_long && self.checkpoint(shared).is_ok())
        }
    }

    /// Removes some of the segments that nothing needs. Returns whether it removed anything.
    pub fn remove_dead(&mut self, shared: &SharedVolume) -> bool {
        if !self.dead.is_empty() && !self.has_written && self.store.size(JOURNAL) > 0 {
            // The records that made them dead must be durable first, and an append syncs the
            // journal. If the disk is too full for that, the segments are removed all the same.
            let _ = self.store.append(JOURNAL, &SealedTree::empty_record());
            self.has_written = true;
        }
        let mut removed = 0;
        while removed < REMOVAL_STEP
            && let Some(index) = self.dead.iter().position(|it| !it.is_being_read())
        {
            let dead = &mut self.dead[index];
            removed += dead.size.clamp(REMOVAL_STEP / 16, REMOVAL_STEP);
            dead.size = dead.size.saturating_sub(REMOVAL_STEP);
            if dead.size == 0 || !self.files.shorten(&dead.file, dead.size) {
                self.files.remove(&self.dead.swap_remove(index).file);
            }
        }
        self.publish(&mut shared.state.lock());
        removed > 0
    }

    /// One step of freeing deleted files and dropped snapshots. Returns whether there was any work.
    pub fn sweep(&mut self, shared: &SharedVolume) -> bool {
        let _ = self.catch_up(shared, false);
        if shared.space().is_out_of_memory() {
            return false;
        }
        let swept = self.maintain(shared, SealedTree::sweep);
        let drained = self.maintain(shared, SealedTree::drain_snapshot);
        // A damaged file is given up, so the next step goes on with another.
        swept.unwrap_or_else(|error| error.is_damage()) || drained == Ok(true)
    }

    /// Makes a change that no sync waits for.
    fn maintain<T>(
        &self,
        shared: &SharedVolume,
        work: impl FnOnce(&mut SealedTree) -> Result<T>,
    ) -> Result<T> {
        let mut state = shared.state.lock();
        let result = work(&mut state.files.tree);
        if state.due.is_none() && state.files.tree.usage().edits > 0 {
            state.due = Some(Instant::now() + DELAY);
            shared.wakeup.notify(false);
        }
        drop(state);
        shared.noting_damage(result)
    }

    /// One step of cleaning. Without `is_wanted`, it only finishes a segment that it has begun, and
    /// merges small segments. Returns whether there was anything to do.
    pub fn clean(&mut self, shared: &SharedVolume, is_wanted: bool) -> bool {
        // A conversion that is waiting for disk space needs less once the garbage is gone.
        let is_waiting = self.stage == ConversionStage::Imported;
        let is_failing = shared.state.lock().failure.is_some() && !is_waiting;
        if is_failing
            || self.stage == ConversionStage::Installed && self.catch_up(shared, false).is_err()
        {
            return false;
        }
        let chosen = || self.choose(shared, is_wanted).map(|it| (it.number, it.kind, 0));
        let Some((number, kind, offset)) = self.cleaning.or_else(chosen) else { return false };
        let moved = self.relocate(shared, number, offset);
        self.cleaning = None;
        match (moved, kind) {
            (Ok(Some(offset)), _) => self.cleaning = Some((number, kind, offset)),
            (Ok(None), SegmentKind::Blocks) => {
                return self.commit(shared, false).is_ok() || is_waiting;
            }
            (Ok(None), SegmentKind::Nodes) => {
                return self.may_checkpoint(shared) && self.checkpoint(shared).is_ok();
            }
            (Err(error), _) if error.is_damage() => {
                shared.state.lock().files.tree.give_up_cleaning(number)
            }
            (Err(_), _) => return false,
        }
        true
    }

    /// Moves the live objects out of one slice of a segment. Returns the offset of the next slice,
    /// or `None` if the segment has nothing live left.
    fn relocate(&self, shared: &SharedVolume, number: u32, offset: u64) -> Result<Option<u64>> {
        let slice = self.maintain(shared, |tree| tree.slice_to_clean(number, offset))?;
        let Some(slice) = slice else { return Ok(None) };
        let objects = shared.noting_damage(slice.objects())?;
        self.maintain(shared, |tree| tree.relocate(objects)).map(Some)
    }

    /// Returns whether a checkpoint would take less space than a record, as it can after many
    /// deletions. A checkpoint also writes the nodes that failed checkpoints have left in memory,
    /// so the garbage among those is dropped first.
    pub fn shrink_checkpoint(&self, shared: &SharedVolume) -> bool {
        let nodes = |it: &CleaningCandidate| it.kind == SegmentKind::Nodes && it.unflushed > 0;
        let unwritten = Vec::from_iter(shared.state.lock().files.tree.candidates().filter(nodes));
        let usage = shared.space().usage;
        let least = usage.dirty + unwritten.iter().map(|it| it.live.min(it.unflushed)).sum::<u64>();
        if self.stage != ConversionStage::Installed || least >= usage.edits {
            return false;
        }
        for segment in unwritten.iter().filter(|it| it.unflushed > 2 * it.live) {
            let mut offset = 0;
            while let Ok(Some(next)) = self.relocate(shared, segment.number, offset) {
                offset = next;
            }
        }
        true
    }

    /// The segment that gives the most space for the least copying.
    fn choose(&self, shared: &SharedVolume, is_wanted: bool) -> Option<CleaningCandidate> {
        let may_checkpoint =
            self.stage != ConversionStage::Installed || self.may_checkpoint(shared);
        let state = shared.state.lock();
        let (space, tree) = (state.space(), &state.files.tree);
        let most_live = match self.stage {
            ConversionStage::Installed => space.spare() + space.budget.reserve,
            _ => u64::MAX,
        };
        let candidates = || {
            tree.candidates().filter(|it| {
                it.live <= most_live && (may_checkpoint || it.kind == SegmentKind::Blocks)
            })
        };
        let is_small = |it: &CleaningCandidate| it.size < space.segment_size().min(4 << 20) / 4;
        if candidates().filter(is_small).count() > SMALL_SEGMENTS || candidates().count() > SEGMENTS
        {
            let can_merge =
                |it: &CleaningCandidate| !it.is_head && it.size < space.segment_size() / 2;
            if let Some(smallest) = candidates().filter(can_merge).min_by_key(|it| it.size) {
                return Some(smallest);
            }
        }
        let worth_cleaning =
            candidates().filter(|it| is_wanted && it.live < it.size - it.size / 32);
        // The added constant keeps a segment that has only just been begun from being chosen.
        worth_cleaning.min_by_key(|it| (it.live + 4096) * 1024 / it.size)
    }

    /// Returns whether the reserve has changed.
    fn keep_reserve(&mut self, shared: &SharedVolume) -> bool {
        let state = shared.state.lock();
        let (space, is_failing) = (state.space(), state.failure.is_some());
        drop(state);
        let fits = |size| !is_failing && space.can_write(size);
        let has_changed = self.reserve.adjust(&self.files, space.reserve_size(), fits);
        self.publish(&mut shared.state.lock());
        has_changed
    }
}
