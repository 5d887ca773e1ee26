//! The audit log. Use and refusal are counted in memory and sealed a batch at a time.

mod advance;
mod pending;
mod retention;
#[cfg(test)]
mod tests;

use donjon_protocol::audit::{Batch, Entry, Head, Span};
use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use parking_lot::Mutex;

use self::advance::{Advances, Coverage};
pub use self::pending::EventRef;
use self::pending::PendingEntries;
use donjon_store::{Encoded, Store};

const JOURNAL: &str = "audit";
const OLDER_JOURNAL: &str = "audit-older";
const ADVANCES: &str = "audit-advance";
pub const JOURNAL_SIZE: u64 = 64 << 20;
/// This many entries fit into one record, even if each is as long as it can be.
const BATCH_ENTRIES: usize = 2048;

pub struct Audit {
    /// Never held while the host is waited for.
    unsealed: Mutex<Unsealed>,
    /// Held while anything is written.
    head: Mutex<Head>,
    /// When the journal reaches this size, it replaces the older journal.
    journal_size: u64,
}

#[derive(Default)]
struct Unsealed {
    pending: PendingEntries,
    advances: Advances,
}

impl Audit {
    pub fn new(journal_size: u64) -> Self {
        Self { unsealed: Mutex::default(), head: Mutex::default(), journal_size }
    }

    pub fn restore(&self, store: &Store) -> Result<(), Fault> {
        let journal = if store.size(JOURNAL) > 0 { JOURNAL } else { OLDER_JOURNAL };
        if let Some(last) = store.read(journal).try_fold(None, |_, record| record.map(Some))? {
            *self.head.lock() = decode::<Batch>(&last).map_err(Fault::state)?.head();
        }
        let inherited: Vec<Entry> = store.value(ADVANCES)?;
        let unsealed = &mut *self.unsealed.lock();
        unsealed.pending.prepend(inherited.clone());
        unsealed.advances.inherited = inherited;
        Ok(())
    }

    /// If this fills the caller's share of the batch, it waits until the batch is sealed. So a
    /// caller cannot hide a real target behind many made-up ones.
    pub fn note(&self, store: Option<&Store>, occurred: EventRef, times: u64) {
        let is_full = self.unsealed.lock().pending.count(occurred, times);
        if let (true, Some(store)) = (is_full, store) {
            let _ = self.flush(store);
        }
    }

    /// Notes a use that is about to be made. It fails unless a sealed entry covers that use.
    pub fn note_ahead(
        &'static self,
        store: &'static Store,
        occurred: EventRef,
    ) -> Result<(), Fault> {
        loop {
            let mut unsealed = self.unsealed.lock();
            let cover = unsealed.advances.draw(occurred)?;
            if let Coverage::Spent(position) = cover {
                drop(unsealed);
                self.renew(store, position)?;
                continue;
            }
            if let Coverage::Unconfirmed(position) = cover {
                drop(unsealed);
                store.confirm_copy().map_err(unrecorded)?;
                self.unsealed.lock().advances.confirm(position);
                continue;
            }
            let is_full = unsealed.pending.count(occurred, 1);
            drop(unsealed);
            // If the thread or the renewal fails, a later use finds its cover spent and reports the
            // failure.
            if let Coverage::Low(position) = cover {
                let _ = crate::spawn("donjon-audit", move || _ = self.renew(store, position));
            }
            if is_full {
                let _ = self.flush(store);
            }
            return Ok(());
        }
    }

    fn renew(&self, store: &Store, position: usize) -> Result<(), Fault> {
        let _writing = self.head.lock();
        let Some((more, entries)) = self.unsealed.lock().advances.renewal(position)? else {
            return Ok(());
        };
        save_advances(store, &entries).map_err(unrecorded)?;
        self.unsealed.lock().advances.extend(position, more);
        Ok(())
    }

    pub fn flush(&self, store: &Store) -> Result<(), Fault> {
        let mut head = self.head.lock();
        let (entries, uses) = {
            let unsealed = &mut *self.unsealed.lock();
            (std::mem::take(&mut unsealed.pending).entries, unsealed.advances.unsealed())
        };
        for start in (0..entries.len()).step_by(BATCH_ENTRIES) {
            let rest = entries[start..].iter().cloned();
            let batch =
                Batch { follows: *head, entries: rest.clone().take(BATCH_ENTRIES).collect() };
            if let Err(fault) = store.append_unconfirmed(JOURNAL, Encoded(&batch)) {
                self.unsealed.lock().pending.prepend(rest);
                return Err(fault);
            }
            *head = batch.head();
        }
        let remaining = {
            let advances = &mut self.unsealed.lock().advances;
            advances.settle(&uses);
            (!std::mem::take(&mut advances.inherited).is_empty()).then(|| advances.entries())
        };
        remaining.map_or(Ok(()), |entries| save_advances(store, &entries))?;
        if store.size(JOURNAL) >= self.journal_size {
            *head = self.rotate(store, *head)?;
        }
        Ok(())
    }

    fn rotate(&self, store: &Store, head: Head) -> Result<Head, Fault> {
        let room = self.journal_size / 4;
        let (carried, head) = retention::carry_over(store, OLDER_JOURNAL, room, head)?;
        store.commit_unconfirmed(|change| {
            change.rename(JOURNAL, OLDER_JOURNAL);
            change.install(JOURNAL, carried)
        })?;
        Ok(head)
    }

    /// Refuses all further uses, and seals the entries that are left. The entries in advance are
    /// withdrawn, as far as the log has their uses.
    pub fn close(&self, store: &Store) -> Result<(), Fault> {
        {
            let _writing = self.head.lock();
            self.unsealed.lock().advances.close();
        }
        let flushed = self.flush(store);
        let _writing = self.head.lock();
        let entries = self.unsealed.lock().advances.entries();
        if store.value::<Vec<Entry>>(ADVANCES)? != entries {
            save_advances(store, &entries)?;
        }
        flushed
    }

    /// Hands every sealed batch to `send`, oldest first, until `send` returns false.
    pub fn read(&self, store: &Store, mut send: impl FnMut(Batch) -> bool) -> Result<Span, Fault> {
        let is_failing = self.flush(store).is_err();
        let (records, head, unsealed) = {
            let head = self.head.lock();
            let unsealed = is_failing.then(|| self.unsealed.lock().pending.entries.clone());
            (store.read(OLDER_JOURNAL).chain(store.read(JOURNAL)), *head, unsealed)
        };
        let mut follows = None;
        for record in records {
            let batch: Batch = decode(&record?).map_err(Fault::state)?;
            follows.get_or_insert(batch.follows);
            if !send(batch) {
                break;
            }
        }
        Ok(Span { follows: follows.unwrap_or(head), head, unsealed })
    }
}

fn unrecorded(fault: Fault) -> Fault {
    let message = format!("this use cannot be put on record, so it is not made: {}", fault.message);
    Fault { message, ..fault }
}

fn save_advances(store: &Store, entries: &Vec<Entry>) -> Result<(), Fault> {
    store.commit_unconfirmed(|change| {
        change.set(ADVANCES, entries);
        Ok(())
    })
}
