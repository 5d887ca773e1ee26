//! A sealed table of keys and values. It lives in memory, over a journal of its changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use donjon_protocol::encoding::{Bytes, decode, encode};
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use parking_lot::{Mutex, RwLock};
use zeroize::Zeroizing;

use crate::{Encoded, Store};

pub const MAX_KEY: usize = 1024;
/// About how much goes into one record.
const PIECE: usize = 1 << 20;
/// The journal is rewritten when it is this much larger than twice the table.
const SLACK: u64 = 4 << 20;

pub type TableValue = Arc<Zeroizing<Vec<u8>>>;

#[derive(Encode, Decode)]
enum TableEdit {
    /// The piece of a value that starts at this offset. It counts only once a `Put` follows.
    #[n(0)]
    Piece(#[n(0)] u64, #[n(1)] Bytes),
    #[n(1)]
    Put(#[n(0)] Bytes),
    #[n(2)]
    Delete(#[n(0)] Bytes),
}

/// Readers never wait for the disk.
pub struct SealedTable {
    store: &'static Store,
    journal: String,
    entries: RwLock<BTreeMap<Vec<u8>, TableValue>>,
    /// The size of the entries. Held while changing them.
    size: Mutex<u64>,
    capacity: u64,
}

impl SealedTable {
    /// A name must not be open twice at the same time.
    pub fn open(store: &'static Store, name: &str) -> Result<Self, Fault> {
        let journal = format!("table-{name}");
        let (mut entries, mut value) =
            (BTreeMap::<Vec<u8>, TableValue>::new(), Zeroizing::new(Vec::new()));
        for record in store.read(&journal) {
            for step in decode::<Vec<TableEdit>>(&Zeroizing::new(record?)).map_err(Fault::state)? {
                match step {
                    TableEdit::Piece(offset, bytes) => {
                        value.truncate(offset as usize);
                        value.extend_from_slice(&Zeroizing::new(Vec::from(bytes)));
                    }
                    TableEdit::Put(key) => {
                        entries.insert(key.into(), Arc::new(std::mem::take(&mut value)));
                    }
                    TableEdit::Delete(key) => drop(entries.remove(&key[..])),
                }
            }
        }
        let size = entries.iter().map(|(key, value)| weight(key, value)).sum::<u64>().into();
        Ok(Self { store, journal, entries: entries.into(), size, capacity: u64::MAX })
    }

    /// Refuses to grow past `capacity` bytes.
    pub fn within(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    pub fn get(&self, key: &[u8]) -> Option<TableValue> {
        self.entries.read().get(key).cloned()
    }

    /// Shows `visit` the entries from `first` on, in order, until `visit` returns false.
    pub fn for_each(&self, first: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) {
        let _ = self.entries.read().range(first.to_vec()..).all(|(key, it)| visit(key, it));
    }

    /// Returns once it is on the host's disk. A crash leaves the old value or the new one.
    pub fn put(&self, key: &[u8], value: &[u8]) -> Result<(), Fault> {
        if key.len() > MAX_KEY {
            return Err(Fault::limit(format!("a key in storage may have {MAX_KEY} bytes")));
        }
        let mut size = self.size.lock();
        let (old, new) = (self.get(key).map_or(0, |old| weight(key, &old)), weight(key, value));
        if new > old && *size + new - old > self.capacity {
            return Err(Fault::limit("sealed storage is as large as --memory allows"));
        }
        pack([(key, value)], |record| self.store.append(&self.journal, record).map(drop))?;
        self.entries.write().insert(key.into(), Arc::new(value.to_vec().into()));
        *size = *size + new - old;
        self.compact(*size);
        Ok(())
    }

    /// Returns whether the key was there.
    pub fn delete(&self, key: &[u8]) -> Result<bool, Fault> {
        let mut size = self.size.lock();
        let Some(old) = self.get(key) else { return Ok(false) };
        self.store.append(&self.journal, Encoded([TableEdit::Delete(key.to_vec().into())]))?;
        self.entries.write().remove(key);
        *size -= weight(key, &old);
        self.compact(*size);
        Ok(true)
    }

    /// If the host has no room for the copy, the next change tries again.
    fn compact(&self, size: u64) {
        if self.store.size(&self.journal) > 2 * size + SLACK {
            let _ = self.store.draft().and_then(|mut draft| {
                let entries = self.entries.read();
                pack(entries.iter().map(|(key, it)| (&key[..], &it[..])), |it| draft.push(it))?;
                self.store.commit(|change| change.install(&self.journal, draft))
            });
        }
    }
}

/// What an entry takes as a record of its own, which is rounded up to a sector.
fn weight(key: &[u8], value: &[u8]) -> u64 {
    (key.len() + value.len() + 256) as u64
}

/// Hands `write` the records that put these entries.
fn pack<'a>(
    entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    mut write: impl FnMut(&[u8]) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut flush = |steps: Vec<TableEdit>| {
        let record = Zeroizing::new(encode(&steps));
        for step in steps {
            if let TableEdit::Piece(_, bytes) = step {
                drop(Zeroizing::new(Vec::from(bytes)));
            }
        }
        write(&record)
    };
    let (mut steps, mut size) = (Vec::new(), 0);
    for (key, value) in entries {
        for offset in (0..value.len().max(1)).step_by(PIECE) {
            if size >= PIECE / 2 {
                flush(std::mem::take(&mut steps))?;
                size = 0;
            }
            let piece = &value[offset..value.len().min(offset + PIECE)];
            size += piece.len() + key.len() + 32;
            steps.push(TableEdit::Piece(offset as u64, piece.to_vec().into()));
        }
        steps.push(TableEdit::Put(key.to_vec().into()));
    }
    flush(steps)
}
