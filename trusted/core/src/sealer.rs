//! What waits in memory to be sealed: audit entries and the log, and at the end all else.

use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::audit::ENCLAVE;
use donjon_protocol::fault::Fault;

use crate::Enclave;
use crate::access::Principal;
use crate::audit::EventRef;
use donjon_store::Store;

/// How long logs and audit entries wait in memory before they are sealed.
const SEALING_DELAY: Duration = Duration::from_secs(1);

impl Enclave {
    pub(crate) fn seal_in_background(&self, work: &mpsc::Receiver<()>) {
        for () in work {
            std::thread::sleep(SEALING_DELAY);
            // In this order, since the first direct call after a count is the only one to wake us.
            let _ = work.try_recv();
            self.count_direct_calls();
            if self.flush_records().is_err() {
                let _ = self.unsealed.try_send(());
            }
        }
    }

    fn flush_records(&self) -> Result<(), Fault> {
        let Some(store) = self.store.get() else { return Ok(()) };
        let flushed = self.audit.flush(store).and(self.flush_log(store));
        let before = std::mem::replace(&mut *self.unsealed_records.lock(), flushed.clone().err());
        if let (None, Err(fault)) = (before, &flushed) {
            self.remark(&format!("the log and the audit log are not being stored: {fault}"));
        }
        flushed
    }

    pub(crate) fn flush_log(&self, store: &Store) -> Result<(), Fault> {
        self.logs.flush(store, || self.host_space())
    }

    /// Seals all that waits in memory, just before the enclave ends.
    pub(crate) fn flush_at_end(&self) -> Result<(), Fault> {
        let Some(store) = self.store.get() else { return Ok(()) };
        let data = match self.image.sandbox() {
            _ if self.is_core_alone => Ok(()),
            Some(sandbox) => sandbox.sync().and_then(|()| sandbox.failure().map_or(Ok(()), Err)),
            None => self.folder.finish(store),
        };
        data.and(self.flush_records())
    }

    /// Why something that was to be sealed is not, for as long as that lasts.
    pub(crate) fn storage_failure(&self) -> Option<Fault> {
        let data = self.image.sandbox().map_or_else(|| self.folder.failure(), |it| it.failure());
        data.or_else(|| self.unsealed_records.lock().clone())
    }

    /// What the host does not take now stays in memory for the next try.
    pub(crate) fn flush_audit(&self) {
        self.count_direct_calls();
        let _ = self.store.get().map(|store| self.audit.flush(store));
    }

    pub(crate) fn close_audit(&self) {
        // What cannot be sealed now is covered by the entries in advance.
        let _ = self.store.get().map(|store| self.audit.close(store));
    }

    pub(crate) fn note(&self, caller: &Principal, operation: &str, target: &str, allowed: bool) {
        self.note_many(EventRef { caller: caller.name(), operation, target, allowed }, 1);
    }

    pub(crate) fn note_own(&self, operation: &str, target: &str) {
        self.note_many(EventRef { caller: ENCLAVE, operation, target, allowed: true }, 1);
    }

    pub(crate) fn note_many(&self, act: EventRef, times: u64) {
        self.audit.note(self.store.get(), act, times);
        let _ = self.unsealed.try_send(());
    }

    /// For a use that no kill may hide. If this fails, the use must not be made.
    pub(crate) fn note_ahead(
        &'static self,
        caller: &Principal,
        operation: &str,
        target: &str,
    ) -> Result<(), Fault> {
        let act = EventRef { caller: caller.name(), operation, target, allowed: true };
        let noted = self.audit.note_ahead(self.store()?, act);
        let _ = self.unsealed.try_send(());
        noted.inspect_err(|_| self.note(caller, operation, target, false))
    }

    /// Adds a line of Donjon's own to the log.
    pub fn remark(&self, line: &str) {
        self.logs.write(format!("donjon: {line}\n").as_bytes());
        let _ = self.unsealed.try_send(());
    }
}
