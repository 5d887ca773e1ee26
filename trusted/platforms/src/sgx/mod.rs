//! The `sgx` platform: Intel SGX, through the files that Gramine serves from inside the enclave.

mod egetkey;

use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use parking_lot::Mutex;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, sockopt};

use crate::{Inside, LauncherLink, SealingKey, simulated};

const REPORT_DATA: &str = "/dev/attestation/user_report_data";
const QUOTE: &str = "/dev/attestation/quote";
/// The report begins with the CPUSVN.
const REPORT: &str = "/dev/attestation/report";
/// How long a thread may block to make one connection. A peer nearby takes far less.
const BLOCKING_CONNECT: Duration = Duration::from_millis(2);

pub enum UnderGramine {
    Hardware {
        /// Held while a quote is made, because Gramine has only one slot for report data.
        quoting: Mutex<()>,
    },
    /// The same manifest under `gramine-direct`.
    Simulation,
}

impl UnderGramine {
    /// The library OS is measured, so the host cannot make a real enclave look simulated and hand
    /// it a sealing key.
    pub fn detect() -> Self {
        match Path::new(REPORT_DATA).exists() {
            true => Self::Hardware { quoting: Mutex::default() },
            false => Self::Simulation,
        }
    }
}

impl Inside for UnderGramine {
    /// On hardware the processor guards the memory, and the measured manifest says what the host
    /// may supply. In a simulation Gramine hides the launcher's confinement, so it cannot be
    /// checked.
    fn confine(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn takes_descriptors(&self) -> bool {
        false
    }

    fn evidence(&self, launcher: &LauncherLink, data: &ReportData) -> Result<Evidence, Fault> {
        let Self::Hardware { quoting } = self else { return simulated::evidence(launcher, data) };
        let _one_at_a_time = quoting.lock();
        let quote = fs::File::options()
            .write(true)
            .open(REPORT_DATA)
            .and_then(|mut slot| slot.write_all(data))
            .and_then(|()| fs::read(QUOTE));
        quote.map(|quote| Evidence::Quote(quote.into())).map_err(|error| {
            Fault::host(format!("no SGX quote: {error}; run `donjon doctor` on the host"))
        })
    }

    fn sealing_key(&self, launcher: &LauncherLink) -> Result<SealingKey, Fault> {
        let Self::Hardware { .. } = self else { return simulated::sealing_key(launcher) };
        let cpusvn = fs::read(REPORT).ok().and_then(|report| report.first_chunk().copied());
        let key = cpusvn.and_then(|cpusvn| self.earlier_sealing_key(launcher, CpuSvn(cpusvn)));
        key.ok_or_else(|| Fault::host("the processor gave no SGX sealing key"))
    }

    fn earlier_sealing_key(&self, _: &LauncherLink, cpusvn: CpuSvn) -> Option<SealingKey> {
        let Self::Hardware { .. } = self else { return None };
        let key = Secret::derive_from(&egetkey::seal_key(cpusvn)?.0, "donjon sgx sealing 1", &());
        Some(SealingKey::lasting(key, Some(cpusvn)))
    }

    fn max_sessions(&self) -> usize {
        128
    }

    /// The processor encrypts the pages that leave it, and Gramine cannot lock memory anyway.
    fn needs_locked_memory(&self) -> bool {
        false
    }

    fn listen(
        &self,
        _: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        net::bind(socket, &address)?;
        Ok(net::listen(socket, backlog)?)
    }

    fn connect(
        &self,
        _: &LauncherLink,
        socket: BorrowedFd,
        address: SocketAddr,
        may_speak_first: bool,
    ) -> Result<(), Errno> {
        match may_speak_first {
            true => connect_blocking(socket, address),
            false => net::connect(socket, &address),
        }
    }

    fn dial(&self, _: &LauncherLink, _: &str) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn workload_sandbox(&self, _: &LauncherLink) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn volume_device(&self, _: &LauncherLink) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// If the peer has closed by the time that Gramine polls a connection in progress, Gramine reports
/// it as refused, and what the peer sent is lost. A blocking call has no such gap. Once its time is
/// up, it fails with `EINPROGRESS`, as a non-blocking call would.
fn connect_blocking(socket: BorrowedFd, address: SocketAddr) -> Result<(), Errno> {
    sockopt::set_socket_timeout(socket, sockopt::Timeout::Send, Some(BLOCKING_CONNECT))?;
    ioctl_fionbio(socket, false)?;
    let connected = net::connect(socket, &address);
    ioctl_fionbio(socket, true)?;
    connected
}
