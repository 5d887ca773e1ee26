//! What a client says to a host before its session begins.
//!
//! Nothing here is secret or trusted: bundles are public, and the session that follows on the same
//! connection checks what was started. Orders are signed so that only owners can give them.

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::control::Phase;
use crate::crypto::{Digest, Nonce, PublicKey, Signed, Statement};
use crate::fault::Fault;
use crate::identity::Name;

pub const MAX_HOST_MESSAGE: usize = 16 << 10;
/// Where a VM that has no launcher takes these requests.
pub const DISK_SESSION_PORT: u16 = 7400;

/// The client's first message.
#[derive(Debug, Encode, Decode)]
pub enum HostRequest {
    /// Asks for a session. Anyone may: the enclave itself decides whom it serves.
    #[n(0)]
    Connect {
        #[n(0)]
        owner: Option<PublicKey>,
        #[n(1)]
        name: Name,
    },
    /// Asks a server for a challenge, to be answered by a [`SignedOrder`].
    #[n(1)]
    Manage,
}

#[derive(Debug, Encode, Decode)]
pub struct SignedOrder {
    #[n(0)]
    pub user: PublicKey,
    #[n(1)]
    pub order: Signed<Order>,
}

#[derive(Debug, Encode, Decode)]
pub struct Order {
    #[n(0)]
    pub challenge: Challenge,
    #[n(1)]
    pub task: Task,
}

impl Statement for Order {
    const LABEL: &'static str = "donjon server order 1";
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Challenge {
    #[n(0)]
    pub host: PublicKey,
    #[n(1)]
    pub nonce: Nonce,
}

#[derive(Debug, Encode, Decode)]
pub enum Task {
    /// Starts a bundle. Its label has this hash, and is sent after the order. A nameless enclave
    /// lives as long as the connection, which becomes its session. A named enclave replaces any
    /// other of that name, and keeps that one's state.
    #[n(0)]
    Launch(#[n(0)] Digest),
    #[n(1)]
    Stop(#[n(0)] Name),
    #[n(2)]
    Remove(#[n(0)] Name),
    #[n(3)]
    Inspect(#[n(0)] Name),
    /// Like `Launch`, for a named enclave that is stopped. Its core runs without the workload, and
    /// only for as long as the connection lasts.
    #[n(4)]
    LaunchCore(#[n(0)] Digest),
    /// The label and the bundle follow as for `Launch`. After another `Done`, the client sends the
    /// backup's pieces, each as `Some`, and then `None`. The host's last answer is the same as its
    /// answer to `Restored`.
    #[n(5)]
    Restore(#[n(0)] Restore),
    /// Asks whether the restore with this id has taken place. If it has not, it never will, and the
    /// fault is `Missing`. If it has, `donjon serve` answers `Done`, and has stopped the enclave,
    /// while `donjon launch` answers with the `EnclaveStatus`.
    #[n(6)]
    Restored(#[n(0)] Name, #[n(1)] Nonce),
}

/// An order to replace an enclave's sealed folder with the files of a backup.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Restore {
    #[n(0)]
    pub id: Nonce,
    /// The hash of the label of the bundle that is to run on the restored files.
    #[n(1)]
    pub label: Digest,
    /// The size of all the files together, in bytes.
    #[n(2)]
    pub size: u64,
    /// Without this, a host that has state for the enclave answers with the fault `Taken`.
    #[n(3)]
    pub may_replace: bool,
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    /// After `Connect` or a nameless `Launch`, TLS follows.
    #[n(0)]
    Done,
    #[n(1)]
    Fault(#[n(0)] Fault),
    #[n(2)]
    Challenge(#[n(0)] Challenge),
    /// The server lacks the bundle's files: send its size, then the bundle.
    #[n(3)]
    SendBundle,
    #[n(4)]
    EnclaveStatus(#[n(0)] EnclaveStatus),
}

/// What a host reports about one enclave.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct EnclaveStatus {
    #[n(0)]
    pub phase: Phase,
    #[n(1)]
    pub pid: Option<u32>,
    /// The id of the workload's main process, if the workload runs apart from the core.
    #[n(2)]
    pub workload_pid: Option<u32>,
    #[n(3)]
    pub usage: Option<ResourceUsage>,
}

/// How much of its host's resources an enclave uses.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct ResourceUsage {
    /// Resident memory, in bytes.
    #[n(0)]
    pub memory: u64,
    /// Processor time since its core was started.
    #[n(1)]
    pub cpu: Duration,
    /// The size of its sealed folder.
    #[n(2)]
    pub disk: u64,
    /// If `memory` is that of a whole VM, the most that it can come to.
    #[n(3)]
    pub memory_limit: Option<u64>,
}

impl EnclaveStatus {
    pub const STOPPED: Self =
        Self { phase: Phase::Stopped, pid: None, workload_pid: None, usage: None };
}
