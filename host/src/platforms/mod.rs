//! How a host launches an enclave on each platform.

mod finding;
pub mod process;
pub mod sgx;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{Identity, Platform};

pub use self::finding::Finding;
pub use self::sgx::SignedManifest;
use crate::Result;
use crate::bundle::{FileDigests, Label, Tree};
use crate::launcher::{Launcher, Setup};

/// How long an enclave may take to start, unless hardware has to measure it first.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The host's half of a platform. No method has a default, so a new platform inherits nothing.
pub trait HostPlatform {
    /// The evidence that an enclave gives when it is launched from this label.
    fn evidence(&self, label: &Label) -> EvidenceKind;

    /// Works out a launch. The bundle may be a stranger's, so nothing in it is trusted.
    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup>;

    /// Takes the names of abstract sockets at which one user's enclave could intercept another's.
    fn reserve_socket_names(&self) -> Vec<OwnedFd>;

    /// What this machine has for the platform, and what it lacks. `executable` is as in [`Launcher`].
    fn examine(&self, executable: &Path) -> Vec<Finding>;
}

/// A bundle whose files the host has hashed itself.
pub struct MeasuredBundle<'a> {
    /// The label's, with the hash that the files have now.
    pub identity: Identity,
    pub label: &'a Label,
    pub tree: &'a Tree,
    pub files: &'a FileDigests,
}

pub fn of(platform: Platform) -> &'static dyn HostPlatform {
    match platform {
        Platform::Process => &process::ProcessHost,
        Platform::Sgx => &sgx::SgxHost,
    }
}

/// For a server, which keeps them for as long as it runs.
pub(crate) fn reserve_socket_names() -> Vec<OwnedFd> {
    Platform::ALL.into_iter().flat_map(|it| of(it).reserve_socket_names()).collect()
}

/// Mounts those of these files and folders that `tree` has. Only names that a platform lists are
/// mounted, so that a bundle cannot cover `/dev` or `/proc`.
fn mounts(tree: &Tree, names: &[&str]) -> Vec<(PathBuf, PathBuf)> {
    let mounts = names.iter().map(|name| (tree.root().join(name), Path::new("/").join(name)));
    mounts.filter(|(source, _)| source.exists()).collect()
}
