//! What enclaves and owners say to a coordinator, which unlocks enclaves and knows their newest state.
//!
//! The coordinator speaks first, with [`BANNER`]. TLS follows, and then each request has one answer.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use crate::crypto::{Nonce, PublicKey, Secret};
use crate::encoding::Bytes;
use crate::evidence::{Attestation, EvidenceKind};
use crate::fault::Fault;
use crate::identity::{Identity, Name};
use crate::state::{Mark, Protection, StoreKey};
use crate::text::Escaped;

/// A launcher sends nothing to an address that does not greet it so.
pub const BANNER: &[u8; 21] = b"donjon coordinator 1\n";
pub const MAX_COORDINATOR_MESSAGE: usize = 256 << 10;
pub const MAX_ENROLLED_POLICY: usize = 32 << 10;
pub const MAX_ADDRESSES: usize = 5;
/// The ticket with which the launcher hands over a connection to the coordinator. Those of peers
/// begin at 1.
pub const COORDINATOR_TICKET: u64 = 0;

/// `KEY@HOST:PORT`. Coordinators that share their storage have one key, and an address each.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct CoordinatorAddress {
    #[n(0)]
    pub key: PublicKey,
    #[n(1)]
    pub addresses: Vec<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadCoordinator {
    #[error("write KEY@HOST:PORT, where KEY is what `donjon whoami --coordinator` prints there")]
    Key,
    #[error("`{}` is not HOST:PORT", Escaped(.0))]
    Address(String),
    #[error("a coordinator may have {MAX_ADDRESSES} addresses")]
    TooMany,
}

impl FromStr for CoordinatorAddress {
    type Err = BadCoordinator;

    fn from_str(text: &str) -> Result<Self, BadCoordinator> {
        let (key, addresses) = text.split_once('@').ok_or(BadCoordinator::Key)?;
        let key = key.parse().map_err(|_| BadCoordinator::Key)?;
        let addresses = addresses.split(',').take(MAX_ADDRESSES + 1).map(parse_address);
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>()?;
        match addresses.len() {
            ..=MAX_ADDRESSES => Ok(Self { key, addresses }),
            _ => Err(BadCoordinator::TooMany),
        }
    }
}

fn parse_address(text: &str) -> Result<String, BadCoordinator> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => (1..=253).contains(&host.len()) && host.chars().all(is_plain),
    };
    let parts = text.trim().rsplit_once(':').filter(|(host, _)| is_host(host));
    let address = parts.and_then(|(host, port)| {
        Some(format!("{}:{}", host.to_ascii_lowercase(), port.parse::<NonZeroU16>().ok()?))
    });
    address.ok_or_else(|| BadCoordinator::Address(text.chars().take(80).collect()))
}

impl CoordinatorAddress {
    /// For a message.
    pub fn place(&self) -> String {
        Escaped(&self.addresses.join(",")).to_string()
    }
}

impl fmt::Display for CoordinatorAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.key, self.place())
    }
}

/// The right of one boot to have its changes recorded. Giving a term ends the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Term {
    /// Chosen with the first term, so that terms of another coordinator, or of an earlier enclave
    /// of the same name, are never compared.
    #[n(0)]
    pub series: Nonce,
    #[n(1)]
    pub number: u64,
}

impl Term {
    pub fn is_after(self, other: Self) -> bool {
        self.series == other.series && self.number > other.number
    }
}

/// How far a store's history has come.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Position {
    #[n(0)]
    pub term: Term,
    #[n(1)]
    pub mark: Mark,
}

impl Position {
    /// Whether state at this position holds all that was acknowledged when `recorded` was the newest.
    ///
    /// That is so for any later term, since a term is given only to state that holds all of that, and
    /// nothing more is recorded in earlier terms.
    pub fn covers(&self, recorded: &Self) -> bool {
        self.term.is_after(recorded.term)
            || self.term == recorded.term && self.mark.includes(&recorded.mark)
    }

    /// Fails unless the state that was `found` covers this position.
    pub fn require(&self, found: Option<&Self>) -> Result<(), Fault> {
        match found.filter(|it| it.term.series == self.term.series) {
            Some(found) if found.covers(self) => Ok(()),
            Some(_) => Err(Fault::state(
                "the sealed state is an older copy: it lacks changes that the coordinator has recorded",
            )),
            None => Err(Fault::state(
                "the coordinator has recorded other state of an enclave of this name",
            )),
        }
    }
}

/// What an owner tells a coordinator of one enclave.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Enrolment {
    #[n(0)]
    pub identity: Identity,
    #[n(1)]
    pub evidence: EvidenceKind,
    #[n(2)]
    pub measurement: Bytes,
    /// On TDX, the firmware that the owner has named.
    #[cbor(n(3), with = "minicbor::bytes")]
    pub mrtd: Option<[u8; 48]>,
    /// The bytes of the policy file.
    #[n(4)]
    pub policy: Option<Bytes>,
    #[n(5)]
    pub simulated_host: Option<PublicKey>,
    /// Evidence of any other strength is refused, even if the policy accepts it.
    #[n(6)]
    pub protection: Protection,
    /// `None` leaves the coordinator the key that it has for this measurement, if it has one.
    #[n(7)]
    pub key: Option<StoreKey>,
}

#[derive(Debug, Encode, Decode)]
pub struct CoordinatorRequest {
    #[n(0)]
    pub owner: PublicKey,
    #[n(1)]
    pub name: Name,
    #[n(2)]
    pub task: CoordinatorTask,
}

/// An enclave connects with the signing key of its boot, and an owner with the owner's key.
#[derive(Clone, Debug, Encode, Decode)]
pub enum CoordinatorTask {
    /// Sent by an enclave after [`CoordinatorAnswer::WantsEvidence`].
    #[n(0)]
    Attest(#[n(0)] Box<Attestation>),
    /// Asks for the key of the store that has this salt.
    #[n(1)]
    Key(#[n(0)] Nonce),
    /// Asks for a term. `found` is where the last boot that had one has left the store.
    #[n(2)]
    Claim {
        #[n(0)]
        found: Option<Position>,
        /// Whether the owner has opened or made the store in this boot.
        #[n(1)]
        is_by_owner: bool,
    },
    /// The position is on the host's disk. Sent again every few seconds, to learn of a later term.
    #[n(3)]
    Record(#[n(0)] Position),
    /// An owner asks whether enrolments would be taken.
    #[n(4)]
    Check,
    /// Answered by `Recorded`.
    #[n(5)]
    Enrol {
        #[n(0)]
        enrolment: Box<Enrolment>,
        /// The key of the boot that the owner has attested. If no state is on record, the state that
        /// the owner opens there is taken.
        #[n(1)]
        boot: PublicKey,
        /// Whether that state is to be taken even if it is older than what is on record.
        #[n(2)]
        is_restore: bool,
    },
    /// Ends the term, and drops the enrolment with its key. Answered by `Recorded`.
    #[n(6)]
    Withdraw,
    /// Drops all that is known of the enclave, unless its store key has another salt than this. Then
    /// another of the owner's machines has taken the enclave over.
    #[n(7)]
    Forget(#[n(0)] Option<Nonce>),
    /// Replaces the enrolment's policy. It needs no session, since the host may fail the new policy.
    #[n(8)]
    Policy(#[n(0)] Bytes),
}

#[derive(Debug, Encode, Decode)]
pub enum CoordinatorAnswer {
    #[n(0)]
    Done,
    /// With the kind `State`, the state is not the newest. With `Host`, this coordinator cannot
    /// serve just now, and another may.
    #[n(1)]
    Fault(#[n(0)] Fault),
    /// The request is to be sent again after `Attest`.
    #[n(2)]
    WantsEvidence,
    #[n(3)]
    Key(#[n(0)] Secret),
    #[n(4)]
    Term(#[n(0)] Term),
    /// The sender's term has ended.
    #[n(5)]
    Fenced,
    /// The newest position on record.
    #[n(6)]
    Recorded(#[n(0)] Option<Position>),
}
