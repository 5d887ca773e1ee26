//! What an enclave gets from the machine under it: evidence, a sealing key and confinement.

mod egetkey;
mod host;
mod locked;
mod process;
mod sgx;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity;

pub use host::{Host, Incoming, Notices};
pub use locked::LockedSecret;

pub struct SealingKey {
    pub key: Secret,
    /// The microcode that it is for, where the platform has any.
    pub cpusvn: Option<CpuSvn>,
}

pub trait Platform: Send + Sync {
    /// Called before any secret exists. Fails where a protection is missing.
    fn confine(&self) -> Result<(), Fault>;

    /// Evidence of this enclave's measurement that carries `data`.
    fn evidence(&self, host: &Host, data: &ReportData) -> Result<Evidence, Fault>;

    /// A key that only this measurement gets, on this machine.
    fn sealing_key(&self, host: &Host) -> Result<SealingKey, Fault>;

    /// The key that it got under earlier microcode. No processor gives that of a later one.
    fn earlier_sealing_key(&self, _: CpuSvn) -> Option<SealingKey> {
        None
    }

    /// Whether it can take a caller's descriptor, and with it a ring in shared memory.
    fn shares_memory(&self) -> bool {
        false
    }

    /// How many sessions all callers together may have. Each takes a thread.
    fn seats(&self) -> usize {
        128
    }

    fn bind(&self, _: &Host, socket: BorrowedFd, address: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::bind(socket, &address)?)
    }

    /// Has the host connect a socket that the enclave may not connect itself.
    fn connect(&self, _: &Host, _socket: BorrowedFd, _address: SocketAddr) -> io::Result<()> {
        Err(rustix::io::Errno::ACCESS.into())
    }

    /// Connects to a UNIX socket of the host's.
    fn dial(&self, _: &Host, _path: &str) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a bound socket listen where the enclave may not do so itself; else gives `None`.
    fn listen(&self, host: &Host, socket: BorrowedFd, backlog: i32) -> Option<io::Result<()>>;
}

pub fn select(platform: identity::Platform) -> Box<dyn Platform> {
    match platform {
        identity::Platform::Process => Box::new(process::Process),
        identity::Platform::Sgx => sgx::detect(),
    }
}
