//! How an owner packs a bundle for each platform, and computes what its evidence must show.

mod process;
mod sgx;

use std::path::PathBuf;

use anyhow::Result;
use donjon_host::bundle::{Label, Sources, Tree};
use donjon_host::platforms::Finding;
use donjon_local_files::Home;
use donjon_protocol::evidence::{EvidenceKind, Measurement};
use donjon_protocol::identity::{Identity, Kind, Platform};

/// The owner's half of a platform. No method has a default, so a new platform inherits nothing.
pub trait Packer {
    /// The folders whose shared libraries are packed in place of the system's.
    fn library_folders(&self) -> Result<Vec<PathBuf>>;

    /// What the platform needs in a bundle of this kind, beside the image and its runtime.
    fn own_files(&self, kind: Kind) -> Result<Sources>;

    /// The label with which a host launches `tree`, and the measurement that it will then show.
    /// Both come from the bytes alone: a host's word would prove nothing.
    fn measure(
        &self,
        home: &Home,
        identity: Identity,
        tree: &Tree,
        evidence: EvidenceKind,
    ) -> Result<(Label, Measurement)>;

    /// What this machine has for packing, and what it lacks.
    fn examine(&self) -> Vec<Finding>;
}

pub fn of(platform: Platform) -> &'static dyn Packer {
    match platform {
        Platform::Process => &process::ProcessPacker,
        Platform::Sgx => &sgx::SgxPacker,
    }
}

/// Where a launcher stands in for the hardware, it measures the identity.
fn simulated(identity: Identity) -> (Label, Measurement) {
    let measurement = Measurement::Simulated(identity.digest());
    (Label { identity, signed: None }, measurement)
}

fn no_such_evidence(identity: &Identity) -> anyhow::Error {
    anyhow::anyhow!("{} gives no such hardware evidence; pack the bundle again", identity.platform)
}
