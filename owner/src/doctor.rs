//! What this machine has, and lacks, to pack and launch for each platform.

use donjon_host::platforms::Finding;
use donjon_protocol::identity::Platform;

use crate::{Owner, platforms};

pub struct Diagnosis {
    /// Each with the name of the platform that it is about.
    pub findings: Vec<(String, Finding)>,
    /// Whether the default platform has all that it needs.
    pub can_run_enclaves: bool,
}

pub fn examine(owner: &Owner) -> Diagnosis {
    let mut diagnosis = Diagnosis { findings: Vec::new(), can_run_enclaves: true };
    for platform in Platform::ALL {
        let of_host = donjon_host::platforms::of(platform).examine(&owner.launcher);
        for finding in of_host.into_iter().chain(platforms::of(platform).examine()) {
            let is_fatal = finding.is_essential && finding.result.is_err();
            diagnosis.can_run_enclaves &= !(is_fatal && platform.is_default());
            diagnosis.findings.push((platform.to_string(), finding));
        }
    }
    diagnosis
}
