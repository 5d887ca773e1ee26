//! The sandbox of a workload that runs apart from its core: a small, real Linux.
//!
//! ```text
//! launcher ─┬─ core      in the jail, which allows no other process
//!           └─ keeper    in a new user namespace: the network, the limits and the clean-up
//!                └─ init    first in new PID, mount, network, IPC and UTS namespaces
//!                     └─ the workload's processes
//! ```
//!
//! The keeper is the launcher's own executable. So is init, until the root is built, the
//! privileges are gone and the filters are installed. Only then does it become the bundle's
//! `/core init`, so no byte of a bundle has a say in any of that.

mod channel;
mod handle;
mod init;
mod keeper;
pub(crate) mod network;
mod root;
#[allow(unsafe_code)]
mod sys;
mod syscalls;
mod volume;

use std::path::PathBuf;

use donjon_protocol::identity::Identity;
use minicbor::{Decode, Encode};

pub(crate) use handle::Sandbox;
pub(crate) use keeper::run_if_asked;

/// A tree with this file is split: that program is its core, and also its init.
pub(crate) const CORE: &str = "core";
/// The workload's user and group.
const USER: u32 = 1000;

/// What the launcher tells a keeper to build.
#[derive(Clone, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub identity: Identity,
    /// The folder of the bundle's files.
    #[n(1)]
    pub tree: PathBuf,
    #[n(2)]
    pub network: network::Policy,
}

impl Plan {
    /// A run keeps nothing, so its `/data` is in memory like its other folders.
    fn has_volume(&self) -> bool {
        self.identity.name.is_some()
    }
}
