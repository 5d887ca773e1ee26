//! Calls a Donjon enclave's functions, uses its keys and, for its owner, deploys to it.
//!
//! Programs begin with [`Client`]. Beneath it, a [`Session`] exists only once the enclave's evidence
//! has been verified, and nothing is sent but through one.

#![forbid(unsafe_code)]

mod client;
mod options;

pub use client::Client;
pub use donjon_session::{Attested, Error, KeyType, Proof, Result, Session, Value, document, json};
pub use options::Options;
