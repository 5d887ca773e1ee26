//! The audit log. Use and refusal are counted in memory and sealed a batch at a time.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use donjon_protocol::audit::{Batch, Entry, Event, Head, Span};
use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use parking_lot::Mutex;

use crate::store::{Encoded, Store};

const JOURNAL: &str = "audit";
const OLDER_JOURNAL: &str = "audit-older";
/// When the journal reaches this size it takes the older one's place.
const JOURNAL_SIZE: u64 = 64 << 20;
/// Past so many different entries in a batch, targets are counted together as `*`. Otherwise a
/// flood of made-up ones could push history out.
const DISTINCT_USES: usize = 256;
const DISTINCT_REFUSALS: usize = 16;
const TARGET_BYTES: usize = 128;

#[derive(Default)]
pub struct Audit {
    unsealed: Mutex<Unsealed>,
    head: Mutex<Head>,
}

#[derive(Default)]
struct Unsealed {
    entries: Vec<Entry>,
    positions: BTreeMap<Event, usize>,
    refusals: usize,
    /// Of the entry that was counted last.
    latest: usize,
}

impl Unsealed {
    fn add(&mut self, mut entry: Entry) {
        let crowded = match entry.event.allowed {
            true => self.entries.len() >= DISTINCT_USES,
            false => self.refusals >= DISTINCT_REFUSALS,
        };
        if crowded && !self.positions.contains_key(&entry.event) {
            entry.event.target = "*".into();
        }
        if let Some(position) = self.positions.get(&entry.event) {
            self.latest = *position;
            self.entries[*position].count += entry.count;
        } else {
            self.refusals += usize::from(!entry.event.allowed);
            self.positions.insert(entry.event.clone(), self.entries.len());
            self.entries.push(entry);
        }
    }
}

impl Audit {
    pub fn restore(&self, store: &Store) -> Result<(), Fault> {
        let journal = if store.size(JOURNAL) > 0 { JOURNAL } else { OLDER_JOURNAL };
        if let Some(last) = store.read(journal).try_fold(None, |_, record| record.map(Some))? {
            *self.head.lock() = decode::<Batch>(&last).map_err(Fault::state)?.head();
        }
        Ok(())
    }

    pub fn note(&self, caller: &str, operation: &str, target: &str, allowed: bool) {
        self.note_many(caller, operation, target, allowed, 1);
    }

    pub fn note_many(
        &self,
        caller: &str,
        operation: &str,
        target: &str,
        allowed: bool,
        times: u64,
    ) {
        let unsealed = &mut *self.unsealed.lock();
        // A busy caller repeats itself, and then needs neither the clock nor the heap.
        if let Some(Entry { event, count, .. }) = unsealed.entries.get_mut(unsealed.latest)
            && (&*event.caller, &*event.operation, &*event.target, event.allowed)
                == (caller, operation, target, allowed)
        {
            return *count += times;
        }
        let start = target.char_indices().take_while(|(offset, _)| *offset < TARGET_BYTES);
        let target = start.map(|(_, character)| character).collect();
        let event = Event { caller: caller.into(), operation: operation.into(), target, allowed };
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        unsealed.add(Entry { time, event, count: times });
    }

    pub fn flush(&self, store: &Store) -> Result<(), Fault> {
        let mut head = self.head.lock();
        let entries = std::mem::take(&mut *self.unsealed.lock()).entries;
        if entries.is_empty() {
            return Ok(());
        }
        let batch = Batch { follows: *head, entries };
        let size = store.append(JOURNAL, Encoded(&batch)).inspect_err(|_| {
            let mut unsealed = self.unsealed.lock();
            let newer = std::mem::take(&mut *unsealed).entries;
            batch.entries.iter().cloned().chain(newer).for_each(|entry| unsealed.add(entry));
        })?;
        *head = batch.head();
        if size < JOURNAL_SIZE {
            return Ok(());
        }
        store.commit(|change| {
            change.rename(JOURNAL, OLDER_JOURNAL);
            Ok(())
        })
    }

    /// Hands every sealed batch to `send`, oldest first, for as long as it gives true.
    pub fn read(&self, store: &Store, mut send: impl FnMut(Batch) -> bool) -> Result<Span, Fault> {
        let (records, head) = {
            let head = self.head.lock();
            (store.read(OLDER_JOURNAL).chain(store.read(JOURNAL)), *head)
        };
        let mut follows = None;
        for record in records {
            let batch: Batch = decode(&record?).map_err(Fault::state)?;
            follows.get_or_insert(batch.follows);
            if !send(batch) {
                break;
            }
        }
        Ok(Span { follows: follows.unwrap_or(head), head })
    }
}
