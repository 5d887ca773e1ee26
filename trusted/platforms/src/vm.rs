//! The `vm` platform, as its core sees it. The core's launcher is the VM's init, which is measured
//! with it, and is in `trusted/platforms/vm`.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use rustix::io::Errno;

use crate::process::JailedProcess;
use crate::{Inside, LauncherLink, SealingKey};

pub struct InGuest;

fn key_in(reply: io::Result<Reply>) -> Option<SealingKey> {
    match reply.ok()? {
        Reply::Key(key) => Some(SealingKey::lasting(key, None)),
        Reply::VersionedKey(key, cpusvn) => Some(SealingKey::lasting(key, Some(cpusvn))),
        Reply::KeyOfBoot(key) => Some(SealingKey { key, cpusvn: None, outlasts_boot: false }),
        _ => None,
    }
}

impl Inside for InGuest {
    fn confine(&self) -> Result<(), Fault> {
        JailedProcess.confine()
    }

    fn takes_descriptors(&self) -> bool {
        true
    }

    fn evidence(&self, init: &LauncherLink, data: &ReportData) -> Result<Evidence, Fault> {
        let fix = "on TDX the host must run Intel's quote generation service; see `donjon doctor`";
        match init.ask(&Ask::Evidence(*data)) {
            Ok(Reply::Evidence(evidence)) => Ok(evidence),
            Ok(_) => Err(Fault::host("the VM got no evidence")),
            Err(error) => Err(Fault::host(format!("the VM got no evidence: {error}; {fix}"))),
        }
    }

    fn sealing_key(&self, init: &LauncherLink) -> Result<SealingKey, Fault> {
        key_in(init.ask(&Ask::SealingKey)).ok_or_else(|| Fault::host("the VM got no sealing key"))
    }

    fn earlier_sealing_key(&self, init: &LauncherLink, cpusvn: CpuSvn) -> Option<SealingKey> {
        key_in(init.ask(&Ask::EarlierKey(cpusvn)))
    }

    fn max_sessions(&self) -> usize {
        JailedProcess.max_sessions()
    }

    /// The guest has no swap.
    fn needs_locked_memory(&self) -> bool {
        false
    }

    fn listen(
        &self,
        init: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        JailedProcess.listen(init, socket, address, backlog)
    }

    /// Only init knows the way to the host's loopback.
    fn connect(
        &self,
        init: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        _may_speak_first: bool,
    ) -> Result<(), Errno> {
        let connected = init.ask_about(socket, &Ask::Connect(address)).map(drop);
        connected.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }

    fn dial(&self, _: &LauncherLink, _: &str) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn workload_sandbox(&self, init: &LauncherLink) -> io::Result<OwnedFd> {
        init.ask_for_socket(&Ask::Sandbox)
    }

    fn volume_device(&self, init: &LauncherLink) -> io::Result<OwnedFd> {
        init.ask_for_socket(&Ask::Volume)
    }
}
