//! What the enclave asks of its host, apart from the sealed files. No answer can be trusted.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use donjon_platforms::{Inside, LauncherLink};
use donjon_protocol::control::{Ask, Phase, Reply};
use donjon_protocol::fault::Fault;
use rustix::io::Errno;

pub struct HostCalls {
    pub(crate) platform: Box<dyn Inside>,
    pub(crate) launcher: Arc<LauncherLink>,
}

impl HostCalls {
    /// The loopback port of the host's name server, if the enclave may connect anywhere.
    pub fn resolver(&self) -> Option<u16> {
        match self.launcher.ask(&Ask::Resolver) {
            Ok(Reply::Port(port)) => port,
            _ => None,
        }
    }

    /// See [`Inside::needs_locked_memory`].
    pub fn needs_locked_memory(&self) -> bool {
        self.platform.needs_locked_memory()
    }

    /// Binds a socket to a port that was measured, and makes it listen.
    pub fn listen_on(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        self.platform.listen(&self.launcher, socket, address, backlog)
    }

    /// See [`Inside::connect`].
    pub fn connect(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        may_speak_first: bool,
    ) -> Result<(), Errno> {
        self.platform.connect(&self.launcher, socket, address, may_speak_first)
    }

    /// Connects to one of the host's sockets that was measured. The new socket does not block.
    pub fn dial(&self, path: &str) -> io::Result<OwnedFd> {
        self.platform.dial(&self.launcher, path)
    }

    /// See [`Inside::workload_sandbox`].
    pub fn sandbox_socket(&self) -> Result<OwnedFd, Fault> {
        let socket = self.platform.workload_sandbox(&self.launcher);
        socket
            .map_err(|error| Fault::host(format!("the host gave the workload no sandbox: {error}")))
    }

    /// See [`Inside::volume_device`].
    pub fn volume_device(&self) -> Result<OwnedFd, Fault> {
        let device = self.platform.volume_device(&self.launcher);
        device.map_err(|error| Fault::host(format!("the host did not mount /data: {error}")))
    }

    /// How many more bytes the host says that it will store.
    pub fn space(&self) -> Option<u64> {
        match self.launcher.ask(&Ask::Space) {
            Ok(Reply::Space(bytes)) => Some(bytes),
            _ => None,
        }
    }

    pub fn report_workload(&self, pid: Option<u32>) {
        // Only the host's own display depends on this.
        let _ = self.launcher.ask(&Ask::Workload(pid));
    }

    pub(crate) fn report_phase(&self, phase: Phase) {
        // Only the host's own display and restarts depend on this.
        let _ = self.launcher.ask(&Ask::Report(phase));
    }
}
