//! The `process` platform: sandboxed processes on the host's kernel.

mod doctor;
mod probe;

use std::os::fd::OwnedFd;
use std::path::Path;

use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity, Kind};

use super::{Finding, HostPlatform, MeasuredBundle, START_TIMEOUT, mounts};
use crate::bundle::{IMAGE, LOADER, Label, PROGRAM, Tree};
use crate::jail::{self, JailPlan};
use crate::launcher::{Launcher, Setup};
use crate::sandbox::CORE;
use crate::{Result, sandbox};

/// The memory for a core's own code, sessions and log.
const CORE_ALLOWANCE: u64 = 64 << 20;

pub(super) struct ProcessHost;

impl HostPlatform for ProcessHost {
    fn evidence(&self, _: &Label) -> EvidenceKind {
        EvidenceKind::Simulated
    }

    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup> {
        let MeasuredBundle { identity, tree, files, .. } = bundle;
        if files.contains_key(CORE) {
            return Ok(core_and_sandbox(launcher, identity, tree));
        }
        let needs_namespaces =
            identity.kind.runs_code() || launcher.is_shared || jail::landlock_version() < 3;
        Ok(match needs_namespaces {
            true => one_process(identity, tree),
            false => without_namespaces(identity, tree),
        })
    }

    fn reserve_socket_names(&self) -> Vec<OwnedFd> {
        Vec::new()
    }

    fn examine(&self, executable: &Path) -> Vec<Finding> {
        doctor::examine(executable)
    }
}

/// The tree's program, with the core in it. That is how `keys` and `tls` run, and every bundle that
/// 0.1.0 packed. There the BEAM has its image preloaded.
pub fn one_process(identity: Identity, tree: &Tree) -> Setup {
    let mut plan = JailPlan {
        mounts: mounts(tree, &[PROGRAM, "lib", "otp", "etc"]),
        file_space: identity.limits.memory,
        listen: identity.limits.listen.clone(),
        connect: identity.limits.connect.clone(),
        arguments: vec![format!("/lib/{LOADER}"), format!("/{PROGRAM}")],
        variables: vec![
            // The libraries that travel with a workload are put into `/work`.
            ("LD_LIBRARY_PATH".into(), "/lib:/work".into()),
            (IDENTITY_VARIABLE.into(), identity.to_hex()),
        ],
        ..JailPlan::default()
    };
    if identity.kind == Kind::Beam {
        plan.variables.push(("LD_PRELOAD".into(), format!("/{IMAGE}")));
    }
    Setup {
        plan,
        sandbox: None,
        evidence: EvidenceKind::Simulated,
        resident_limit: identity.limits.memory,
        start_timeout: START_TIMEOUT,
        scratch: None,
        identity,
    }
}

/// Many machines forbid user namespaces, and a store of keys has no files to need one for.
fn without_namespaces(identity: Identity, tree: &Tree) -> Setup {
    let mut setup = one_process(identity, tree);
    setup.plan.only_folder = Some(tree.root());
    setup.plan.mounts.clear();
    setup.plan.arguments =
        [&format!("lib/{LOADER}"), "--library-path", "lib", &format!("./{PROGRAM}")]
            .map(Into::into)
            .into();
    setup
}

/// The jail holds only the core, which has no ports. The workload gets a sandbox of its own.
fn core_and_sandbox(launcher: &Launcher, identity: Identity, tree: &Tree) -> Setup {
    let plan = JailPlan {
        mounts: mounts(tree, &[CORE, "lib"]),
        // A core keeps no files.
        file_space: 1 << 20,
        arguments: vec![format!("/lib/{LOADER}"), format!("/{CORE}")],
        variables: vec![
            ("LD_LIBRARY_PATH".into(), "/lib".into()),
            (IDENTITY_VARIABLE.into(), identity.to_hex()),
        ],
        ..JailPlan::default()
    };
    let network = sandbox::network::NetworkPolicy::new(&identity, launcher);
    Setup {
        plan,
        sandbox: Some(sandbox::SandboxPlan::new(identity.clone(), tree.root(), network)),
        evidence: EvidenceKind::Simulated,
        // A core holds a deployment's files, as well as its caches and the requests in flight.
        resident_limit: identity.limits.memory.saturating_mul(2).saturating_add(CORE_ALLOWANCE),
        start_timeout: START_TIMEOUT,
        scratch: None,
        identity,
    }
}
