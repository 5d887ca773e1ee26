//! The trusted core that every image is built on.
//!
//! An image implements [`Image`] and calls [`Enclave::start`]. The core then attests each session,
//! checks each request against one table, and keeps the sealed store, the logs and the audit log.

#![forbid(unsafe_code)]

mod access;
mod audit;
mod deploy;
mod enclave;
pub mod folder;
mod gate;
mod image;
mod link;
mod logs;
mod run;
mod seats;
mod session;
mod shutdown;
mod signer;
mod stdio;
pub mod store;
mod unlock;

use donjon_protocol::fault::Fault;

pub use enclave::Enclave;
pub use image::{Call, Deployment, Image, Parts, Responder};

/// Starts a thread that holds little: an SGX enclave has few to spare, and no stack grows.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Fault> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(512 << 10).spawn(work);
    thread.map(drop).map_err(|error| Fault::limit(format!("cannot start a thread: {error}")))
}
