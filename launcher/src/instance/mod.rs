//! One enclave's process, from its start to its end.

mod start;
mod watch;

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use donjon_protocol::control::{Notice, Phase, SHUTDOWN_GRACE};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Limits;
use donjon_protocol::text::Escaped;
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::connector::{Connector, readable};
use crate::sandbox::Sandbox;

/// How long an enclave has to tell its clients of a limit before it is killed.
const ABORT_GRACE: Duration = Duration::from_millis(250);
/// How long a VM has to pass on what its workload sent last, and to end by itself.
const SENDING_GRACE: Duration = Duration::from_secs(20);

pub struct Instance {
    pub pid: u32,
    process: OwnedFd,
    connector: Connector,
    /// Where the workload runs, if not in the process itself. A hypervisor runs in it too.
    sandbox: Option<Sandbox>,
    /// Whether the process is a hypervisor, whose VM holds the core and the workload.
    is_hypervisor: bool,
    /// How much memory the process may have resident.
    resident_limit: u64,
    /// The id that the workload's main process has in its sandbox.
    workload: Mutex<Option<u32>>,
    workload_starts: AtomicU64,
    phase: Mutex<Phase>,
    /// The limit that it was ended for.
    limit: OnceLock<Fault>,
    /// What was wrong with its end: it was cut short, or did not seal everything.
    unsaved: OnceLock<String>,
    limits: Limits,
    /// Dropped when the core has taken note of a contact.
    contact: Mutex<Option<mpsc::Sender<()>>>,
    /// Held while its asks are served. The last of them may outlast the process.
    serving: Mutex<()>,
    ending: OnceLock<Ending>,
}

#[derive(Clone, Debug)]
pub struct Ending {
    /// The last that it reported.
    pub phase: Phase,
    pub how: String,
}

impl Instance {
    pub(crate) fn workload_sandbox(&self) -> Option<&Sandbox> {
        self.sandbox.as_ref().filter(|_| !self.is_hypervisor)
    }

    /// Adds a line to the enclave's log. A core that leaves its notices unread loses it.
    pub fn report_refusal(&self, line: String) {
        self.connector.try_notify(&Notice::Refused(line));
    }

    /// Returns when the core has taken note, or has gone.
    fn announce_contact(&self) {
        let (noted, heard) = mpsc::channel::<()>();
        *self.contact.lock() = Some(noted);
        if self.connector.notify(&Notice::Contact, None).is_ok() {
            while heard.recv_timeout(ABORT_GRACE) == Err(mpsc::RecvTimeoutError::Timeout)
                && !self.has_exited()
            {}
        }
        // Nothing may get through that a later boot would not know of.
        if self.contact.lock().take().is_some() {
            self.kill_after(Duration::ZERO);
        }
    }

    pub(super) fn release_contact(&self) {
        self.contact.lock().take();
    }

    /// Becomes readable when the process has ended.
    pub fn exited(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }

    pub fn has_exited(&self) -> bool {
        readable([self.exited()], Some(Duration::ZERO))[0]
    }

    /// Whether it takes sessions, and is not about to be started again.
    pub fn is_live(&self) -> bool {
        !self.has_exited() && self.phase() != Phase::Restarting
    }

    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    pub(crate) fn note_phase(&self, phase: Phase) {
        *self.phase.lock() = phase;
    }

    pub(super) fn note_workload(&self, pid_in_sandbox: Option<u32>) {
        *self.workload.lock() = pid_in_sandbox;
        self.workload_starts.fetch_add(pid_in_sandbox.is_some().into(), Relaxed);
    }

    /// The enclave may be a stranger's, so its words are kept short and harmless.
    pub(super) fn note_unsaved(&self, fault: &Fault) {
        let why: String = Escaped(&fault.message).to_string().chars().take(500).collect();
        self.unsaved.get_or_init(|| match *fault == self.limits.stop_fault() {
            true => why,
            false => format!("could not store every change: {why}"),
        });
    }

    pub fn unsaved(&self) -> Option<&str> {
        self.unsaved.get().map(String::as_str)
    }

    /// The host's id of the workload's main process, where that is not the core.
    pub fn workload_pid(&self) -> Option<u32> {
        let pid_in_sandbox = (*self.workload.lock())?;
        self.workload_sandbox()?.host_pid(pid_in_sandbox)
    }

    /// How often its core has started the workload again.
    pub(super) fn workload_restarts(&self) -> u64 {
        self.workload_starts.load(Relaxed).saturating_sub(1)
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        self.connector.connect(self.exited(), self.connector.dial_timeout(), &Notice::Connection)
    }

    pub fn admit(&self, client: &TcpStream) -> io::Result<()> {
        self.connector.admit(self.exited(), client, &Notice::Connection)
    }

    pub fn hand_dialled(&self, ticket: u64, peer: &TcpStream) -> io::Result<()> {
        self.connector.admit(self.exited(), peer, &|connector| Notice::Dialled(connector, ticket))
    }

    /// Like [`Self::hand_dialled`], with no relay for a core that can take the socket.
    pub fn hand_to_trusted_core(&self, ticket: u64, peer: &TcpStream) -> io::Result<()> {
        match self.connector.takes_descriptors() {
            true => self.connector.notify(&Notice::Dialled(None, ticket), Some(peer.as_fd())),
            false => self.hand_dialled(ticket, peer),
        }
    }

    pub fn wait(&self) -> &Ending {
        self.ending.wait()
    }

    /// After its end: gives its clients a while to read its last words and hang up.
    pub fn await_clients(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.connector.is_relaying() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Ends it in good order, or by force if it takes too long.
    pub fn stop(&self) {
        let told = self.connector.notify(&Notice::Stop, None).is_ok();
        if told
            && !readable([self.exited()], Some(self.limits.time_to_stop() + SHUTDOWN_GRACE * 2))[0]
        {
            self.unsaved.get_or_init(|| {
                "could not store every change: it did not end in time, and was killed".into()
            });
        }
        self.kill_after(Duration::ZERO);
    }

    /// Ends a run whose client has gone. What a workload sent last dies with its VM's kernel, so
    /// a VM that has peers gets time to end by itself.
    pub fn end_run(&self) {
        let limits = &self.limits;
        let has_peers =
            limits.listen_rules().next().is_some() || limits.connect_rules().next().is_some();
        self.kill_after(if self.is_hypervisor && has_peers {
            SENDING_GRACE
        } else {
            Duration::ZERO
        });
    }

    pub fn kill_after(&self, grace: Duration) {
        if !readable([self.exited()], Some(grace))[0] {
            // It fails only if the process has ended.
            let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        }
        // A core that waits on its own mount dies only once that is gone.
        self.sandbox.iter().for_each(Sandbox::end);
    }
}
