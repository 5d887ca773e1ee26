//! Object handles. A key appears as a private key, a public key and its certificates. It keeps its
//! handles for as long as it keeps its label.

use std::collections::BTreeMap;
use std::sync::Arc;

use cryptoki_sys::*;
use donjon_protocol::keys::{KeyInfo, KeyRef};

/// A handle is a key's number times this, plus the number of the part.
const PARTS: CK_OBJECT_HANDLE = 64;

pub struct KnownKey {
    pub info: KeyInfo,
    pub reference: KeyRef,
    /// Set for a public key that the caller imported without storing it. The key ends with this
    /// session.
    pub session: Option<CK_SESSION_HANDLE>,
}

impl KnownKey {
    pub fn new(info: KeyInfo, session: Option<CK_SESSION_HANDLE>) -> Arc<Self> {
        Arc::new(Self { reference: info.reference(), info, session })
    }

    pub fn objects(self: &Arc<Self>) -> impl Iterator<Item = KeyObject> {
        (0..PARTS).filter_map(|number| self.object(number))
    }

    fn object(self: &Arc<Self>, number: CK_OBJECT_HANDLE) -> Option<KeyObject> {
        let part = match number as usize {
            0 => self.session.is_none().then_some(KeyPart::Private)?,
            1 => KeyPart::Public,
            later => {
                (later - 2 < self.info.chain.len()).then_some(KeyPart::Certificate(later - 2))?
            }
        };
        Some(KeyObject { key: self.clone(), part })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeyPart {
    Private,
    Public,
    /// With its place in the chain.
    Certificate(usize),
}

pub struct KeyObject {
    pub key: Arc<KnownKey>,
    pub part: KeyPart,
}

pub struct ObjectTable {
    keys: BTreeMap<CK_ULONG, (CK_SLOT_ID, Arc<KnownKey>)>,
    stored: BTreeMap<(CK_SLOT_ID, String), CK_ULONG>,
    imported: Vec<(CK_SESSION_HANDLE, CK_ULONG)>,
    /// No number is used twice, so a stale handle names nothing.
    last: CK_ULONG,
}

impl ObjectTable {
    pub const fn new() -> Self {
        Self { keys: BTreeMap::new(), stored: BTreeMap::new(), imported: Vec::new(), last: 0 }
    }

    pub fn clear(&mut self) {
        *self = Self { last: self.last, ..Self::new() };
    }

    pub fn get(&self, slot: CK_SLOT_ID, handle: CK_OBJECT_HANDLE) -> Option<KeyObject> {
        let (_, key) = self.keys.get(&(handle / PARTS)).filter(|(owner, _)| *owner == slot)?;
        key.object(handle % PARTS)
    }

    /// Gives the object's handle, and updates what the table knows of its key.
    pub fn handle(
        &mut self,
        slot: CK_SLOT_ID,
        KeyObject { key, part }: KeyObject,
    ) -> CK_OBJECT_HANDLE {
        let number = self.number_of(slot, &key).unwrap_or_else(|| self.add(slot, &key));
        self.keys.insert(number, (slot, key));
        let part = match part {
            KeyPart::Private => 0,
            KeyPart::Public => 1,
            KeyPart::Certificate(place) => 2 + place as CK_ULONG,
        };
        number * PARTS + part
    }

    fn number_of(&self, slot: CK_SLOT_ID, key: &Arc<KnownKey>) -> Option<CK_ULONG> {
        if key.session.is_some() {
            let mut numbers = self.imported.iter().map(|(_, number)| *number);
            return numbers.find(|number| Arc::ptr_eq(&self.keys[number].1, key));
        }
        let number = self.stored.get(&(slot, key.info.label.clone()))?;
        (self.keys[number].1.info.spki == key.info.spki).then_some(*number)
    }

    fn add(&mut self, slot: CK_SLOT_ID, key: &KnownKey) -> CK_ULONG {
        self.last += 1;
        if let Some(session) = key.session {
            self.imported.push((session, self.last));
        } else if let Some(old) = self.stored.insert((slot, key.info.label.clone()), self.last) {
            self.keys.remove(&old);
        }
        self.last
    }

    pub fn remove(&mut self, handle: CK_OBJECT_HANDLE) {
        match self.keys.remove(&(handle / PARTS)) {
            Some((slot, key)) if key.session.is_none() => {
                self.stored.remove(&(slot, key.info.label.clone()));
            }
            _ => self.imported.retain(|(_, number)| *number != handle / PARTS),
        }
    }

    pub fn imported_into(&self, slot: CK_SLOT_ID) -> Vec<Arc<KnownKey>> {
        let keys = self.imported.iter().map(|(_, number)| &self.keys[number]);
        keys.filter(|(owner, _)| *owner == slot).map(|(_, key)| key.clone()).collect()
    }

    pub fn drop_orphans(&mut self, is_open: impl Fn(CK_SESSION_HANDLE) -> bool) {
        for (_, number) in self.imported.extract_if(.., |(session, _)| !is_open(*session)) {
            self.keys.remove(&number);
        }
    }
}
