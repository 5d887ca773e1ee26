//! The `process` platform, whose bundles hold only the image and its runtime.

use std::path::PathBuf;

use anyhow::Result;
use donjon_host::bundle::{Label, Sources, Tree};
use donjon_host::platforms::{BootChoice, Finding};
use donjon_local_files::Home;
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::Identity;

use super::{PackRequest, Packer, Prediction, no_such_evidence, simulated};
use crate::bundle_files::Otp;

pub struct ProcessPacker;

impl Packer for ProcessPacker {
    fn library_folders(&self) -> Result<Vec<PathBuf>> {
        Ok(Vec::new())
    }

    fn add_own_files(&self, _: &mut Sources, _: &PackRequest) -> Result<()> {
        Ok(())
    }

    fn measure(
        &self,
        _: &Home,
        identity: Identity,
        _: &Tree,
        boot: BootChoice,
    ) -> Result<(Label, Prediction)> {
        match boot.evidence {
            EvidenceKind::Simulated => Ok(simulated(identity)),
            EvidenceKind::Hardware(_) => Err(no_such_evidence(&identity)),
        }
    }

    fn examine(&self) -> Vec<Finding> {
        let found =
            Otp::installed().map(|otp| format!("erts-{} in {}", otp.erts, otp.root.display()));
        let found = Some(Vec::from_iter(found).join(", ")).filter(|it| !it.is_empty());
        let missing = "none: an owner needs OTP 25 or newer, or a release with its own ERTS";
        vec![Finding::optional("Erlang/OTP", found.ok_or(missing.into()))]
    }
}
