//! What waits in memory to be sealed: audit entries, the log, and changes to the data folder.

use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::fault::Fault;

use crate::Enclave;
use crate::access::Caller;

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

    pub(crate) fn note(&self, caller: &Caller, operation: &str, target: &str, allowed: bool) {
        self.audit.note(caller.name(), operation, target, allowed);
        let _ = self.unsealed.try_send(());
    }

    pub(crate) fn note_own(&self, operation: &str, target: &str) {
        self.audit.note("(enclave)", operation, target, true);
        let _ = self.unsealed.try_send(());
    }

    /// Adds a line of Donjon's own to the log.
    pub fn remark(&self, line: &str) {
        self.logs.write(format!("donjon: {line}\n").as_bytes());
        let _ = self.unsealed.try_send(());
    }
}
