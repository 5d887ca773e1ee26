//! The entries that wait to be sealed. Equal ones are counted together.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use donjon_protocol::audit::{Entry, Event};

/// Once a caller has this many different entries, its further targets are counted together as `*`.
const USES_PER_CALLER: usize = 1024;
const REFUSALS_PER_CALLER: usize = 16;
/// Once there are this many entries in all, a caller's uses have the lower limit of its refusals.
const ENTRIES: usize = 8192;
const TARGET_BYTES: usize = 128;

/// A borrowed [`Event`], which needs no allocation.
#[derive(Clone, Copy)]
pub struct EventRef<'a> {
    pub caller: &'a str,
    pub operation: &'a str,
    pub target: &'a str,
    pub allowed: bool,
}

impl EventRef<'_> {
    pub(super) fn is(&self, event: &Event) -> bool {
        (self.caller, self.operation, self.target, self.allowed)
            == (&*event.caller, &*event.operation, &*event.target, event.allowed)
    }

    pub(super) fn event(&self) -> Event {
        let Self { caller, operation, target, allowed } = *self;
        let start = target.char_indices().take_while(|(offset, _)| *offset < TARGET_BYTES);
        let target = start.map(|(_, character)| character).collect();
        Event { caller: caller.into(), operation: operation.into(), target, allowed }
    }
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[derive(Default)]
pub struct PendingEntries {
    pub entries: Vec<Entry>,
    positions: BTreeMap<Event, usize>,
    /// How many entries each caller has, counted apart for uses and for refusals.
    shares: BTreeMap<(String, bool), usize>,
    /// The position of the entry that was counted last.
    latest: usize,
}

impl PendingEntries {
    /// Returns true if this has filled the caller's share of uses.
    pub fn count(&mut self, occurred: EventRef, times: u64) -> bool {
        // A busy caller repeats the same event, which is then counted without a clock or an
        // allocation.
        if let Some(entry) = self.entries.get_mut(self.latest).filter(|it| occurred.is(&it.event)) {
            entry.count += times;
            return false;
        }
        self.add(Entry { time: now(), event: occurred.event(), count: times })
    }

    fn add(&mut self, mut entry: Entry) -> bool {
        let Event { caller, allowed, .. } = &entry.event;
        let has_room = *allowed && self.entries.len() < ENTRIES;
        let limit = if has_room { USES_PER_CALLER } else { REFUSALS_PER_CALLER };
        let share = self.shares.entry((caller.clone(), *allowed)).or_default();
        if *share >= limit && !self.positions.contains_key(&entry.event) {
            entry.event.target = "*".into();
        }
        if let Some(position) = self.positions.get(&entry.event) {
            self.latest = *position;
            self.entries[*position].count += entry.count;
            return false;
        }
        *share += 1;
        let is_full = entry.event.allowed && *share == limit;
        self.positions.insert(entry.event.clone(), self.entries.len());
        self.entries.push(entry);
        is_full || self.entries.len() == ENTRIES
    }

    /// Puts `older` ahead of what is here.
    pub fn prepend(&mut self, older: impl IntoIterator<Item = Entry>) {
        let newer = std::mem::take(self).entries;
        older.into_iter().chain(newer).for_each(|entry| _ = self.add(entry));
    }
}
