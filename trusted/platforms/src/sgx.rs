//! Intel SGX, through the files that Gramine serves from inside the enclave.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::{fs, io};

use donjon_protocol::crypto::Secret;
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use parking_lot::Mutex;

use crate::process::{simulated_evidence, simulated_sealing_key};
use crate::{Host, Platform, SealingKey, egetkey};

const REPORT_DATA: &str = "/dev/attestation/user_report_data";
const QUOTE: &str = "/dev/attestation/quote";
/// It begins with the CPUSVN.
const REPORT: &str = "/dev/attestation/report";

/// The library OS is measured, so the host cannot make a real enclave look simulated and hand it a
/// sealing key. A simulated one gives simulated evidence, which no owner takes for hardware's.
pub fn detect() -> Box<dyn Platform> {
    if Path::new(REPORT_DATA).exists() { Box::new(Sgx::default()) } else { Box::new(Simulation) }
}

#[derive(Default)]
struct Sgx {
    /// Gramine has one slot for report data.
    quoting: Mutex<()>,
}

impl Platform for Sgx {
    /// The processor guards the memory, and the measured manifest says what the host may supply.
    fn confine(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn evidence(&self, _: &Host, data: &ReportData) -> Result<Evidence, Fault> {
        let _one_at_a_time = self.quoting.lock();
        let quote = fs::File::options()
            .write(true)
            .open(REPORT_DATA)
            .and_then(|mut slot| io::Write::write_all(&mut slot, data))
            .and_then(|()| fs::read(QUOTE));
        quote.map(|quote| Evidence::Quote(quote.into())).map_err(|error| {
            Fault::host(format!("no SGX quote: {error}; run `donjon doctor` on the host"))
        })
    }

    fn sealing_key(&self, _: &Host) -> Result<SealingKey, Fault> {
        let cpusvn = fs::read(REPORT).ok().and_then(|report| report.first_chunk().copied());
        let key = cpusvn.and_then(|cpusvn| self.earlier_sealing_key(CpuSvn(cpusvn)));
        key.ok_or_else(|| Fault::host("the processor gave no SGX sealing key"))
    }

    fn earlier_sealing_key(&self, cpusvn: CpuSvn) -> Option<SealingKey> {
        let key = Secret::derive_from(&egetkey::seal_key(cpusvn)?.0, "donjon sgx sealing 1", &());
        Some(SealingKey { key, cpusvn: Some(cpusvn) })
    }

    fn listen(&self, _: &Host, _: BorrowedFd, _: i32) -> Option<io::Result<()>> {
        None
    }
}

/// The same manifest under `gramine-direct`.
struct Simulation;

impl Platform for Simulation {
    /// Gramine hides the launcher's confinement from its program, so there is nothing to check.
    fn confine(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn evidence(&self, host: &Host, data: &ReportData) -> Result<Evidence, Fault> {
        simulated_evidence(host, data)
    }

    fn sealing_key(&self, host: &Host) -> Result<SealingKey, Fault> {
        simulated_sealing_key(host)
    }

    fn listen(&self, _: &Host, _: BorrowedFd, _: i32) -> Option<io::Result<()>> {
        None
    }
}
