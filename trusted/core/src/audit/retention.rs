//! What is kept when the oldest batches are dropped: each caller's newest entries, in equal shares.

use std::collections::BTreeMap;

use donjon_protocol::audit::{Batch, CARRIED, ENCLAVE, Entry, Head};
use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;

use super::BATCH_ENTRIES;
use super::pending::{EventRef, now};
use donjon_store::{DraftJournal, Encoded, Store};

/// Returns a new journal that follows `head`, with up to `room` bytes of the entries of `journal`.
/// Also returns the head of the new journal.
pub fn carry_over<'a>(
    store: &'a Store,
    journal: &str,
    room: u64,
    mut head: Head,
) -> Result<(DraftJournal<'a>, Head), Fault> {
    let mut left = BTreeMap::<String, u64>::new();
    each_entry(store, journal, |entry| {
        *left.entry(entry.event.caller.clone()).or_default() += size(&entry);
        Ok(())
    })?;
    let share = room / left.len().max(1) as u64;

    let (mut draft, mut kept) = (store.draft()?, Vec::new());
    let mut seal = |kept: &mut Vec<Entry>| {
        let event =
            EventRef { caller: ENCLAVE, operation: CARRIED, target: "", allowed: true }.event();
        let heading = Entry { time: now(), event, count: kept.len() as u64 };
        let entries = [heading].into_iter().chain(kept.drain(..)).collect();
        let batch = Batch { follows: head, entries };
        head = batch.head();
        draft.push(Encoded(batch))
    };
    each_entry(store, journal, |entry| {
        let left = left.get_mut(&entry.event.caller).expect("it was counted");
        let is_kept = *left <= share;
        *left -= size(&entry);
        kept.extend(is_kept.then_some(entry));
        if kept.len() < BATCH_ENTRIES { Ok(()) } else { seal(&mut kept) }
    })?;
    if !kept.is_empty() {
        seal(&mut kept)?;
    }
    Ok((draft, head))
}

fn each_entry(
    store: &Store,
    journal: &str,
    mut visit: impl FnMut(Entry) -> Result<(), Fault>,
) -> Result<(), Fault> {
    store.read(journal).try_for_each(|record| {
        let batch: Batch = decode(&record?).map_err(Fault::state)?;
        let headings = usize::from(batch.is_carried());
        batch.entries.into_iter().skip(headings).try_for_each(&mut visit)
    })
}

/// Roughly the size of the encoded entry.
fn size(Entry { event, .. }: &Entry) -> u64 {
    (event.caller.len() + event.operation.len() + event.target.len() + 20) as u64
}
