//! QEMU's command line, and the files of the host's that it gets to see.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use donjon_launcher::sandbox::HypervisorPlan;
use donjon_local_files::At;
use donjon_protocol::control::NOTICE_PORT;
use donjon_protocol::evidence::{EvidenceKind, SNP_GUEST_POLICY, Tee};
use donjon_protocol::identity::Limits;
use serde_json::json;

use super::{BootChoice, KVM_VARIABLE};
use crate::{Error, Result};

/// The names of files in a launch's scratch folder.
pub(super) const BOOT_FILE: &str = "boot";
pub(super) const BUNDLE_FILE: &str = "bundle";
pub(super) const RESOLVER_FILE: &str = "resolv.conf";
/// SEV-SNP measures the model of the vCPUs. This one runs on every EPYC that has SEV-SNP.
pub const SNP_CPU: &str = "EPYC-v4";
pub(super) const KVM_DEVICE: &str = "/dev/kvm";
pub(super) const SEV_DEVICE: &str = "/dev/sev";
/// Where Intel's quote generation service listens, unless it is set to use vsock.
pub(super) const QUOTE_SOCKET: &str = "/var/run/tdx-qgs/qgs.socket";
/// The type bytes of the two devices' ioctls.
const KVM_IOCTLS: u8 = 0xae;
const SEV_IOCTLS: u8 = b'S';
/// A guest cannot reach real hosts with these addresses. QEMU's own choice, 10.0.2.0/24, has many.
const GUEST_NETWORK: &str = "100.127.254.0/24";
const DEFAULT_CPUS: NonZeroU16 = NonZeroU16::new(2).unwrap();
/// Builds of OVMF that have a TPM driver, in Debian, Fedora and Arch.
const OVMF: [&str; 3] = [
    "/usr/share/ovmf/OVMF.fd",
    "/usr/share/edk2/ovmf/OVMF.stateless.fd",
    "/usr/share/edk2/x64/OVMF.4m.fd",
];
const TDX_OVMF: [&str; 2] =
    ["/usr/share/ovmf/OVMF.inteltdx.fd", "/usr/share/edk2/ovmf/OVMF.inteltdx.fd"];
/// What programs need of the system. It holds nothing of any user's.
const SYSTEM_FILES: [&str; 6] =
    ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"];
/// Starts a new TPM with only the bank that is quoted, since the firmware hashes the whole image
/// for each bank. Then it becomes the program that its arguments name.
const WITH_TPM: &str = "export PATH=/usr/bin:/usr/sbin:/usr/local/bin
    swtpm_setup --tpm2 --tpmstate /tmp --pcr-banks sha384 --config /dev/null </dev/null >/dev/null &&
    swtpm socket --tpm2 --tpmstate dir=/tmp --ctrl type=unixio,path=/tmp/tpm --daemon </dev/null &&
    exec \"$@\"";

/// The size of a VM, which TDX and SEV-SNP each measure a part of.
pub struct VmShape {
    pub cpus: NonZeroU16,
    /// In bytes.
    pub memory: u64,
}

impl VmShape {
    /// Beside the workload's own memory, the guest holds the core, the kernel and the bundle's files,
    /// which Linux lets fill only half of its memory. The steps are coarse, so that a new image seldom changes
    /// the size, and with it RTMR0.
    pub fn new(limits: &Limits, bundle_size: u64) -> Self {
        const STEP: u64 = 256 << 20;
        let for_system = (2 * bundle_size + STEP).max(4 * STEP);
        let memory = (limits.memory.min(1 << 46) / 2 * 3 + for_system).next_multiple_of(STEP);
        Self { cpus: Self::cpus(limits), memory }
    }

    pub fn cpus(limits: &Limits) -> NonZeroU16 {
        limits.cpus.and_then(NonZeroU16::new).unwrap_or(DEFAULT_CPUS)
    }
}

pub(super) struct Qemu {
    pub program: PathBuf,
}

impl Qemu {
    pub fn find() -> Result<Self> {
        let found = crate::on_path("qemu-system-x86_64").into_iter().next();
        let missing = "no qemu-system-x86_64 is on PATH; install the package qemu-system-x86";
        found.map(|program| Self { program }).ok_or(Error::Unusable(missing.into()))
    }

    pub fn plan(
        &self,
        shape: &VmShape,
        boot: BootChoice,
        firmware: &Path,
        scratch: &Path,
    ) -> Result<HypervisorPlan> {
        let uses_kvm = boot.evidence.is_hardware() || std::env::var(KVM_VARIABLE) == Ok("1".into());
        let (mut shown, mut device_ioctls) = (self.installed_files(), Vec::new());
        let mut command = Vec::new();
        if uses_kvm {
            shown.push(KVM_DEVICE.into());
            device_ioctls.push(KVM_IOCTLS);
        }
        match boot.evidence {
            EvidenceKind::Simulated => {
                command.extend(["/bin/sh", "-c", WITH_TPM, "sh"].map(Into::into))
            }
            EvidenceKind::Hardware(Tee::Snp) => {
                shown.push(SEV_DEVICE.into());
                device_ioctls.push(SEV_IOCTLS);
            }
            // The service makes its socket anew when it restarts, so the whole folder is shown.
            EvidenceKind::Hardware(_) => {
                shown.extend(Path::new(QUOTE_SOCKET).parent().map(Into::into))
            }
        }
        command.push(self.program.display().to_string());
        command.extend(arguments(shape, boot, uses_kvm));

        let in_place = shown.into_iter().filter(|it| it.exists()).map(|it| (it.clone(), it));
        let of_launch = [
            (scratch.into(), "/vm".into()),
            (firmware.into(), "/firmware".into()),
            (scratch.join(RESOLVER_FILE), "/etc/resolv.conf".into()),
        ];
        let resolve =
            |(source, place): (PathBuf, _)| Ok((source.canonicalize().at("find", source)?, place));
        let mounts = in_place.chain(of_launch).map(resolve).collect::<Result<_>>()?;
        Ok(HypervisorPlan { mounts, command, device_ioctls })
    }

    /// A QEMU that can run TDX is often built by hand, under a prefix of its own.
    fn installed_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::from(SYSTEM_FILES.map(PathBuf::from));
        if let Some(prefix) = self.program.ancestors().nth(2).filter(|it| !it.starts_with("/usr")) {
            files.push(self.program.clone());
            files.extend(["lib", "lib64", "share/qemu"].map(|folder| prefix.join(folder)));
        }
        files
    }
}

pub(super) fn simulation_firmware() -> Result<PathBuf> {
    let missing = format!("--simulate needs {}; install the package ovmf", OVMF[0]);
    OVMF.map(PathBuf::from).into_iter().find(|it| it.exists()).ok_or(Error::Unusable(missing))
}

pub(super) fn installed_tdx_firmware() -> Result<PathBuf> {
    let missing =
        format!("the bundle has no firmware, and {} is missing; pack with --firmware", TDX_OVMF[0]);
    TDX_OVMF.map(PathBuf::from).into_iter().find(|it| it.exists()).ok_or(Error::Unusable(missing))
}

/// A vCPU spins on a lock for as long as the host keeps its holder waiting. So each gets a thread
/// only if the host has processors to spare.
fn emulator_threads(cpus: NonZeroU16) -> &'static str {
    let processors = std::thread::available_parallelism().map_or(1, |it| it.get());
    if processors > cpus.get().into() { "multi" } else { "single" }
}

/// The paths are those in the sandbox. Nothing here is text from the bundle.
pub fn arguments(shape: &VmShape, boot: BootChoice, uses_kvm: bool) -> Vec<String> {
    // A confidential guest shares only the memory that it maps for a device.
    const VIRTIO: &str = "disable-legacy=on,iommu_platform=on";
    const CONFIDENTIAL: &str = "-machine q35,confidential-guest-support=tee,vmport=off -accel kvm";
    const TPM: &str = "-chardev socket,id=tpm,path=/tmp/tpm -tpmdev emulator,id=tpm,chardev=tpm \
        -device tpm-tis,tpmdev=tpm";
    let machine = match boot.evidence {
        EvidenceKind::Simulated if uses_kvm => format!("-machine q35 -accel kvm -cpu host {TPM}"),
        // The emulator is slow at copying byte by byte, and at walking five levels of page tables.
        EvidenceKind::Simulated => {
            let threads = emulator_threads(shape.cpus);
            format!(
                "-machine q35 -accel tcg,tb-size=256,thread={threads} -cpu max,-erms,-la57 {TPM}"
            )
        }
        EvidenceKind::Hardware(Tee::Snp) => format!(
            "{CONFIDENTIAL} -cpu {SNP_CPU} -object sev-snp-guest,id=tee,cbitpos=51,\
             reduced-phys-bits=1,kernel-hashes=on,policy={SNP_GUEST_POLICY:#x}"
        ),
        EvidenceKind::Hardware(_) => {
            let quotes = json!({ "type": "unix", "path": QUOTE_SOCKET });
            let guest =
                json!({ "qom-type": "tdx-guest", "id": "tee", "quote-generation-socket": quotes });
            format!("{CONFIDENTIAL} -machine kernel-irqchip=split -cpu host -object {guest}")
        }
    };
    let disk = |file| {
        format!(
            "-drive id=disk,file=/vm/{file},format=raw,if=none,readonly=on,file.locking=off \
             -device virtio-blk-pci,drive=disk,{VIRTIO}"
        )
    };
    let image = match boot.from_disk {
        false => format!("-kernel /vm/{BOOT_FILE} {}", disk(BUNDLE_FILE)),
        true => format!("{},bootindex=0", disk(BOOT_FILE)),
    };
    let (cpus, megabytes) = (shape.cpus, shape.memory >> 20);
    let words = format!(
        "{machine} -smp {cpus} -m {megabytes}M -bios /firmware {image} \
         -no-user-config -nodefaults -display none -no-reboot \
         -netdev user,id=net,net={GUEST_NETWORK} \
         -device virtio-net-pci,netdev=net,romfile=,{VIRTIO} \
         -chardev socket,id=notices,fd=0 -device virtio-serial-pci,max_ports=2,{VIRTIO} \
         -device virtserialport,chardev=notices,name={NOTICE_PORT} \
         -chardev file,id=serial,path=/dev/stderr,append=on -serial chardev:serial \
         -chardev socket,id=monitor,path=/vm/socket -mon chardev=monitor,mode=control"
    );
    words.split(' ').map(Into::into).collect()
}
