//! The `process` platform: sandboxed processes on the host's kernel.

mod doctor;
mod probe;

use std::path::Path;

use donjon_launcher::setup::{CORE, program_plan};
use donjon_launcher::{Setup, jail};
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{Identity, Limits};

use super::{Finding, HostPlatform, MeasuredBundle};
use crate::Result;
use crate::bundle::{LOADER, Label, PROGRAM, Tree};
use crate::launcher::Launcher;

pub(super) struct ProcessHost;

impl HostPlatform for ProcessHost {
    fn evidence(&self, _: &Label) -> EvidenceKind {
        EvidenceKind::Simulated
    }

    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup> {
        let MeasuredBundle { identity, tree, files, .. } = bundle;
        let needs_namespaces = files.contains_key(CORE)
            || identity.kind.runs_code()
            || launcher.is_shared
            || jail::landlock_version() < 3;
        Ok(match needs_namespaces {
            true => Setup::of_bundle(identity, &tree.root(), &launcher.egress),
            false => without_namespaces(identity, tree),
        })
    }

    fn memory_charged(&self, limits: &Limits, _: Option<&Tree>) -> u64 {
        limits.memory
    }

    fn examine(&self, executable: &Path) -> Vec<Finding> {
        doctor::examine(executable)
    }
}

/// Many machines forbid user namespaces, and a store of keys has no files to need one for.
fn without_namespaces(identity: Identity, tree: &Tree) -> Setup {
    let mut plan = program_plan(&identity, &tree.root());
    plan.only_folder = Some(tree.root());
    plan.mounts.clear();
    plan.arguments = [&format!("lib/{LOADER}"), "--library-path", "lib", &format!("./{PROGRAM}")]
        .map(Into::into)
        .into();
    Setup::one_process(plan, identity)
}
