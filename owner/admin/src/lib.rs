//! What an owner does through a session: unlock an enclave, deploy to it, back it up, and keep its
//! replicas alike.
//!
//! None of this launches an enclave, so it builds wherever a caller's library does. Packing and
//! launching are in the crate `donjon-owner`.

#![forbid(unsafe_code)]

pub mod backup;
pub mod cluster;
mod coordinator;
mod enclave;
pub mod exposure;
pub mod local_token;
pub mod owner_key;
mod run;
mod upload;
pub mod workload;

pub use enclave::{Accepted, Enclave, MadeOn, Opening, Restoration, roll_back, send_deployment};
pub use run::{RunOutcome, run};
