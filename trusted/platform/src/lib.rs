//! What an enclave gets from the machine under it: evidence, a sealing key and confinement.

mod host;
mod locked;
mod process;
mod sgx;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{Evidence, ReportData};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity;

pub use host::{Host, Incoming, Notices};
pub use locked::LockedSecret;

pub trait Platform: Send + Sync {
    /// Called before any secret exists. Fails where a protection is missing.
    fn confine(&self) -> Result<(), Fault>;

    /// Evidence of this enclave's measurement that carries `data`.
    fn evidence(&self, host: &Host, data: &ReportData) -> Result<Evidence, Fault>;

    /// A key that only this measurement gets, on this machine.
    fn sealing_key(&self, host: &Host) -> Result<Secret, Fault>;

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
