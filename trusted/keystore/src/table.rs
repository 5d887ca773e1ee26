//! Where keys are kept: a sealed table by label, an index by id, and the keys in use, parsed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{Stored, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{KeyInfo, KeyRef, PAGE, SecretBytes};
use donjon_protocol::text::{Escaped, Size};
use donjon_store::{SealedTable, Store};
use minicbor::{Decode, Encode};
use parking_lot::{Mutex, RwLock};

use crate::{PrivateKey, missing};

/// How many keys stay parsed. A parsed RSA key takes several times the memory of a stored one.
const MOST_PARSED: usize = 4096;
/// What the table and the index spend on a key, besides its record.
const OVERHEAD: u64 = 400;
/// A page ends once it is this large.
const PAGE_BYTES: usize = 512 << 10;

#[derive(Encode, Decode)]
pub struct KeyRecord {
    #[n(0)]
    pub info: KeyInfo,
    #[n(1)]
    pub pkcs8: SecretBytes,
}

impl Stored for KeyRecord {
    const FORMAT: &'static str = "key";
    const VERSION: u32 = 2;
    const SAME_SINCE: u32 = 1;

    /// A replica of 0.1.0 must refuse a key whose usage it would ignore, and take any other.
    fn to_stored(&self) -> Vec<u8> {
        let version = if self.info.usage.is_some() { Self::VERSION } else { Self::SAME_SINCE };
        encode(&(Self::FORMAT, version, self))
    }
}

#[derive(Clone)]
pub struct CachedKey {
    pub key: Arc<PrivateKey>,
    pub pkcs1_decrypt: bool,
    fingerprint: Digest,
}

pub struct KeyTable {
    table: SealedTable,
    parsed: RwLock<HashMap<String, CachedKey>>,
    by_id: RwLock<BTreeSet<(Vec<u8>, String)>>,
    /// The memory that the keys take. The lock is held for the whole of a change.
    used: Mutex<u64>,
    /// The most memory that the keys may take. A store that outgrew the enclave's memory could not
    /// be opened again.
    capacity: u64,
}

impl KeyTable {
    pub fn open(store: &'static Store, memory: u64) -> Result<Self, Fault> {
        let table = SealedTable::open(store, "keys")?;
        let (mut ids, mut used) = (Vec::new(), 0);
        table.for_each(b"", |_, stored| {
            used += cost(stored);
            ids.push(parse(stored).map(|KeyRecord { info, .. }| (info.id.into(), info.label)));
            true
        });
        let by_id = RwLock::new(ids.into_iter().collect::<Result<_, _>>()?);
        Ok(Self {
            table,
            parsed: RwLock::default(),
            by_id,
            used: used.into(),
            capacity: memory / 2,
        })
    }

    pub fn used(&self) -> u64 {
        *self.used.lock()
    }

    pub fn find(&self, label: &str) -> Result<Option<KeyRecord>, Fault> {
        self.table.get(label.as_bytes()).map(|stored| parse(&stored)).transpose()
    }

    pub fn record(&self, key: &KeyRef) -> Result<KeyRecord, Fault> {
        let meant = |it: &KeyRecord| key.fingerprint.is_none_or(|own| own == it.info.fingerprint());
        self.find(&key.label)?.filter(meant).ok_or_else(|| missing(&key.label))
    }

    pub fn parsed(&self, key: &KeyRef) -> Result<CachedKey, Fault> {
        let cached = self.parsed.read().get(&key.label).cloned();
        let parsed = cached.map_or_else(|| self.parse_and_cache(&key.label), Ok)?;
        match key.fingerprint {
            Some(meant) if meant != parsed.fingerprint => Err(missing(&key.label)),
            _ => Ok(parsed),
        }
    }

    fn parse_and_cache(&self, label: &str) -> Result<CachedKey, Fault> {
        let stored = self.table.get(label.as_bytes()).ok_or_else(|| missing(label))?;
        let KeyRecord { info, pkcs8 } = parse(&stored)?;
        let parsed = CachedKey {
            key: PrivateKey::from_pkcs8(&pkcs8, info.usage().clone())?.into(),
            pkcs1_decrypt: info.pkcs1_decrypt,
            fingerprint: info.fingerprint(),
        };
        let mut cache = self.parsed.write();
        // A key that was deleted while it was being parsed must not live on here.
        if self.table.get(label.as_bytes()).is_some_and(|now| Arc::ptr_eq(&now, &stored)) {
            if cache.len() >= MOST_PARSED {
                let mut keep = false;
                cache.retain(|_, _| {
                    keep = !keep;
                    keep
                });
            }
            cache.insert(label.into(), parsed.clone());
        }
        Ok(parsed)
    }

    /// The visible keys that follow `after`, and whether there are more.
    pub fn page(
        &self,
        id: Option<&[u8]>,
        after: Option<&str>,
        visible: &dyn Fn(&str) -> bool,
    ) -> Result<(Vec<KeyInfo>, bool), Fault> {
        let after = after.unwrap_or_default();
        let (mut keys, mut size, mut more) = (Vec::new(), 0, false);
        let mut offer = |label: &str, stored: &[u8]| {
            if label != after && visible(label) {
                more = keys.len() == PAGE || size >= PAGE_BYTES;
                keys.extend((!more).then(|| parse(stored).map(|record| record.info)));
                size += stored.len();
            }
            !more
        };
        match id {
            None => self.table.for_each(after.as_bytes(), |label, stored| {
                offer(&String::from_utf8_lossy(label), stored)
            }),
            Some(id) => {
                let by_id = self.by_id.read();
                let same_id = by_id.range((id.into(), after.into())..).take_while(|it| it.0 == id);
                for (_, label) in same_id {
                    if self.table.get(label.as_bytes()).is_some_and(|it| !offer(label, &it)) {
                        break;
                    }
                }
            }
        }
        Ok((keys.into_iter().collect::<Result<_, _>>()?, more))
    }

    pub fn check_free(&self, label: &str) -> Result<(), Fault> {
        match self.table.get(label.as_bytes()) {
            None => Ok(()),
            Some(_) => Err(Fault::taken(format!(
                "there is a key `{}` already; choose another label, or delete that key first",
                Escaped(label)
            ))),
        }
    }

    pub fn insert(&self, record: KeyRecord) -> Result<KeyInfo, Fault> {
        let mut used = self.used.lock();
        self.check_free(&record.info.label)?;
        self.write(&mut used, &record)?;
        self.by_id.write().insert((record.info.id.to_vec(), record.info.label.clone()));
        Ok(record.info)
    }

    /// In one write, so that the label is never without a key.
    pub fn replace(&self, record: &KeyRecord) -> Result<(), Fault> {
        let (mut used, label) = (self.used.lock(), &record.info.label);
        let old = self.find(label)?;
        self.write(&mut used, record)?;
        self.parsed.write().remove(label);
        let mut by_id = self.by_id.write();
        old.into_iter().for_each(|old| _ = by_id.remove(&(old.info.id.into(), old.info.label)));
        by_id.insert((record.info.id.to_vec(), label.clone()));
        Ok(())
    }

    /// `change` leaves the label and the id as they are.
    pub fn amend(
        &self,
        key: &KeyRef,
        change: impl FnOnce(&mut KeyInfo) -> Result<(), Fault>,
    ) -> Result<KeyInfo, Fault> {
        let mut used = self.used.lock();
        let mut record = self.record(key)?;
        change(&mut record.info)?;
        self.write(&mut used, &record)?;
        Ok(record.info)
    }

    pub fn remove(&self, key: &KeyRef) -> Result<KeyInfo, Fault> {
        let mut used = self.used.lock();
        let (KeyRecord { info, .. }, freed) = (self.record(key)?, self.cost_of(&key.label));
        self.table.delete(info.label.as_bytes())?;
        self.parsed.write().remove(&info.label);
        self.by_id.write().remove(&(info.id.to_vec(), info.label.clone()));
        *used -= freed;
        Ok(info)
    }

    fn write(&self, used: &mut u64, record: &KeyRecord) -> Result<(), Fault> {
        let (label, stored) = (&record.info.label, SecretBytes(record.to_stored()));
        let after_write = *used + cost(&stored) - self.cost_of(label);
        if after_write > self.capacity.max(*used) {
            return Err(Fault::limit(format!(
                "the keys fill {}, which is half of the enclave's memory; `donjon upgrade NAME \
                 --memory SIZE` gives it more",
                Size(self.capacity)
            )));
        }
        self.table.put(label.as_bytes(), &stored)?;
        *used = after_write;
        Ok(())
    }

    fn cost_of(&self, label: &str) -> u64 {
        self.table.get(label.as_bytes()).map_or(0, |stored| cost(&stored))
    }
}

fn parse(stored: &[u8]) -> Result<KeyRecord, Fault> {
    KeyRecord::from_stored(stored).map_err(Fault::state)
}

fn cost(stored: &[u8]) -> u64 {
    stored.len() as u64 + OVERHEAD
}
