//! The trusted core that every image is built on.
//!
//! An image describes itself as an [`Image`] and calls [`main`]. The core then attests each
//! session, checks each request against one table, and keeps the sealed store, the logs and the
//! audit log.
//!
//! The core consists of parts. Each has its own state, and is given the parts that it needs. The
//! modules form layers, and a module uses only those of its own line and the lines below:
//!
//! ```text
//! startup                    takes over the process, and starts the threads
//! session                    serves one connection
//! requests                   the requests that take several parts
//! assembly                   builds the parts, and holds them in `Core`
//! deployer, unlock           change what runs; open the store and begin the first boot
//! supervision                restarts the workload
//! boot                       brings the deployments up, and tries new ones
//! shutdown, programs, services, callers
//! output, flusher, peers
//! run, direct, cluster, coordinator, deploy
//! data, storage, traffic
//! common, folder, state, history, logs, evidence, host
//! the rest                   building blocks that know of no part
//! ```
//!
//! The one exception is [`Lifecycle::attach`], which names [`Core`] to hand it to the image.

#![forbid(unsafe_code)]

mod access;
mod allowance;
mod assembly;
mod audit;
mod boot;
mod callers;
mod cluster;
mod common;
mod coordinator;
mod data;
mod deploy;
mod deployer;
mod direct;
mod evidence;
mod flusher;
pub mod folder;
mod handshakes;
mod history;
mod host;
mod image;
mod image_layers;
mod link;
mod logs;
mod open_sessions;
mod output;
mod output_log;
mod peers;
mod programs;
mod request_reader;
mod requester;
mod requests;
mod run;
mod sandbox;
mod services;
mod session;
mod shutdown;
mod signer;
mod startup;
mod state;
mod storage;
mod supervision;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod traffic;
mod unlock;
mod upload;

use donjon_protocol::fault::Fault;

pub use allowance::{Allowance, Reservation};
pub use assembly::{Core, CoreHandle, CoreSetup};
pub use boot::boot_limit;
pub use data::is_program;
pub use image::{
    CallHandler, ClusterEvent, ClusterNode, CodeLoader, CommandHandler, Deployment, Image,
    Invocation, KeyHolder, KeyUser, Lifecycle, PartBatches, PeerNode, ProgramRunner, ReleaseRunner,
    Responder, Unpacker,
};
pub use image_layers::{LayerStore, SpecFile};
pub use link::TlsLink;
pub use request_reader::RequestReader;
pub use requester::Requester;
pub use sandbox::{Admission, DirectCalls, Snapshots, WorkloadSandbox};
pub use services::ServiceRequest;
pub use startup::{global, main, started};

/// Under SGX a thread's whole stack counts against the memory limit.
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
