//! The store as it was at one moment, for a backup. Nothing is written to take it.
//!
//! Journals and segments only grow, so it is enough to note their ends and to keep their files.

use std::sync::Arc;

use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::encoding::{Cbor, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::state::Mark;
use donjon_tree::{JOURNAL, SEGMENT_PREFIX, SealedTree};

use crate::Store;
use crate::holds::Hold;
use crate::journal::Journal;
use crate::root::{self, Root};

const CACHE: usize = 1 << 20;

pub struct Frozen<'a> {
    store: &'a Store,
    root: Root,
    sealed_root: Vec<u8>,
    tree: SealedTree,
    holds: Vec<Arc<Hold>>,
}

impl Store {
    /// In the copy alone, the value `name` is set to `value`.
    pub fn freeze(&self, (name, value): (&str, impl Cbor)) -> Result<Frozen<'_>, Fault> {
        let (files, inner) = (self.segment_files(), self.inner.lock());
        let mut root = inner.root.clone();
        root.values.insert(name.into(), encode(&value).into());
        // The lock is held, so no segment that this root needs can be removed: that takes a commit
        // first.
        let mut segments = files.list()?;
        // The files that reserve disk space are not held. They are made again under the same names,
        // so their removal cannot be put off.
        segments.retain(|file| file.len() == SEGMENT_PREFIX.len() + 2 * size_of::<Nonce>());
        let journals = root.journals.values().map(Journal::file);
        let holds = self.holds.hold(&self.host, journals.chain(segments.iter().cloned()));
        drop(inner);

        let mut tree = SealedTree::new(files, CACHE);
        let records = root.journals.get(JOURNAL).map(|it| it.read(&self.host, &self.key));
        tree.replay(records.into_iter().flatten(), &mut segments)?;

        // The backup counts as a boot of its own, so that no later state of the original passes for
        // it.
        root.history.push(root.mark());
        (root.boot, root.epoch, root.witnessed) = (Nonce::random(), Nonce::random(), true);
        (root.term, root.found) = (None, None);
        // Without these fields, no enclave opens the backup unattended, and the enclave that is
        // given its key changes to a new key.
        let mut header = self.header.clone();
        (header.identity, header.wrap, header.cpusvn) = (Digest::default(), None, None);
        let sealed_root = root.seal(&header, &self.key)?;
        Ok(Frozen { store: self, root, sealed_root, tree, holds })
    }
}

impl Frozen<'_> {
    pub fn mark(&self) -> Mark {
        Mark { salt: Some(self.store.header.salt), ..self.root.mark() }
    }

    pub fn value<T: Cbor + Default>(&self, name: &str) -> Result<T, Fault> {
        self.root.value(name)
    }

    pub fn size(&self) -> u64 {
        let journals = self.root.journals.values().map(|journal| journal.size);
        let segments = self.tree.files().map(|(_, size)| size);
        journals.chain(segments).sum::<u64>() + self.sealed_root.len() as u64
    }

    /// Shows `visit` every file, a piece at a time, having checked what the host gave. Damage to
    /// the data folder costs only some of its files, so such damage does not stop the copy, and is
    /// returned as `Some`.
    pub fn copy(
        self,
        mut visit: impl FnMut(&str, Vec<u8>) -> Result<(), Fault>,
    ) -> Result<Option<Fault>, Fault> {
        let Self { store, root, sealed_root, tree, holds: _holds } = self;
        visit(root::FILE, sealed_root)?;
        for journal in root.journals.values() {
            journal.read(&store.host, &store.key).copy(|bytes| visit(&journal.file(), bytes))?;
        }
        Ok(tree.copy_files(|file, bytes| Ok(visit(file, bytes)?))?)
    }
}
