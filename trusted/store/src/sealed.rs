//! Finding a store on the host, and opening it.

use std::sync::Arc;

use donjon_platforms::LauncherLink;
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::evidence::CpuSvn;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Identity;
use donjon_tree::SEGMENT_PREFIX;

use crate::root::{self, SealedRoot};
use crate::{Store, disk, is_journal};

/// How many of the boots that gave the owner a mark are remembered.
const HISTORY: usize = 256;

/// A store as it lies on the host, not yet opened.
#[derive(Clone)]
pub struct Sealed {
    host: Arc<LauncherLink>,
    root: SealedRoot,
}

impl Sealed {
    /// `None` only when the sealed folder holds no part of a store.
    pub fn find(host: &Arc<LauncherLink>, identity: &Identity) -> Result<Option<Self>, Fault> {
        let is_part =
            |file: &str| file == root::FILE || is_journal(file) || file.starts_with(SEGMENT_PREFIX);
        if !disk::list(host)?.iter().any(|file| is_part(file)) {
            return Ok(None);
        }
        Ok(Some(Self { host: host.clone(), root: SealedRoot::read(host, identity)? }))
    }

    pub fn salt(&self) -> Nonce {
        self.root.header.salt
    }

    pub fn was_sealed_by(&self, identity: &Identity) -> bool {
        self.root.header.identity == identity.digest()
    }

    pub fn has_platform_wrap(&self) -> bool {
        self.root.header.wrap.is_some()
    }

    /// The microcode whose sealing key opens it.
    pub fn cpusvn(&self) -> Option<CpuSvn> {
        self.root.header.cpusvn
    }

    /// The lowest microcode that the store has been under. Someone who forges a store can choose
    /// `earlier_cpusvn` freely. But they can wrap the key only for a microcode whose sealing key
    /// they have, so the result is no higher than that.
    pub fn lowest_cpusvn(&self) -> Option<CpuSvn> {
        self.cpusvn().into_iter().chain(self.root.header.earlier_cpusvn).reduce(CpuSvn::lowest)
    }

    pub fn unwrap_key(&self, sealing_key: &Secret) -> Option<Secret> {
        self.root.header.unwrap_key(sealing_key)
    }

    /// Checks every byte of the root and the journals, and changes nothing.
    pub fn open(&self, key: Secret) -> Result<Store, Fault> {
        let mut root = self.root.open(&key)?;
        let mut unsynced = Vec::new();
        for journal in root.journals.values_mut() {
            let named = journal.records;
            journal.recover(&self.host, &key, root.epoch)?;
            unsynced.extend((journal.records > named).then(|| journal.clone()));
        }
        // If the last boot died before a sync, its record is only in the host's cache.
        unsynced.retain(|journal| journal.sync(&self.host).is_err());
        if std::mem::take(&mut root.witnessed) {
            root.history.push(root.mark());
            root.history.drain(..root.history.len().saturating_sub(HISTORY));
        }
        (root.found, root.term) = (root.position().or(root.found), None);
        let store = Store::new(&self.host, self.root.header.clone(), key, root)?;
        store.inner.lock().unsynced = unsynced;
        Ok(store)
    }
}
