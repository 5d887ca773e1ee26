//! What a commit can do to the store.

use donjon_protocol::crypto::Nonce;
use donjon_protocol::encoding::{Cbor, encode};
use donjon_protocol::fault::Fault;

use crate::journal::{AppendContext, Journal, Payload};
use crate::root::Root;
use crate::{Store, disk};

pub struct Transaction(pub(crate) Root);

impl Transaction {
    pub fn value<T: Cbor + Default>(&self, name: &str) -> Result<T, Fault> {
        self.0.value(name)
    }

    pub fn set(&mut self, name: &str, value: &impl Cbor) {
        self.0.values.insert(name.into(), encode(value).into());
    }

    pub fn install(&mut self, name: &str, mut draft: DraftJournal) -> Result<(), Fault> {
        draft.journal().truncate(&draft.store.host)?;
        // From here on the file stays even if the commit fails, since the host may have kept the
        // root that names it.
        self.0.journals.extend(draft.journal.take().map(|journal| (name.into(), journal)));
        Ok(())
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let journal = self.0.journals.remove(from);
        self.0.journals.extend(journal.map(|journal| (to.into(), journal)));
    }

    pub fn retain_journals(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.journals.retain(|name, _| is_kept(name));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.journals.remove(name);
    }
}

/// A journal that is no part of the store until a [`Transaction`] installs it.
pub struct DraftJournal<'a> {
    pub(crate) store: &'a Store,
    pub(crate) journal: Option<Journal>,
}

impl DraftJournal<'_> {
    fn journal(&self) -> &Journal {
        self.journal.as_ref().expect("only installing takes it")
    }

    pub fn push(&mut self, payload: impl Payload) -> Result<(), Fault> {
        let Store { host, key, .. } = self.store;
        let writer = AppendContext { host, key, epoch: Nonce::default(), sync: false };
        self.journal.as_mut().expect("only installing takes it").append(writer, payload)
    }

    pub fn read(&self) -> impl Iterator<Item = Result<Vec<u8>, Fault>> {
        self.journal().read(&self.store.host, &self.store.key)
    }
}

impl Drop for DraftJournal<'_> {
    fn drop(&mut self) {
        if let Some(journal) = &self.journal {
            disk::discard(&self.store.host, journal.file());
        }
    }
}
