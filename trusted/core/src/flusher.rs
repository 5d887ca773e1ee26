//! Seals what waits in memory: the logs about once a second, and everything at the end.

use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::fault::Fault;

use crate::data::DataFolder;
use crate::direct::DirectConnections;
use crate::logs::CoreLogs;
use crate::state::StateTracker;

/// How long the entries of the logs wait in memory before they are sealed.
const SEALING_DELAY: Duration = Duration::from_secs(1);

pub struct Flusher {
    pub logs: &'static CoreLogs,
    pub state: &'static StateTracker,
    pub data: &'static DataFolder,
    pub directs: &'static DirectConnections,
}

impl Flusher {
    /// `wakeups` is the other end of the channel that [`CoreLogs`] was given.
    pub fn run(&self, wakeups: &mpsc::Receiver<()>) {
        for () in wakeups {
            std::thread::sleep(SEALING_DELAY);
            // Only the first direct call after a count wakes this thread. So the channel is emptied
            // before the count, or that wakeup could be lost.
            let _ = wakeups.try_recv();
            self.directs.count_calls();
            if self.logs.flush().is_err() {
                self.logs.wake_flusher();
            }
        }
    }

    /// Seals the audit log, with the direct calls that have been made so far.
    pub fn flush_audit(&self) {
        self.directs.count_calls();
        self.logs.flush_audit();
    }

    /// Seals `/data` and the logs, just before the enclave ends.
    pub fn flush_at_end(&self) -> Result<(), Fault> {
        let Some(store) = self.state.open_store() else { return Ok(()) };
        let data = if self.state.is_core_alone { Ok(()) } else { self.data.finish(store) };
        data.and(self.logs.flush())
    }

    /// Why something that was to be sealed is not, for as long as that lasts.
    pub fn failure(&self) -> Option<Fault> {
        self.data.failure().or_else(|| self.logs.failure())
    }
}
