//! The sealed store: small values in a root, and journals for all that grows.
//!
//! Every change is authenticated and synced before it returns. An append costs one write.
//! With a coordinator, a change also waits until that has recorded it.

#![forbid(unsafe_code)]

mod cipher;
mod coordination;
mod disk;
mod extension;
mod frozen;
mod holds;
mod journal;
mod root;
mod sealed;
mod segments;
mod table;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use donjon_platforms::{LauncherLink, LockedSecret};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::{Cbor, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use donjon_protocol::session::CHUNK;
use donjon_protocol::state::{Mark, StoreKey};
use parking_lot::Mutex;

pub use cipher::DerivedCipher;
use coordination::Confirmation::{self, Awaited, InBackground};
pub use coordination::Coordination;
use coordination::PendingChange;
pub use extension::Extension;
use holds::Holds;
use journal::{AppendContext, Journal};
pub use journal::{Encoded, Payload};
pub use root::Wrapping;
use root::{Header, Root};
pub use sealed::Sealed;
pub use segments::SegmentFiles;
pub use table::SealedTable;
pub use transaction::{DraftJournal, Transaction};

fn is_journal(file: &str) -> bool {
    file.starts_with("journal-")
}

pub struct Store {
    host: Arc<LauncherLink>,
    header: Header,
    key: LockedSecret,
    /// Held while a change waits for a coordinator, and locked before `inner`.
    pending_turn: Mutex<()>,
    inner: Mutex<StoreState>,
    holds: Arc<Holds>,
    coordination: Option<&'static dyn Coordination>,
}

struct StoreState {
    root: Root,
    pending: PendingChange,
    /// Whether the root on disk is this boot's latest. After a failed write, the host may hold
    /// either the old or the new root. Then nothing is appended, and no mark is given out, until a
    /// root that is newer than both is written.
    current: bool,
    /// The journals that are known to have nothing but zeros past their end.
    trimmed: BTreeSet<String>,
    /// The journals whose recovered records the host has failed to sync. No root may count those
    /// records until a sync has succeeded.
    unsynced: Vec<Journal>,
    /// Whether the drafts of earlier boots have been removed.
    swept: bool,
}

impl Store {
    fn new(
        host: &Arc<LauncherLink>,
        header: Header,
        key: Secret,
        mut root: Root,
    ) -> Result<Self, Fault> {
        root.boot = Nonce::random();
        let (pending, trimmed, unsynced) = Default::default();
        let inner = StoreState { root, pending, current: false, trimmed, unsynced, swept: false };
        let (key, holds) = (LockedSecret::new(key)?, Arc::default());
        let (host, pending_turn) = (host.clone(), Mutex::default());
        Ok(Self { host, header, key, pending_turn, inner: inner.into(), holds, coordination: None })
    }

    pub fn create(
        host: &Arc<LauncherLink>,
        identity: &Identity,
        key: &StoreKey,
        wrapping: Option<&Wrapping>,
    ) -> Result<Self, Fault> {
        let root = Root { store: Nonce::random(), ..Root::default() };
        let store = Self::new(host, Header::new(identity, key, wrapping), key.key.clone(), root)?;
        store.commit(|_| Ok(()))?;
        Ok(store)
    }

    /// Copies everything under a new key, so that an earlier enclave cannot read what follows.
    pub fn rekey(
        self,
        identity: &Identity,
        key: &StoreKey,
        wrapping: Option<&Wrapping>,
    ) -> Result<Self, Fault> {
        let root = self.inner.lock().root.clone();
        let names: Vec<_> = root.journals.keys().cloned().collect();
        let header = Header::new(identity, key, wrapping);
        let store = Self::new(&self.host, header, key.key.clone(), root)?;
        let copies = names.into_iter().map(|name| {
            let mut draft = store.draft()?;
            self.read(&name).try_for_each(|record| draft.push(&record?))?;
            Ok((name, draft))
        });
        let copies: Vec<_> = copies.collect::<Result<_, Fault>>()?;
        store.commit(|change| {
            copies.into_iter().try_for_each(|(name, draft)| change.install(&name, draft))
        })?;
        Ok(store)
    }

    /// Keeps the key, under another wrap from the next root on. This takes no space on the disk.
    pub fn rewrap(mut self, identity: &Identity, wrapping: &Wrapping) -> Self {
        let key = StoreKey { salt: self.header.salt, key: Secret::clone(&self.key) };
        self.header = Header::new(identity, &key, Some(wrapping));
        self.inner.get_mut().current = false;
        self
    }

    pub fn value<T: Cbor + Default>(&self, name: &str) -> Result<T, Fault> {
        self.inner.lock().root.value(name)
    }

    /// Sets a value without a write of its own. It is sealed with the next root.
    pub fn amend(&self, name: &str, value: &impl Cbor) {
        self.inner.lock().root.values.insert(name.into(), encode(value).into());
    }

    /// Changes a value in memory, even while the host takes no writes. No record is appended until
    /// a root that has the change is sealed.
    pub fn force_edit<T: Cbor + Default>(
        &self,
        name: &str,
        edit: impl FnOnce(&mut T),
    ) -> Result<(), Fault> {
        let (_turn, mut inner) = (self.pending_turn.lock(), self.inner.lock());
        let mut value = inner.root.value(name)?;
        edit(&mut value);
        inner.root.values.insert(name.into(), encode(&value).into());
        inner.current = false;
        Ok(())
    }

    pub fn journals(&self) -> Vec<String> {
        self.inner.lock().root.journals.keys().cloned().collect()
    }

    /// Makes all of a change, or none of it.
    pub fn commit<T>(
        &self,
        edit: impl FnOnce(&mut Transaction) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.commit_with(Awaited, edit)
    }

    /// Like [`Self::commit`], for a change that nobody is told is lasting. A coordinator hears of it
    /// in the background.
    pub fn commit_unconfirmed<T>(
        &self,
        edit: impl FnOnce(&mut Transaction) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.commit_with(InBackground, edit)
    }

    fn commit_with<T>(
        &self,
        confirmation: Confirmation,
        edit: impl FnOnce(&mut Transaction) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (turn, mut inner) = (self.turn_for(confirmation)?, self.inner.lock());
        let mut change = Transaction(inner.root.clone());
        let result = edit(&mut change)?;
        let (was_on_disk, mut root) = (inner.current, change.0);
        if turn.is_some() {
            let new = std::mem::replace(&mut root, inner.root.clone());
            inner.pending = PendingChange::between(&root, new);
        }
        if let Err(fault) = self.write_root(&mut inner, root) {
            if turn.is_some() {
                inner.pending = PendingChange::default();
            }
            // The host may have kept the new root all the same. It is replaced, so that a later
            // boot does not find the failed change.
            let _ = was_on_disk.then(|| self.make_current(&mut inner));
            return Err(fault);
        }
        turn.as_ref().map_or(Ok(()), |_| self.settle(&mut inner)).map(|()| result)
    }

    fn write_root(&self, inner: &mut StoreState, mut root: Root) -> Result<(), Fault> {
        inner.unsynced.iter().try_for_each(|journal| journal.sync(&self.host))?;
        inner.unsynced.clear();
        inner.current = false;
        inner.root.version += 1;
        root.version = inner.root.version;
        root.epoch = Nonce::random();
        let mut on_disk = root.clone();
        inner.pending.apply(&mut on_disk);
        on_disk.write(&self.host, &self.header, &self.key)?;
        inner.current = true;
        let old = std::mem::replace(&mut inner.root, root);
        self.discard_dropped(inner, &old.journals);
        self.offer(inner);
        Ok(())
    }

    /// Removes those of the `old` journals that the root no longer names.
    fn discard_dropped(&self, inner: &mut StoreState, old: &BTreeMap<String, Journal>) {
        let kept: BTreeSet<_> = inner.root.journals.values().map(Journal::file).collect();
        let dropped = old.values().map(Journal::file).filter(|file| !kept.contains(file));
        dropped.for_each(|file| self.holds.discard(&self.host, file));
        inner.trimmed.retain(|file| kept.contains(file));
    }

    fn make_current(&self, inner: &mut StoreState) -> Result<(), Fault> {
        if inner.current { Ok(()) } else { self.write_root(inner, inner.root.clone()) }
    }

    /// Makes a journal hold just these bytes, in as many records as they take.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<(), Fault> {
        let mut draft = self.draft()?;
        bytes.chunks(CHUNK).try_for_each(|chunk| draft.push(chunk))?;
        self.commit(|change| change.install(name, draft))
    }

    pub fn draft(&self) -> Result<DraftJournal<'_>, Fault> {
        self.sweep(&mut self.inner.lock())?;
        Ok(DraftJournal { store: self, journal: Some(Journal::create(&self.host)?) })
    }

    /// Removes the drafts that an earlier boot left, before this boot makes any.
    fn sweep(&self, inner: &mut StoreState) -> Result<(), Fault> {
        if !std::mem::replace(&mut inner.swept, true) {
            let kept: BTreeSet<_> = inner.root.journals.values().map(Journal::file).collect();
            let files = disk::list(&self.host)?.into_iter();
            let strays = files.filter(|file| is_journal(file) && !kept.contains(file));
            strays.for_each(|file| disk::discard(&self.host, file));
        }
        Ok(())
    }

    /// Makes the journal if need be, and makes sure that the host's root names it.
    fn prepare(&self, inner: &mut StoreState, name: &str) -> Result<(), Fault> {
        if !inner.root.journals.contains_key(name) {
            self.sweep(inner)?;
            let mut root = inner.root.clone();
            root.journals.insert(name.into(), Journal::create(&self.host)?);
            self.write_root(inner, root)?;
        }
        self.make_current(inner)
    }

    /// Adds a record to a journal, which is made if need be. Returns the journal's new size.
    pub fn append(&self, name: &str, payload: impl Payload) -> Result<u64, Fault> {
        self.append_with(Awaited, name, payload)
    }

    /// See [`Self::commit_unconfirmed`].
    pub fn append_unconfirmed(&self, name: &str, payload: impl Payload) -> Result<u64, Fault> {
        self.append_with(InBackground, name, payload)
    }

    fn append_with(
        &self,
        confirmation: Confirmation,
        name: &str,
        payload: impl Payload,
    ) -> Result<u64, Fault> {
        let (turn, mut guard) = (self.turn_for(confirmation)?, self.inner.lock());
        let inner = &mut *guard;
        self.prepare(inner, name)?;
        let end = inner.root.journals.get_mut(name).expect("made above");
        let (mut journal, file) = (end.clone(), end.file());
        // Until the record counts, the file may hold more than the journal.
        if !inner.trimmed.remove(&file) {
            journal.truncate(&self.host)?;
        }
        let writer =
            AppendContext { host: &self.host, key: &self.key, epoch: inner.root.epoch, sync: true };
        journal.append(writer, payload).inspect_err(|_| inner.current = false)?;
        let size = journal.size;
        match turn {
            Some(_) => inner.pending = PendingChange::of_journal(name, journal),
            None => *end = journal,
        }
        self.offer(inner);
        turn.as_ref().map_or(Ok(()), |_| self.settle(&mut guard))?;
        guard.trimmed.insert(file);
        Ok(size)
    }

    /// The records that a journal has at the time of this call. A missing journal has none.
    pub fn read(&self, name: &str) -> impl Iterator<Item = Result<Vec<u8>, Fault>> + use<'_> {
        let journal = self.inner.lock().root.journals.get(name).cloned();
        journal.map(|journal| journal.read(&self.host, &self.key)).into_iter().flatten()
    }

    pub fn size(&self, name: &str) -> u64 {
        self.inner.lock().root.journals.get(name).map_or(0, |journal| journal.size)
    }

    /// Fails unless the store holds all that it held at `seen`.
    pub fn check(&self, seen: &Mark) -> Result<(), Fault> {
        let root = &self.inner.lock().root;
        if seen.store != root.store {
            return Err(Fault::state(
                "the sealed state is that of another enclave of this name, not the one last seen",
            ));
        }
        if !root.mark().includes(seen) && !root.history.iter().any(|end| end.includes(seen)) {
            return Err(Fault::state(
                "the sealed state is an older copy: it lacks changes that its owner has seen",
            ));
        }
        Ok(())
    }

    /// A mark for the owner to keep, which later boots will be able to check.
    pub fn witness(&self) -> Result<Mark, Fault> {
        let inner = &mut *self.inner.lock();
        if !inner.root.witnessed {
            self.write_root(inner, Root { witnessed: true, ..inner.root.clone() })?;
        }
        self.make_current(inner)?;
        Ok(Mark { salt: Some(self.header.salt), ..inner.root.mark() })
    }
}
