//! What waits in memory to be sealed: audit entries, the log, and changes to the data folder.

use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::audit::ENCLAVE;
use donjon_protocol::fault::Fault;

use crate::Enclave;
use crate::access::Caller;
use crate::audit::Act;

/// How long logs, audit entries and unsynced writes wait in memory before they are sealed.
const SEALING_DELAY: Duration = Duration::from_secs(1);

impl Enclave {
    pub(crate) fn seal_in_background(&self, work: &mpsc::Receiver<()>) {
        for () in work {
            std::thread::sleep(SEALING_DELAY);
            // In this order, since the first direct call after a count is the only one to wake us.
            let _ = work.try_recv();
            self.count_direct_calls();
            match self.flush() {
                Ok(()) => self.store.get().into_iter().for_each(|it| self.folder.compact(it)),
                Err(_) => drop(self.unsealed.try_send(())),
            }
        }
    }

    /// Seals all that waits in memory.
    pub(crate) fn flush(&self) -> Result<(), Fault> {
        let Some(store) = self.store.get() else { return Ok(()) };
        let data = self.image.sandbox().map_or_else(|| self.folder.sync(store), |it| it.sync());
        data.and(self.audit.flush(store)).and(self.logs.flush(store))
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

    pub(crate) fn note(&self, caller: &Caller, operation: &str, target: &str, allowed: bool) {
        self.note_many(Act { caller: caller.name(), operation, target, allowed }, 1);
    }

    pub(crate) fn note_own(&self, operation: &str, target: &str) {
        self.note_many(Act { caller: ENCLAVE, operation, target, allowed: true }, 1);
    }

    pub(crate) fn note_many(&self, act: Act, times: u64) {
        self.audit.note(self.store.get(), act, times);
        let _ = self.unsealed.try_send(());
    }

    /// For a use that no kill may hide. If this fails, the use must not be made.
    pub(crate) fn note_ahead(
        &'static self,
        caller: &Caller,
        operation: &str,
        target: &str,
    ) -> Result<(), Fault> {
        let act = Act { caller: caller.name(), operation, target, allowed: true };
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
