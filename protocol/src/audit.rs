//! The audit log: batches of entries, each batch naming the hash of the one before.

use minicbor::{Decode, Encode};

use crate::crypto::{Digest, Statement};

/// The caller that is named in the enclave's own entries. No granted caller has brackets in its
/// name, so none can pose as it.
pub const ENCLAVE: &str = "(enclave)";
/// The prefix of the operation in an entry that was sealed before the operations took place. The
/// count of such an entry is an upper limit.
pub const MAY: &str = "may-";
/// The operation of the entry that heads a batch of older entries.
pub const CARRIED: &str = "carried";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Event {
    #[n(0)]
    pub caller: String,
    #[n(1)]
    pub operation: String,
    #[n(2)]
    pub target: String,
    #[n(3)]
    pub allowed: bool,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Entry {
    /// Seconds of Unix time, by the host's clock.
    #[n(0)]
    pub time: u64,
    #[n(1)]
    pub event: Event,
    /// How often the event happened within its batch.
    #[n(2)]
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Batch {
    #[n(0)]
    pub follows: Head,
    #[n(1)]
    pub entries: Vec<Entry>,
}

impl Batch {
    /// Whether this batch holds the entries that were kept when older batches were dropped.
    pub fn is_carried(&self) -> bool {
        let first = self.entries.first().map(|it| (&*it.event.caller, &*it.event.operation));
        first == Some((ENCLAVE, CARRIED))
    }

    pub fn head(&self) -> Head {
        let hash = Digest::labelled("donjon audit batch 1", self);
        Head { length: self.follows.length.saturating_add(1), hash }
    }
}

/// The end of a chain of `length` batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Head {
    #[n(0)]
    pub length: u64,
    #[n(1)]
    pub hash: Digest,
}

/// Where the batches that an enclave handed out begin and end.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Span {
    #[n(0)]
    pub follows: Head,
    #[n(1)]
    pub head: Head,
    /// The entries that follow `head`, if the host would not store them.
    #[n(2)]
    pub unsealed: Option<Vec<Entry>>,
}

impl Statement for Span {
    const LABEL: &'static str = "donjon audit span 1";
}
