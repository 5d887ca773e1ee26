//! What an enclave gets from the machine under it: evidence, a sealing key, confinement and
//! sockets.
//!
//! Each platform implements [`Inside`] in a module of its own.

mod launcher;
mod locked;
mod process;
mod sgx;
mod simulated;
mod vm;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use donjon_protocol::platforms::Platform;
use rustix::io::Errno;

pub use launcher::{LauncherEvent, LauncherLink, Notices};
pub use locked::LockedSecret;

pub struct SealingKey {
    pub key: Secret,
    /// The version of the microcode that the key is for, on a platform that has such versions.
    pub cpusvn: Option<CpuSvn>,
    /// If not, it only lets a core that has ended start again within the same boot of its VM.
    pub outlasts_boot: bool,
}

impl SealingKey {
    pub fn lasting(key: Secret, cpusvn: Option<CpuSvn>) -> Self {
        Self { key, cpusvn, outlasts_boot: true }
    }
}

/// The half of a platform that runs inside the enclave.
///
/// No method has a default, so a new platform has to answer every question.
pub trait Inside: Send + Sync {
    /// Called before any secret exists. Fails if one of the platform's protections is missing.
    fn confine(&self) -> Result<(), Fault>;

    /// Whether the launcher that started this process passes it descriptors.
    fn takes_descriptors(&self) -> bool;

    /// Evidence of this enclave's measurement that carries `data`.
    fn evidence(&self, launcher: &LauncherLink, data: &ReportData) -> Result<Evidence, Fault>;

    /// A key that only this measurement gets, on this machine.
    fn sealing_key(&self, launcher: &LauncherLink) -> Result<SealingKey, Fault>;

    /// The sealing key that this enclave got under earlier microcode. No processor gives the key
    /// of microcode that is later than its own.
    fn earlier_sealing_key(&self, launcher: &LauncherLink, cpusvn: CpuSvn) -> Option<SealingKey>;

    /// How many sessions all callers together may have. Each takes a thread.
    fn max_sessions(&self) -> usize;

    /// Whether secrets have to be locked in memory to stay out of the host's swap.
    fn needs_locked_memory(&self) -> bool;

    /// Binds `socket` to an address of the host's, and makes it listen.
    fn listen(
        &self,
        launcher: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()>;

    /// Connects a non-blocking TCP socket, and fails with `EINPROGRESS` as `connect` does.
    /// `may_speak_first` is whether the peer might answer and close before it is sent anything.
    fn connect(
        &self,
        launcher: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        may_speak_first: bool,
    ) -> Result<(), Errno>;

    /// Connects to a UNIX socket of the host's. Only a platform that takes descriptors can.
    fn dial(&self, launcher: &LauncherLink, path: &str) -> io::Result<OwnedFd>;

    /// A socket to the first process of the workload's sandbox. Only a platform that starts
    /// programs has one.
    fn workload_sandbox(&self, launcher: &LauncherLink) -> io::Result<OwnedFd>;

    /// The kernel's FUSE connection for `/data` in that sandbox.
    fn volume_device(&self, launcher: &LauncherLink) -> io::Result<OwnedFd>;
}

pub fn select(platform: Platform) -> Box<dyn Inside> {
    match platform {
        Platform::Process => Box::new(process::JailedProcess),
        Platform::Vm => Box::new(vm::InGuest),
        Platform::Sgx => Box::new(sgx::UnderGramine::detect()),
    }
}
