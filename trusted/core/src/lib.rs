//! The trusted core that every image is built on.
//!
//! An image implements [`Image`] and calls [`main`]. The core then attests each session,
//! checks each request against one table, and keeps the sealed store, the logs and the audit log.

#![forbid(unsafe_code)]

mod access;
mod audit;
mod backup;
mod cluster;
mod deploy;
mod direct;
mod enclave;
mod evidence;
mod exec;
pub mod folder;
mod gate;
mod given;
mod image;
mod link;
mod logs;
mod network;
mod peers;
mod progress;
mod quotas;
mod replica;
mod request_reader;
mod requester;
mod run;
mod sealer;
mod services;
mod session;
mod shutdown;
mod signer;
mod stdio;
mod supervision;
#[cfg(test)]
mod testing;
mod unlock;
mod vitals;

use donjon_protocol::fault::Fault;

pub use deploy::Snapshots;
pub use direct::{Admission, DirectCalls};
pub use enclave::{Enclave, enclave, main, started};
pub use given::is_program;
pub use image::{Deployment, Image, Invocation, KeyUser, PartBatches, Responder};
pub use link::TlsLink;
pub use peers::{ClusterEvent, PeerNode};
pub use quotas::{Allowance, Reservation};
pub use request_reader::RequestReader;
pub use requester::Requester;
pub use services::ServiceRequest;
pub use supervision::WorkloadSandbox;

/// An SGX enclave has little to spare, and no stack grows.
const SMALL_STACK: usize = 512 << 10;

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Fault> {
    spawn_with_stack(name, SMALL_STACK, work)
}

pub fn spawn_with_stack(
    name: &str,
    stack: usize,
    work: impl FnOnce() + Send + 'static,
) -> Result<(), Fault> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(stack).spawn(work);
    thread.map(drop).map_err(|error| Fault::limit(format!("cannot start a thread: {error}")))
}
