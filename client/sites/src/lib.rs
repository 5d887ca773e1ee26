//! The owner's and the visitor's side of a tls enclave.
//!
//! [`read`] turns the owner's TOML, and the files that it names, into what is deployed. [`visit`]
//! asks a site for proof that its key is in an enclave.

#![forbid(unsafe_code)]

mod compile;
mod files;
mod layout;
mod values;
mod visit;

pub use compile::{Compiled, read};
pub use visit::{SiteEvidence, visit};

/// Says what is wrong, and what to do about it.
type Checked<T> = Result<T, String>;
