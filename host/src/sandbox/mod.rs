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

mod cgroup;
mod handle;
mod init;
mod keeper;
mod limits;
mod message_socket;
pub(crate) mod network;
mod procfs;
mod root;
#[allow(unsafe_code)]
mod sys;
mod syscalls;
mod uplink;
mod usage;
pub(crate) mod volume;

use std::path::PathBuf;

use donjon_protocol::identity::Identity;
use minicbor::{Decode, Encode};

pub(crate) use cgroup::Cgroup;
pub(crate) use handle::Sandbox;
pub(crate) use keeper::run_if_asked;

/// If a bundle's tree has this file, the workload runs apart from the core. The file is the core's
/// program, and also serves as the sandbox's init.
pub(crate) const CORE: &str = "core";
/// The workload's user and group.
const USER: u32 = 1000;
/// The most processes and threads that a sandbox may have, counted together.
const MAX_TASKS: u64 = crate::jail::MAX_THREADS;

/// What the launcher tells a keeper to build.
#[derive(Clone, Encode, Decode)]
pub struct SandboxPlan {
    #[n(0)]
    identity: Identity,
    /// The folder of the bundle's files.
    #[n(1)]
    tree: PathBuf,
    #[n(2)]
    cgroup: Cgroup,
    /// Whether the workload's user is, to the kernel, root without capabilities.
    #[n(3)]
    as_root: bool,
    #[n(4)]
    network: network::NetworkPolicy,
}

impl SandboxPlan {
    pub(crate) fn new(identity: Identity, tree: PathBuf, network: network::NetworkPolicy) -> Self {
        let as_root = rustix::process::getuid().is_root() || rustix::process::geteuid().is_root();
        Self { identity, tree, cgroup: Cgroup::for_sandbox(), as_root, network }
    }

    /// A run keeps nothing, so its `/data` is in memory like its other folders.
    fn has_volume(&self) -> bool {
        self.identity.name.is_some()
    }
}
