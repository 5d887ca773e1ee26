//! One launch, ready to start, and the two shapes that it has on a Linux kernel.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity, Kind};

use crate::jail::JailPlan;
use crate::sandbox::SandboxPlan;
use crate::sandbox::network::NetworkPolicy;
use crate::{Egress, PortForwarder};

/// Where a bundle has its executable, and the image that the BEAM loads.
pub const PROGRAM: &str = "program";
pub const IMAGE: &str = "lib/libdonjon_image.so";
/// If a bundle has this file, the workload runs apart from the core. The file is the core's
/// program, and also serves as the sandbox's init.
pub const CORE: &str = "core";
const LOADER: &str = "/lib/ld-linux-x86-64.so.2";
/// How long an enclave may take to start, unless it has to be measured or booted first.
pub const START_TIMEOUT: Duration = Duration::from_secs(120);
/// The memory for a core's own code, sessions and log.
const CORE_ALLOWANCE: u64 = 64 << 20;

pub struct Setup {
    /// As measured: with the hash that the files have now.
    pub identity: Identity,
    pub processes: Confinement,
    /// A host answers requests for evidence and sealing keys only if this is simulated.
    pub evidence: EvidenceKind,
    /// Whether the enclave's process can be passed descriptors. If not, it dials the launcher.
    pub takes_descriptors: bool,
    /// How much memory that process may have resident.
    pub resident_limit: u64,
    /// How long the enclave may take to connect to its launcher.
    pub start_timeout: Duration,
    /// Holds files that the launch needs. It is dropped once the process has ended.
    pub scratch: Option<Box<dyn Send>>,
}

pub enum Confinement {
    /// The core in the jail, and the sandbox of a workload that runs apart from it.
    Jailed(JailPlan, Option<SandboxPlan>),
    /// A hypervisor in a sandbox. The whole enclave is in its VM.
    Hypervisor(SandboxPlan, Arc<dyn PortForwarder>),
}

impl Setup {
    /// For the bundle whose files are in `root`.
    pub fn of_bundle(identity: Identity, root: &Path, egress: &Egress) -> Self {
        match root.join(CORE).exists() {
            true => Self::core_and_sandbox(identity, root, egress),
            false => Self::one_process(program_plan(&identity, root), identity),
        }
    }

    pub fn one_process(plan: JailPlan, identity: Identity) -> Self {
        Self {
            processes: Confinement::Jailed(plan, None),
            evidence: EvidenceKind::Simulated,
            takes_descriptors: true,
            resident_limit: identity.limits.memory,
            start_timeout: START_TIMEOUT,
            scratch: None,
            identity,
        }
    }

    /// The jail holds only the core, which has no ports. The workload gets a sandbox of its own.
    fn core_and_sandbox(identity: Identity, root: &Path, egress: &Egress) -> Self {
        let plan = JailPlan {
            mounts: mounts(root, &[CORE, "lib"]),
            // A core keeps no files.
            file_space: 1 << 20,
            arguments: vec![LOADER.into(), format!("/{CORE}")],
            variables: vec![
                ("LD_LIBRARY_PATH".into(), "/lib".into()),
                // Left alone, glibc makes eight heaps for each processor, and each keeps the most
                // that it ever held. As sessions come and go, a core would grow for hours.
                ("MALLOC_ARENA_MAX".into(), "1".into()),
                (IDENTITY_VARIABLE.into(), identity.to_hex()),
            ],
            ..JailPlan::default()
        };
        let network = NetworkPolicy::new(&identity, egress);
        let sandbox = SandboxPlan::new(identity.clone(), root.into(), network);
        // A core holds a deployment's files, as well as its caches and the requests in flight.
        let resident_limit =
            identity.limits.memory.saturating_mul(2).saturating_add(CORE_ALLOWANCE);
        Self {
            processes: Confinement::Jailed(plan, Some(sandbox)),
            resident_limit,
            ..Self::one_process(JailPlan::default(), identity)
        }
    }
}

/// For the bundle's program, with the core in it. That is how `keys` and `tls` run, and every bundle
/// that 0.1.0 packed. There the BEAM has its image preloaded.
pub fn program_plan(identity: &Identity, root: &Path) -> JailPlan {
    let mut plan = JailPlan {
        mounts: mounts(root, &[PROGRAM, "lib", "otp", "etc"]),
        file_space: identity.limits.memory,
        listen: identity.limits.listen.clone(),
        connect: identity.limits.connect.clone(),
        arguments: vec![LOADER.into(), format!("/{PROGRAM}")],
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
    plan
}

/// Mounts those of these files and folders that `root` has. Only names that are listed are mounted,
/// so that a bundle cannot cover `/dev` or `/proc`.
pub fn mounts(root: &Path, names: &[&str]) -> Vec<(PathBuf, PathBuf)> {
    let mounts = names.iter().map(|name| (root.join(name), Path::new("/").join(name)));
    mounts.filter(|(source, _)| source.exists()).collect()
}
