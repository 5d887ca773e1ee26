//! Why a request did not succeed.

use minicbor::{Decode, Encode};

use crate::value::Value;

#[derive(Clone, Debug, PartialEq, Encode, Decode, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    #[n(0)]
    pub kind: FaultKind,
    #[n(1)]
    pub message: String,
    /// The value that the workload raised, if it was more than text.
    #[n(2)]
    pub raised: Option<Box<Value>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum FaultKind {
    /// The request or the workload is at fault.
    #[n(0)]
    Failed,
    /// No grant covers the request, or the enclave's pin forbids it.
    #[n(1)]
    Refused,
    /// A limit of memory, time, size or number was reached.
    #[n(2)]
    Limit,
    /// The sealed state is damaged, incomplete, foreign or old.
    #[n(3)]
    State,
    /// The host did not do as asked: its disk is full, say.
    #[n(4)]
    Host,
    /// The enclave is ending. A named one comes back, unless it was stopped.
    #[n(5)]
    Interrupted,
    /// What the request names is not there.
    #[n(6)]
    Missing,
    /// The name is in use.
    #[n(7)]
    Taken,
}

impl Fault {
    fn new(kind: FaultKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), raised: None }
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(FaultKind::Failed, message)
    }

    pub fn refused(message: impl ToString) -> Self {
        Self::new(FaultKind::Refused, message)
    }

    pub fn limit(message: impl ToString) -> Self {
        Self::new(FaultKind::Limit, message)
    }

    pub fn state(message: impl ToString) -> Self {
        Self::new(FaultKind::State, message)
    }

    pub fn interrupted(message: impl ToString) -> Self {
        Self::new(FaultKind::Interrupted, message)
    }

    pub fn missing(message: impl ToString) -> Self {
        Self::new(FaultKind::Missing, message)
    }

    pub fn taken(message: impl ToString) -> Self {
        Self::new(FaultKind::Taken, message)
    }

    pub fn host(message: impl ToString) -> Self {
        Self::new(FaultKind::Host, message)
    }
}
