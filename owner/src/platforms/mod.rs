//! How an owner packs a bundle for each platform, and computes what its evidence must show.

mod process;
mod sgx;
mod vm;

use std::path::PathBuf;

use anyhow::Result;
use donjon_host::bundle::{Label, Sources, Tree};
use donjon_host::platforms::{BootChoice, Finding};
use donjon_local_files::Home;
use donjon_protocol::evidence::Measurement;
use donjon_protocol::identity::{Identity, Platform};

pub use self::vm::{GUEST_ROOT_VARIABLE, has_firmware, save_disk};
use crate::Owner;
use crate::options::LaunchOptions;

/// What a bundle is being made from.
pub struct PackRequest<'a> {
    pub owner: &'a Owner,
    /// It has no files yet.
    pub identity: &'a Identity,
    pub launch: &'a LaunchOptions,
    pub boot: BootChoice,
    /// The files of the bundle that this one replaces.
    pub earlier: Option<&'a Tree>,
}

/// What an enclave's evidence must show.
pub struct Prediction {
    pub measurement: Measurement,
    /// On TDX, if the bundle has its firmware.
    pub mrtd: Option<[u8; 48]>,
}

impl From<Measurement> for Prediction {
    fn from(measurement: Measurement) -> Self {
        Self { measurement, mrtd: None }
    }
}

/// The owner's half of a platform. No method has a default, so a new platform inherits nothing.
pub trait Packer {
    /// The folders whose shared libraries are packed in place of the system's.
    fn library_folders(&self) -> Result<Vec<PathBuf>>;

    /// Adds what the platform needs in a bundle, beside the image and its runtime.
    fn add_own_files(&self, sources: &mut Sources, request: &PackRequest) -> Result<()>;

    /// The label with which a host launches `tree`, and the measurement that it will then show.
    /// Both come from the bytes alone: a host's word would prove nothing.
    fn measure(
        &self,
        home: &Home,
        identity: Identity,
        tree: &Tree,
        boot: BootChoice,
    ) -> Result<(Label, Prediction)>;

    /// What this machine has for packing, and what it lacks.
    fn examine(&self) -> Vec<Finding>;
}

pub fn of(platform: Platform) -> &'static dyn Packer {
    match platform {
        Platform::Process => &process::ProcessPacker,
        Platform::Vm => &vm::VmPacker,
        Platform::Sgx => &sgx::SgxPacker,
    }
}

/// Where a launcher stands in for the hardware, it measures the identity.
fn simulated(identity: Identity) -> (Label, Prediction) {
    let measurement = Measurement::Simulated(identity.digest());
    (Label::plain(identity), measurement.into())
}

fn no_such_evidence(identity: &Identity) -> anyhow::Error {
    anyhow::anyhow!("{} gives no such hardware evidence; pack the bundle again", identity.platform)
}
