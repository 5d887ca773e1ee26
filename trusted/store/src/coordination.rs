//! Keeps a coordinator told how far the store has come.
//!
//! The disk is written first. The other way round, a crash would look like a host that has dropped a
//! write. A change that the coordinator does not confirm fails like one that the disk has refused.

use std::collections::BTreeMap;

use donjon_protocol::coordinator::{Position, Term};
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::Fault;
use parking_lot::MutexGuard;

use crate::journal::Journal;
use crate::root::Root;
use crate::{Store, StoreState};

pub trait Coordination: Sync {
    /// The position is on the disk, and is to be recorded soon.
    fn offer(&self, position: Position);
    /// Returns once the coordinator has recorded all that was offered, and has found this boot's term
    /// to be the newest. It waits out a short outage.
    fn confirm(&self) -> Result<(), Fault>;
    /// Like [`Self::confirm`], but it does not wait out an outage.
    fn try_confirm(&self) -> Result<(), Fault>;
    /// Like [`Self::confirm`] during an outage. At any other time it does nothing.
    fn await_contact(&self) -> Result<(), Fault>;
    /// Whether the coordinator has recorded anything of this boot.
    fn has_recorded(&self) -> bool;
    /// Whether the owner has checked the state, because the coordinator could not be asked.
    fn is_vouched_for(&self) -> bool;
}

/// Whether a change waits for a coordinator. The two kinds change different values and journals.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Confirmation {
    Awaited,
    InBackground,
}

/// A change that is on the disk, and waits for the coordinator. Readers do not see it yet. Writes in
/// the background go on meanwhile, and keep it on the disk.
#[derive(Default)]
pub(crate) struct PendingChange {
    values: BTreeMap<String, Bytes>,
    /// `None` removes a journal.
    journals: BTreeMap<String, Option<Journal>>,
}

impl PendingChange {
    pub fn between(old: &Root, new: Root) -> Self {
        let removed = old.journals.keys().filter(|name| !new.journals.contains_key(*name));
        let mut journals = BTreeMap::from_iter(removed.map(|name| (name.clone(), None)));
        let changed =
            new.journals.into_iter().filter(|(name, end)| old.journals.get(name) != Some(end));
        journals.extend(changed.map(|(name, end)| (name, Some(end))));
        let values = new.values.into_iter().filter(|(name, it)| old.values.get(name) != Some(it));
        Self { values: values.collect(), journals }
    }

    pub fn of_journal(name: &str, end: Journal) -> Self {
        Self { journals: [(name.into(), Some(end))].into(), ..Self::default() }
    }

    pub fn apply(&self, root: &mut Root) {
        root.values.extend(self.values.clone());
        for (name, end) in self.journals.clone() {
            match end {
                Some(end) => root.journals.insert(name, end),
                None => root.journals.remove(&name),
            };
        }
    }
}

impl Store {
    pub fn coordinate(&mut self, coordination: &'static dyn Coordination) {
        self.coordination = Some(coordination);
    }

    /// Where the last boot that had a term has left the store.
    pub fn found_position(&self) -> Option<Position> {
        self.inner.lock().root.found.clone()
    }

    /// If the host does not take the root, the term is sealed with the next root that it does take.
    pub fn begin_term(&self, term: Term) -> Result<(), Fault> {
        let inner = &mut *self.inner.lock();
        (inner.root.term, inner.current) = (Some(term), false);
        self.make_current(inner)
    }

    /// Fails if a coordinator cannot be reached, or has not recorded all that is on the disk.
    pub fn try_confirm(&self) -> Result<(), Fault> {
        self.coordination.map_or(Ok(()), Coordination::try_confirm)
    }

    /// Fails unless this copy is known to be the one that may run.
    pub fn confirm_copy(&self) -> Result<(), Fault> {
        self.coordination.filter(|it| !it.is_vouched_for()).map_or(Ok(()), Coordination::confirm)
    }

    /// For a sync that has nothing to write. It still promises that all that the boot has found will
    /// last, and an earlier boot may have left changes that are not on record.
    pub fn confirm_found(&self) -> Result<(), Fault> {
        self.coordination.filter(|it| !it.has_recorded()).map_or(Ok(()), Coordination::try_confirm)
    }

    /// Gives the right to have a [`PendingChange`], if the change is to be one.
    pub(crate) fn turn_for(
        &self,
        confirmation: Confirmation,
    ) -> Result<Option<MutexGuard<'_, ()>>, Fault> {
        let awaited = self.coordination.filter(|_| confirmation == Confirmation::Awaited);
        awaited.map(|it| it.await_contact().map(|()| self.pending_turn.lock())).transpose()
    }

    /// Tells a coordinator what is on the disk.
    pub(crate) fn offer(&self, StoreState { root, pending, .. }: &StoreState) {
        let Some((coordination, mut position)) =
            self.coordination.and_then(|it| Some((it, root.position()?)))
        else {
            return;
        };
        for (name, end) in &pending.journals {
            match end {
                Some(end) => position.mark.records.insert(name.clone(), end.records),
                None => position.mark.records.remove(name),
            };
        }
        coordination.offer(position);
    }

    /// Waits until the pending change, which is on the disk, is confirmed. Then makes it, or else
    /// takes it back.
    pub(crate) fn settle(&self, inner: &mut MutexGuard<StoreState>) -> Result<(), Fault> {
        let confirmed =
            MutexGuard::unlocked(inner, || self.coordination.map_or(Ok(()), Coordination::confirm));
        let change = std::mem::take(&mut inner.pending);
        if confirmed.is_err() {
            inner.current = false;
            // Otherwise a later boot would find the change that has failed.
            let _ = self.make_current(inner);
            return confirmed;
        }
        let old = inner.root.journals.clone();
        change.apply(&mut inner.root);
        self.discard_dropped(inner, &old);
        Ok(())
    }
}
