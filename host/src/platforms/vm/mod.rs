//! The `vm` platform: one VM for each enclave, under QEMU in a workload's sandbox.

mod doctor;
pub mod image;
mod monitor;
pub mod qemu;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use donjon_launcher::sandbox::SandboxPlan;
use donjon_launcher::sandbox::network::GATEWAY;
use donjon_launcher::setup::{Confinement, Setup};
use donjon_local_files::At;
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::Limits;
use minicbor::{Decode, Encode};

use self::image::FIRMWARE;
use self::monitor::QemuMonitor;
use self::qemu::{BOOT_FILE, BUNDLE_FILE, Qemu, VmShape};
use super::{Finding, HostPlatform, MeasuredBundle, scratch_folder};
use crate::Result;
use crate::bundle::{Label, Tree};
use crate::launcher::Launcher;

/// If this is 1 for a launcher, simulated VMs run under KVM and not in software emulation.
pub const KVM_VARIABLE: &str = "DONJON_KVM";
/// QEMU's own memory, with the code that it has translated.
const QEMU_ALLOWANCE: u64 = 768 << 20;
/// Emulation on a busy machine is slow, and so is hardware that prepares much memory.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

/// What the same boot image can be started as.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct BootChoice {
    #[n(0)]
    pub evidence: EvidenceKind,
    /// Firmware measures a boot from a disk differently.
    #[n(1)]
    pub from_disk: bool,
}

impl BootChoice {
    pub fn of(label: &Label) -> Self {
        let evidence = label.evidence();
        Self { evidence, from_disk: label.boot.is_some_and(|it| it.from_disk) }
    }
}

pub(super) struct VmHost;

impl HostPlatform for VmHost {
    fn evidence(&self, label: &Label) -> EvidenceKind {
        label.boot.map_or(EvidenceKind::Simulated, |it| it.evidence)
    }

    fn set_up(&self, launcher: &Launcher, bundle: MeasuredBundle) -> Result<Setup> {
        let MeasuredBundle { identity, label, tree, files } = bundle;
        let boot = BootChoice::of(label);
        doctor::check_host(boot.evidence)?;
        let firmware = match boot.evidence {
            EvidenceKind::Simulated => qemu::simulation_firmware()?,
            _ if files.contains_key(FIRMWARE) => tree.root().join(FIRMWARE),
            // The owner accepts this only if their policy lists its MRTD.
            EvidenceKind::Hardware(_) => qemu::installed_tdx_firmware()?,
        };
        let files = image::boot_files(&identity, tree)?;
        let scratch = scratch_folder(launcher, 2 * files.size())?;
        let path = scratch.path().join(BOOT_FILE);
        let written = match boot.from_disk {
            true => File::create(&path).and_then(|file| files.write_disk(&file)),
            false => fs::write(&path, files.image.as_bytes())
                .and_then(|()| fs::write(scratch.path().join(BUNDLE_FILE), files.bundle_disk)),
        };
        written.at("write", path)?;
        let resolver = scratch.path().join(qemu::RESOLVER_FILE);
        fs::write(&resolver, format!("nameserver {GATEWAY}\n")).at("write", resolver)?;
        let monitor = QemuMonitor::listen(scratch.path()).at("listen in", scratch.path())?;

        let shape = VmShape::new(&identity.limits, tree.size());
        let plan = Qemu::find()?.plan(&shape, boot, &firmware, scratch.path())?;
        let memory = shape.memory.saturating_add(QEMU_ALLOWANCE);
        let sandbox = SandboxPlan::for_hypervisor(identity.clone(), plan, memory, &launcher.egress);
        Ok(Setup {
            identity,
            processes: Confinement::Hypervisor(sandbox, Arc::new(monitor)),
            evidence: boot.evidence,
            takes_descriptors: false,
            resident_limit: memory,
            start_timeout: BOOT_TIMEOUT,
            scratch: Some(Box::new(scratch)),
        })
    }

    fn memory_charged(&self, limits: &Limits, tree: Option<&Tree>) -> u64 {
        VmShape::new(limits, tree.map_or(0, Tree::size)).memory + QEMU_ALLOWANCE
    }

    fn examine(&self, _: &Path) -> Vec<Finding> {
        doctor::examine()
    }
}
