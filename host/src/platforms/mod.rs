//! How a host launches an enclave on each platform.

mod access;
mod finding;
pub mod process;
pub mod sgx;
pub mod vm;

use std::path::Path;

use donjon_launcher::Setup;
use donjon_local_files::At;
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{Identity, Limits, Platform};
use tempfile::TempDir;

pub use self::access::ENCLAVE_DEVICE_GROUP;
pub use self::finding::Finding;
pub use self::sgx::SignedManifest;
pub use self::vm::{BootChoice, KVM_VARIABLE};
use crate::Result;
use crate::bundle::{FileDigests, Label, Tree};
use crate::launcher::Launcher;

/// The host's half of a platform. No method has a default, so a new platform inherits nothing.
pub trait HostPlatform {
    /// The evidence that an enclave gives when it is launched from this label.
    fn evidence(&self, label: &Label) -> EvidenceKind;

    /// Works out a launch. The bundle may be a stranger's, so nothing in it is trusted.
    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup>;

    /// What an enclave counts for in a server's quota of memory. Without its bundle's files, this
    /// is the least that it can come to.
    fn memory_charged(&self, limits: &Limits, tree: Option<&Tree>) -> u64;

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
        Platform::Vm => &vm::VmHost,
        Platform::Sgx => &sgx::SgxHost,
    }
}

/// A folder with `space` bytes free, for the files of one launch.
fn scratch_folder(launcher: &Launcher, space: u64) -> Result<TempDir> {
    let mut folder = launcher.home.cache("launch");
    donjon_local_files::make_folder(&folder)?;
    // A full disk must not keep an enclave from coming back.
    let disk = rustix::fs::statvfs(&folder).at("read", &folder)?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < space {
        folder = "/dev/shm".into();
    }
    Ok(tempfile::tempdir_in(&folder).at("write in", &folder)?)
}

pub(crate) fn memory_charged(identity: &Identity, tree: Option<&Tree>) -> u64 {
    of(identity.platform).memory_charged(&identity.limits, tree)
}
