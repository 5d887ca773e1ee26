//! Gives the disk its space back, in steps that each take a few milliseconds.

use std::time::Instant;

use donjon_protocol::fault::Fault;
use donjon_tree::{CLEANING_STEP, Candidate, JOURNAL, Lane, Result, Tree};

use crate::sealer::{Sealer, Stage};
use crate::shared::{DELAY, Shared};

/// Freeing a file's blocks can take the host a millisecond for each megabyte.
const REMOVAL_STEP: u64 = 8 << 20;
/// Each boot begins new segments. Past these numbers, the smallest are merged.
const SMALL_SEGMENTS: usize = 16;
const SEGMENTS: usize = 8192;

impl Sealer {
    /// One step of each kind of work that is due, between which writers get their turn. Gives
    /// whether there was any.
    pub fn tidy(shared: &Shared, is_at_rest: bool) -> bool {
        let steps: [&dyn Fn(&mut Self) -> bool; 4] = [
            &|sealer| sealer.remove_dead(shared),
            &|sealer| {
                shared.room().wants_checkpoint(is_at_rest)
                    && sealer.may_checkpoint(shared)
                    && sealer.checkpoint(shared).is_ok()
            },
            &|sealer| sealer.sweep(shared),
            &|sealer| sealer.clean(shared, shared.room().wants_cleaning(is_at_rest)),
        ];
        let done = steps.map(|step| step(&mut shared.sealer.lock()));
        done.contains(&true) || shared.sealer.lock().keep_reserve(shared)
    }

    /// Gives whether a change fits that writes `size` bytes, and takes `growth` more for good.
    pub fn make_room(
        &mut self,
        shared: &Shared,
        size: u64,
        growth: u64,
    ) -> std::result::Result<bool, Fault> {
        self.catch_up(shared, true)?;
        for _ in 0..(size * shared.room().cleaning_share()).div_ceil(CLEANING_STEP) {
            let is_behind = shared.room().is_behind_with_cleaning();
            if !(is_behind && (self.remove_dead(shared) | self.clean(shared, true))) {
                break;
            }
        }
        let fits = || shared.room().fits(size, growth);
        if fits() {
            return Ok(true);
        }
        self.measure(shared);
        while !fits() && self.sweep(shared) {}
        // Cleaning makes some garbage of its own, so it is not left to go on for ever.
        for _ in 0..shared.room().usage.size / (8 << 10) + 64 {
            if fits() || shared.room().free() < growth || !self.make_space(shared)? {
                break;
            }
        }
        Ok(fits())
    }

    /// Gives whether anything was left to try.
    fn make_space(&mut self, shared: &Shared) -> std::result::Result<bool, Fault> {
        let room = shared.room();
        if self.remove_dead(shared) {
            Ok(true)
        } else if room.usage.edits > 0 && self.cleaning.is_none() {
            self.commit(shared, true).map(|()| true)
        } else {
            let is_long = room.budget.journal > 32 << 10;
            Ok(self.clean(shared, true) || is_long && self.checkpoint(shared).is_ok())
        }
    }

    /// Removes some of the segments that nothing needs. Gives whether it has.
    pub fn remove_dead(&mut self, shared: &Shared) -> bool {
        if !self.dead.is_empty() && !self.has_written && self.store.size(JOURNAL) > 0 {
            // That they are dead must be safe first. If the disk is too full, they go all the same.
            let _ = self.store.append(JOURNAL, &Tree::empty_record());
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

    /// One step of freeing deleted files and dropped snapshots. Gives whether there was any.
    pub fn sweep(&mut self, shared: &Shared) -> bool {
        let _ = self.catch_up(shared, false);
        if shared.room().is_out_of_memory() {
            return false;
        }
        let swept = self.maintain(shared, Tree::sweep);
        let drained = self.maintain(shared, Tree::drain_snapshot);
        // A damaged file is given up, so the next step goes on with another.
        swept.unwrap_or_else(|error| error.is_damage()) || drained == Ok(true)
    }

    /// Makes a change that no sync waits for.
    fn maintain<T>(&self, shared: &Shared, work: impl FnOnce(&mut Tree) -> Result<T>) -> Result<T> {
        let mut state = shared.state.lock();
        let result = work(&mut state.files.tree);
        if state.due.is_none() && state.files.tree.usage().edits > 0 {
            state.due = Some(Instant::now() + DELAY);
            shared.alarm.ring(false);
        }
        drop(state);
        shared.noting_damage(result)
    }

    /// One step of cleaning. Unless it `is_wanted`, it only ends what is begun, and merges small
    /// segments. Gives whether there was anything to do.
    pub fn clean(&mut self, shared: &Shared, is_wanted: bool) -> bool {
        // A conversion that waits for room needs less of it once the garbage is gone.
        let is_waiting = self.stage == Stage::Imported;
        let is_failing = shared.state.lock().failure.is_some() && !is_waiting;
        if is_failing || self.stage == Stage::Installed && self.catch_up(shared, false).is_err() {
            return false;
        }
        let chosen = || self.choose(shared, is_wanted).map(|it| (it.number, it.lane, 0));
        let Some((number, lane, offset)) = self.cleaning.or_else(chosen) else { return false };
        let moved = self.relocate(shared, number, offset);
        self.cleaning = None;
        match (moved, lane) {
            (Ok(Some(offset)), _) => self.cleaning = Some((number, lane, offset)),
            (Ok(None), Lane::Blocks) => return self.commit(shared, false).is_ok() || is_waiting,
            (Ok(None), Lane::Nodes) => {
                return self.may_checkpoint(shared) && self.checkpoint(shared).is_ok();
            }
            (Err(error), _) if error.is_damage() => {
                shared.state.lock().files.tree.give_up_cleaning(number)
            }
            (Err(_), _) => return false,
        }
        true
    }

    /// Moves what lives in one span of a segment. Gives where the next begins, unless it is empty.
    fn relocate(&self, shared: &Shared, number: u32, offset: u64) -> Result<Option<u64>> {
        let span = self.maintain(shared, |tree| tree.span_to_clean(number, offset))?;
        let Some(span) = span else { return Ok(None) };
        let objects = shared.noting_damage(span.objects())?;
        self.maintain(shared, |tree| tree.relocate(objects)).map(Some)
    }

    /// Gives whether a checkpoint takes less room than a record, as it can after many deletions.
    /// It would write all that failed ones have left in memory, so their garbage is dropped first.
    pub fn shrink_checkpoint(&self, shared: &Shared) -> bool {
        let nodes = |it: &Candidate| it.lane == Lane::Nodes && it.unflushed > 0;
        let unwritten = Vec::from_iter(shared.state.lock().files.tree.candidates().filter(nodes));
        let usage = shared.room().usage;
        let least = usage.dirty + unwritten.iter().map(|it| it.live.min(it.unflushed)).sum::<u64>();
        if self.stage != Stage::Installed || least >= usage.edits {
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
    fn choose(&self, shared: &Shared, is_wanted: bool) -> Option<Candidate> {
        let may_checkpoint = self.stage != Stage::Installed || self.may_checkpoint(shared);
        let state = shared.state.lock();
        let (room, tree) = (state.room(), &state.files.tree);
        let space = match self.stage {
            Stage::Installed => room.spare() + room.budget.reserve,
            _ => u64::MAX,
        };
        let candidates = || {
            tree.candidates()
                .filter(|it| it.live <= space && (may_checkpoint || it.lane == Lane::Blocks))
        };
        let is_small = |it: &Candidate| it.size < room.segment_size().min(4 << 20) / 4;
        if candidates().filter(is_small).count() > SMALL_SEGMENTS || candidates().count() > SEGMENTS
        {
            let can_merge = |it: &Candidate| !it.is_head && it.size < room.segment_size() / 2;
            if let Some(smallest) = candidates().filter(can_merge).min_by_key(|it| it.size) {
                return Some(smallest);
            }
        }
        let worthy = candidates().filter(|it| is_wanted && it.live < it.size - it.size / 32);
        // A little is added to each, so that a segment that has just begun is not taken.
        worthy.min_by_key(|it| (it.live + 4096) * 1024 / it.size)
    }

    /// Gives whether it has changed the reserve.
    fn keep_reserve(&mut self, shared: &Shared) -> bool {
        let state = shared.state.lock();
        let (room, is_failing) = (state.room(), state.failure.is_some());
        drop(state);
        let fits = |size| !is_failing && room.can_write(size);
        let has_changed = self.reserve.adjust(&self.files, room.reserve_size(), fits);
        self.publish(&mut shared.state.lock());
        has_changed
    }
}
