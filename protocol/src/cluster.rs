//! Enclaves that work together: the nodes of an Erlang cluster, or replicas of a store of keys.
//!
//! No enclave verifies another's evidence. The owner attests each, and signs the list of them.

use std::collections::BTreeMap;
use std::fmt;

use minicbor::{Decode, Encode};

use crate::crypto::{Digest, Nonce, PublicKey, Secret, Signed, Statement};
use crate::encoding::{Bytes, Stored};
use crate::identity::Name;
use crate::text::Escaped;

pub const MAX_MEMBERS: usize = 100;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Roster {
    #[n(0)]
    pub cluster: Nonce,
    /// A roster with a higher serial replaces one with a lower serial.
    #[n(1)]
    pub serial: u64,
    #[n(2)]
    pub members: Vec<Member>,
}

impl Statement for Roster {
    const LABEL: &'static str = "donjon roster 1";
}

impl Stored for Signed<Roster> {
    const FORMAT: &'static str = "roster";
}

impl Roster {
    pub fn member(&self, name: &Name) -> Option<&Member> {
        self.members.iter().find(|member| member.name == *name)
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Member {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub credentials: Credentials,
    /// The addresses of the member's launcher. Each is `HOST:PORT` or the path of a socket.
    #[n(2)]
    pub addresses: Vec<String>,
    /// The host whose simulated evidence the owner accepted.
    #[n(3)]
    pub simulated_host: Option<PublicKey>,
    /// See [`crate::evidence::Endorsement::serial`].
    #[n(4)]
    pub serial: u64,
}

/// How the other members recognise a member.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Credentials {
    /// The enclave generates this key, and has a new one for each measurement.
    #[n(0)]
    pub key: PublicKey,
    /// The Erlang node's name.
    #[n(1)]
    pub node: Option<String>,
}

/// Only the owner may make these requests.
#[derive(Debug, Encode, Decode)]
pub enum ClusterRequest {
    /// Answered by `Credentials`.
    #[n(0)]
    Enrol,
    /// Answered by `Done` or `Restarting`.
    #[n(1)]
    Roster(#[n(0)] Signed<Roster>),
    /// Gives a replica the key that all replicas have in common.
    #[n(2)]
    Share(#[n(0)] Secret),
    /// Answered by `Inventory`.
    #[n(3)]
    Inventory,
    /// Answered by `Parcel`: a grant or a key sealed under the common key, or the configuration.
    #[n(4)]
    Export(#[n(0)] Item),
    /// Stores a grant or a key, and replaces any that has the same name.
    #[n(5)]
    Import(#[n(0)] Item, #[n(1)] Bytes),
    /// Seals the owner's ledger of the cluster, which the enclave does not read.
    #[n(6)]
    Keep(#[n(0)] Bytes),
    /// Answered by `Parcel`, with the bytes of the last `Keep`, or with none if there was no
    /// `Keep`.
    #[n(7)]
    Recall,
}

#[derive(Debug, Encode, Decode)]
pub enum ClusterAnswer {
    #[n(0)]
    Done,
    #[n(1)]
    Restarting,
    #[n(2)]
    Credentials(#[n(0)] Credentials),
    #[n(3)]
    Inventory(#[n(0)] Inventory),
    #[n(4)]
    Parcel(#[n(0)] Bytes),
}

/// For each item that a replica holds, the hash of the item's public part.
pub type Inventory = BTreeMap<Item, Digest>;

/// Something that is replicated. Items sort in the order in which a replica must get them, since a
/// configuration names keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Item {
    #[n(0)]
    Grant(#[n(0)] Name),
    #[n(1)]
    Key(#[n(0)] String),
    #[n(2)]
    Configuration,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grant(caller) => write!(f, "the grant of `{caller}`"),
            Self::Key(label) => write!(f, "the key `{}`", Escaped(label)),
            Self::Configuration => f.write_str("the configuration"),
        }
    }
}
