//! Attested sessions with Donjon enclaves, for owners and callers.
//!
//! Programs begin with [`Client`]. Beneath it, a [`Session`] exists only once the enclave's evidence
//! has been verified, and nothing is sent but through one.
//!
//! What this documentation leaves out is there for the `donjon` command and the bindings for other
//! languages, and may change in any release.

#![forbid(unsafe_code)]

mod alarm;
#[doc(hidden)]
pub mod backup;
mod caller;
mod client;
#[doc(hidden)]
pub mod cluster;
mod connection;
mod dial;
pub mod document;
mod enclave;
#[doc(hidden)]
pub mod exec;
#[doc(hidden)]
pub mod exposure;
pub mod json;
mod keys;
#[doc(hidden)]
pub mod lobby;
#[doc(hidden)]
pub mod local_token;
mod options;
#[doc(hidden)]
pub mod owner;
#[doc(hidden)]
pub mod record;
mod replicas;
mod run;
mod session;
#[doc(hidden)]
pub mod workload;

use donjon_protocol::fault::{Fault, FaultKind};

pub use client::Client;
pub use donjon_protocol::keys::KeyType;
pub use donjon_protocol::value::Value;
pub use donjon_verifier::{Attested, Proof};
pub use options::Options;
pub use session::Session;

#[doc(hidden)]
pub use {
    caller::{Caller, Listed},
    dial::Address,
    enclave::{Accepted, Enclave, MadeOn, Opening, Restoration},
    run::Outcome,
    session::{Handshake, judge_quote},
};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("refused: {0}")]
    Evidence(donjon_verifier::Refusal),
    /// The enclave is genuine, but not one that its owner stands behind.
    #[error("refused: {0}")]
    Untrusted(String),
    /// The enclave's word.
    #[error(transparent)]
    Enclave(#[from] Fault),
    /// The host's word, which proves nothing.
    #[error("the host says: {}", donjon_protocol::text::Escaped(&.0.message))]
    Host(Fault),
    #[error("cannot reach {address}: {cause}")]
    Unreachable { address: String, cause: std::io::Error },
    #[error("the connection to the enclave was lost: {0}")]
    Lost(String),
    #[error(transparent)]
    Collateral(#[from] donjon_collateral::Error),
    #[error(transparent)]
    File(#[from] donjon_home::FileError),
    /// Something that the user gave cannot be used. The text says why, and what to do.
    #[error("{0}")]
    Input(String),
    /// The change is made, but not in every replica. The text names them, and what to do.
    #[error("{0}")]
    Unreplicated(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<donjon_verifier::Refusal> for Error {
    fn from(refusal: donjon_verifier::Refusal) -> Self {
        Self::Evidence(refusal)
    }
}

impl Error {
    /// Whether attestation or a grant stood in the way.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Evidence(_) | Self::Untrusted(_) => true,
            Self::Collateral(error) => matches!(error, donjon_collateral::Error::Missing { .. }),
            Self::Enclave(fault) | Self::Host(fault) => {
                matches!(fault.kind, FaultKind::Refused | FaultKind::State)
            }
            _ => false,
        }
    }

    /// Whether the enclave went away, as it does when it restarts.
    pub fn is_interruption(&self) -> bool {
        match self {
            Self::Enclave(fault) | Self::Host(fault) => fault.kind == FaultKind::Interrupted,
            other => matches!(other, Self::Lost(_)),
        }
    }

    fn lost(cause: impl ToString) -> Self {
        Self::Lost(cause.to_string())
    }

    fn unexpected() -> Self {
        Self::Input("the other side gave an answer that does not fit; is it a newer Donjon?".into())
    }
}
