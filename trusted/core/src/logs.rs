//! The output log and the audit log. Their entries wait in memory until they are sealed.

use std::sync::{OnceLock, mpsc};

use donjon_protocol::audit::ENCLAVE;
use donjon_protocol::fault::Fault;
use donjon_store::Store;
use parking_lot::Mutex;

use crate::access::Principal;
use crate::audit::{self, Audit, EventRef};
use crate::host::HostCalls;
use crate::output_log::OutputLog;

pub struct CoreLogs {
    pub(crate) audit: Audit,
    pub(crate) output: OutputLog,
    store: &'static OnceLock<Store>,
    host: &'static HostCalls,
    /// Why the host did not take the entries at the last try.
    failure: Mutex<Option<Fault>>,
    flusher: mpsc::SyncSender<()>,
}

impl CoreLogs {
    /// `flusher` gets a message whenever there are new entries to seal.
    pub(crate) fn new(
        store: &'static OnceLock<Store>,
        host: &'static HostCalls,
        flusher: mpsc::SyncSender<()>,
    ) -> Self {
        let (audit, output) = (Audit::new(audit::JOURNAL_SIZE), OutputLog::default());
        Self { audit, output, store, host, failure: Mutex::default(), flusher }
    }

    /// Adds a line of Donjon's own to the output log.
    pub fn remark(&self, line: &str) {
        self.output.write(format!("donjon: {line}\n").as_bytes());
        self.wake_flusher();
    }

    /// A workload that prints faster than the host stores waits here, and loses nothing.
    pub(crate) fn write_output(&self, bytes: &[u8]) {
        if self.output.write(bytes)
            && self.failure.lock().is_none()
            && let Some(store) = self.store.get()
        {
            let _ = self.flush_output(store);
        }
        self.wake_flusher();
    }

    /// Adds a caller's request to the audit log.
    pub(crate) fn note(&self, caller: &Principal, operation: &str, target: &str, allowed: bool) {
        self.note_many(EventRef { caller: caller.name(), operation, target, allowed }, 1);
    }

    /// Adds what the enclave itself does to the audit log.
    pub(crate) fn note_own(&self, operation: &str, target: &str) {
        self.note_many(EventRef { caller: ENCLAVE, operation, target, allowed: true }, 1);
    }

    pub(crate) fn note_many(&self, event: EventRef, times: u64) {
        self.audit.note(self.store.get(), event, times);
        self.wake_flusher();
    }

    /// For a use that must show in the audit log even if the enclave is killed right after it. If
    /// this fails, the use must not be made.
    pub(crate) fn note_ahead(
        &'static self,
        store: &'static Store,
        caller: &Principal,
        operation: &str,
        target: &str,
    ) -> Result<(), Fault> {
        let event = EventRef { caller: caller.name(), operation, target, allowed: true };
        let noted = self.audit.note_ahead(store, event);
        self.wake_flusher();
        noted.inspect_err(|_| self.note(caller, operation, target, false))
    }

    pub(crate) fn wake_flusher(&self) {
        // If the channel is full, the flusher has been woken already.
        let _ = self.flusher.try_send(());
    }

    /// Seals the entries of both logs. The first of a row of failures is logged.
    pub(crate) fn flush(&self) -> Result<(), Fault> {
        let Some(store) = self.store.get() else { return Ok(()) };
        let flushed = self.audit.flush(store).and(self.flush_output(store));
        let before = std::mem::replace(&mut *self.failure.lock(), flushed.clone().err());
        if let (None, Err(fault)) = (before, &flushed) {
            self.remark(&format!("the log and the audit log are not being stored: {fault}"));
        }
        flushed
    }

    fn flush_output(&self, store: &Store) -> Result<(), Fault> {
        self.output.flush(store, || self.host.space())
    }

    /// What the host does not take stays in memory for the next try.
    pub(crate) fn flush_audit(&self) {
        let _ = self.store.get().map(|store| self.audit.flush(store).and(store.try_confirm()));
    }

    pub(crate) fn close_audit(&self) {
        // Uses that cannot be sealed are covered by the entries that were sealed in advance.
        let _ = self.store.get().map(|store| self.audit.close(store).and(store.try_confirm()));
    }

    pub(crate) fn failure(&self) -> Option<Fault> {
        self.failure.lock().clone()
    }
}
