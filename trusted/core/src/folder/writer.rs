//! Puts changes into the journal, so that those of one sync count together or not at all.

use std::collections::VecDeque;

use donjon_protocol::fault::Fault;

use super::{FolderChange, JOURNAL, Recorder, SLACK};
use donjon_store::{Encoded, Extension, Store};

/// About how much goes into one record.
const RECORD: usize = 3 << 19;

#[derive(Default)]
struct Queue {
    changes: VecDeque<FolderChange>,
    size: usize,
}

impl Queue {
    fn push(&mut self, change: FolderChange) {
        self.size += change.size();
        self.changes.push_back(change);
    }

    /// Hands records to `write` until at most `kept` bytes are left. A record that `write` refuses
    /// stays in the queue.
    fn drain(
        &mut self,
        kept: usize,
        mut write: impl FnMut(Encoded<&[FolderChange]>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        while self.size > kept {
            let (mut count, mut size) = (0, 0);
            while size < RECORD && count < self.changes.len() {
                (count, size) = (count + 1, size + self.changes[count].size());
            }
            write(Encoded(&self.changes.make_contiguous()[..count]))?;
            self.changes.drain(..count);
            self.size -= size;
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct FolderWriter {
    queue: Queue,
    /// The start of a sync that is too large for one record.
    extension: Option<Extension>,
    rewrite_at: u64,
}

impl FolderWriter {
    /// The change is kept even if the host refuses. The changes of a failed sync become part of the
    /// next sync.
    pub fn push(&mut self, store: &Store, change: FolderChange) -> Result<(), Fault> {
        self.queue.push(change);
        self.extend(store, RECORD)
    }

    fn extend(&mut self, store: &Store, kept: usize) -> Result<(), Fault> {
        self.queue.drain(kept, |record| match &mut self.extension {
            Some(extension) => extension.push(store, record),
            none => none.insert(store.extend(JOURNAL)?).push(store, record),
        })
    }

    pub fn commit(&mut self, store: &Store) -> Result<(), Fault> {
        if self.extension.is_none() && self.queue.size <= RECORD {
            return self.queue.drain(0, |record| store.append(JOURNAL, record).map(drop));
        }
        self.extend(store, 0)?;
        self.extension.iter().try_for_each(|extension| extension.commit(store))?;
        self.extension = None;
        Ok(())
    }

    pub fn may_be_outgrown(&self, store: &Store) -> bool {
        let is_idle = self.extension.is_none() && self.queue.size == 0;
        is_idle && store.size(JOURNAL) >= self.rewrite_at.max(SLACK)
    }

    pub fn compact(&mut self, store: &Store, recorder: &mut Recorder) {
        let entries = recorder.index.entries.iter();
        let sizes = entries.map(|(path, entry)| {
            entry.contents.as_ref().map_or(0, |it| it.length) + 4 * path.as_os_str().len() as u64
        });
        self.rewrite_at = 2 * sizes.map(|size| size + 128).sum::<u64>() + SLACK;
        if store.size(JOURNAL) >= self.rewrite_at && Self::rewrite(store, recorder).is_err() {
            self.rewrite_at = store.size(JOURNAL) + SLACK;
        }
    }

    /// Makes the journal hold the folder as it is, and no history.
    fn rewrite(store: &Store, recorder: &mut Recorder) -> Result<(), Fault> {
        recorder.record_afresh(
            (store.draft()?, Queue::default()),
            |(draft, queue), change| {
                queue.push(change);
                queue.drain(RECORD, |record| draft.push(record))
            },
            |(mut draft, mut queue)| {
                queue.drain(0, |record| draft.push(record))?;
                store.commit(|change| change.install(JOURNAL, draft))
            },
        )
    }
}
