//! The `process` platform, on which the launcher plays the hardware.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::evidence::{Evidence, ReportData};
use donjon_protocol::fault::Fault;
use rustix::process::{DumpableBehavior, dumpable_behavior};
use rustix::thread::{SecureComputingMode, secure_computing_mode};

use crate::{Host, Platform, SealingKey};

pub struct Process;

impl Platform for Process {
    /// The launcher confines the process before any of the bundle runs. This makes sure of it.
    fn confine(&self) -> Result<(), Fault> {
        match (dumpable_behavior(), secure_computing_mode()) {
            (Ok(DumpableBehavior::NotDumpable), Ok(SecureComputingMode::Filter)) => Ok(()),
            _ => Err(Fault::host("this image runs only under `donjon`, which confines it")),
        }
    }

    fn evidence(&self, host: &Host, data: &ReportData) -> Result<Evidence, Fault> {
        simulated_evidence(host, data)
    }

    fn sealing_key(&self, host: &Host) -> Result<SealingKey, Fault> {
        simulated_sealing_key(host)
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn seats(&self) -> usize {
        1024
    }

    fn bind(&self, host: &Host, socket: BorrowedFd, address: SocketAddr) -> io::Result<()> {
        host.ask_about(socket, &Ask::Bind(address)).map(drop)
    }

    fn connect(&self, host: &Host, socket: BorrowedFd, address: SocketAddr) -> io::Result<()> {
        host.ask_about(socket, &Ask::Connect(address)).map(drop)
    }

    fn dial(&self, host: &Host, path: &str) -> io::Result<OwnedFd> {
        host.ask_for_socket(&Ask::Dial(path.into()))
    }

    fn listen(&self, host: &Host, socket: BorrowedFd, backlog: i32) -> Option<io::Result<()>> {
        Some(host.ask_about(socket, &Ask::Listen { backlog }).map(drop))
    }
}

pub fn simulated_evidence(host: &Host, data: &ReportData) -> Result<Evidence, Fault> {
    match host.ask(&Ask::Evidence(*data)) {
        Ok(Reply::Evidence(evidence @ Evidence::Simulated { .. })) => Ok(evidence),
        _ => Err(Fault::host("the launcher gave no simulated evidence")),
    }
}

pub fn simulated_sealing_key(host: &Host) -> Result<SealingKey, Fault> {
    match host.ask(&Ask::SealingKey) {
        Ok(Reply::Key(key)) => Ok(SealingKey { key, cpusvn: None }),
        _ => Err(Fault::host("the launcher gave no sealing key")),
    }
}
