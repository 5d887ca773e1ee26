//! Records at the end of a journal that count together or not at all.

use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::Fault;

use crate::Store;
use crate::journal::{AppendContext, Journal, Payload};

/// The records carry no root's epoch, so they count only once a root names their end. Nothing else
/// may be appended to the journal until then. Each step can be tried again after a failure.
pub struct Extension {
    name: String,
    journal: Journal,
    /// Whether there is nothing but zeros past the end.
    is_trimmed: bool,
}

impl Store {
    pub fn extend(&self, name: &str) -> Result<Extension, Fault> {
        let inner = &mut *self.inner.lock();
        self.prepare(inner, name)?;
        let journal = inner.root.journals[name].clone();
        let is_trimmed = inner.trimmed.remove(&journal.file());
        Ok(Extension { name: name.into(), journal, is_trimmed })
    }
}

impl Extension {
    pub fn push(&mut self, store: &Store, payload: impl Payload) -> Result<(), Fault> {
        let Store { host, key, .. } = store;
        if !std::mem::take(&mut self.is_trimmed) {
            self.journal.truncate(host)?;
        }
        self.journal
            .append(AppendContext { host, key, epoch: Nonce::default(), sync: false }, payload)?;
        self.is_trimmed = true;
        Ok(())
    }

    pub fn commit(&self, store: &Store) -> Result<(), Fault> {
        self.journal.truncate(&store.host)?;
        store.commit(|change| {
            change.0.journals.insert(self.name.clone(), self.journal.clone());
            Ok(())
        })
    }
}
