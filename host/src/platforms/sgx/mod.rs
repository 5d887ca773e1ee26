//! The `sgx` platform: one process under Gramine, on the hardware or under `gramine-direct`.

mod doctor;
mod gramine;
mod manifest;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use donjon_launcher::jail::JailPlan;
use donjon_launcher::setup::{Confinement, START_TIMEOUT, Setup, mounts};
use donjon_local_files::At;
use donjon_protocol::evidence::{EvidenceKind, Tee};
use donjon_protocol::identity::Limits;

pub use self::gramine::{Gramine, SGX_PAL};
pub use self::manifest::{MANIFEST_TEMPLATE, SignedManifest, manifest};
use super::access::can_open;
use super::{Finding, HostPlatform, MeasuredBundle, scratch_folder};
use crate::bundle::{LOADER, Label, Libraries, PROGRAM, Tree};
use crate::launcher::Launcher;
use crate::{Error, Result};

const DEVICE: &str = "/dev/sgx_enclave";
/// The type byte of the device's ioctls.
const DEVICE_IOCTLS: u8 = 0xa4;
const QUOTING_SERVICE: &str = "/var/run/aesmd/aesm.socket";
/// What Gramine's loader reads of the host.
const HOST_FACTS: [&str; 5] = [
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/proc/self/maps",
];
/// Gramine's own memory, and its copies of the bundle's files. Hardware does not count those either.
const GRAMINE_ALLOWANCE: u64 = 24 << 20;
/// The disk space that a manifest may need.
const MANIFEST_SPACE: u64 = 16 << 20;
/// The processor takes minutes to measure a large enclave.
const HARDWARE_START_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct SgxHost;

impl HostPlatform for SgxHost {
    fn evidence(&self, label: &Label) -> EvidenceKind {
        match label.signed {
            Some(_) => EvidenceKind::Hardware(Tee::Sgx),
            None => EvidenceKind::Simulated,
        }
    }

    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup> {
        let MeasuredBundle { identity, label, tree, files } = bundle;
        if let Some(signed) = &label.signed {
            signed.check_size(&identity)?;
            check_device()?;
        }
        let evidence = self.evidence(label);
        let (loader, scratch) =
            (Gramine::find()?.loader(evidence)?, scratch_folder(launcher, MANIFEST_SPACE)?);
        let mut mounts = mounts(&tree.root(), &[PROGRAM, "lib", "otp", "etc", "gramine"]);
        let mut provide = |name: &str, bytes: &[u8]| {
            let path = scratch.path().join(name);
            mounts.push((path.clone(), Path::new("/").join(name)));
            fs::write(&path, bytes).at("write", path)
        };
        let (command, start_timeout) = if let Some(signed) = &label.signed {
            provide("enclave.manifest.sgx", &signed.manifest)?;
            provide("enclave.sig", &signed.sigstruct)?;
            mounts.extend(in_place([DEVICE]));
            // This loader is an ordinary program, which runs on the host's libraries.
            let mut libraries = Libraries::default();
            libraries.add_needs_of(&loader)?;
            mounts.extend(
                libraries.paths().map(|(name, it)| (it.clone(), Path::new("/host").join(name))),
            );
            let command = format!("/host/{LOADER} --library-path /host /host/loader /{SGX_PAL}");
            (command, HARDWARE_START_TIMEOUT)
        } else {
            provide("enclave.manifest", manifest(&identity, tree, files)?.as_bytes())?;
            ("/host/loader /host/loader".into(), START_TIMEOUT)
        };
        mounts.push((loader, "/host/loader".into()));
        mounts.extend(in_place(HOST_FACTS));
        let plan = JailPlan {
            mounts,
            // Gramine keeps files in the process's own memory.
            file_space: 1 << 20,
            listen: identity.limits.listen.clone(),
            connect: identity.limits.connect.clone(),
            arguments: command.split(' ').chain(["init", "/enclave"]).map(Into::into).collect(),
            variables: Vec::new(),
            only_folder: None,
            // Gramine's pipes are abstract sockets.
            makes_unix_sockets: true,
            // Gramine needs this only for a fork, but would otherwise exec itself to get it.
            has_fixed_addresses: true,
            reads_own_path: true,
            device_ioctls: Some(DEVICE_IOCTLS),
            host_socket: evidence.is_hardware().then(|| QUOTING_SERVICE.into()),
            // On hardware, Gramine ends the enclave if the host's time goes back.
            has_steady_clock: evidence.is_hardware(),
            has_broker: true,
        };
        Ok(Setup {
            processes: Confinement::Jailed(plan, None),
            evidence,
            takes_descriptors: false,
            resident_limit: identity.limits.memory.saturating_add(GRAMINE_ALLOWANCE),
            start_timeout,
            scratch: Some(Box::new(scratch)),
            identity,
        })
    }

    fn memory_charged(&self, limits: &Limits, _: Option<&Tree>) -> u64 {
        limits.memory
    }

    fn examine(&self, _: &Path) -> Vec<Finding> {
        doctor::examine()
    }
}

fn check_device() -> Result<()> {
    if Path::new(DEVICE).exists() {
        return can_open(DEVICE, "see `donjon doctor`").map(drop).map_err(Error::Unusable);
    }
    Err(Error::Unusable(format!(
        "this machine has no SGX ({DEVICE} is missing); see `donjon doctor`, \
         or try the bundle with --simulate"
    )))
}

/// Mounts those of the host's paths that exist, each at its own path.
fn in_place<const N: usize>(paths: [&str; N]) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    paths.into_iter().filter(|it| Path::new(it).exists()).map(|it| (it.into(), it.into()))
}
