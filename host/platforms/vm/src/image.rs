//! A unified kernel image: systemd's stub, with a kernel, a command line and an initrd in it.

use uuid::{Uuid, uuid};

use crate::hash::{Sha384, sha256, sha384};
use crate::pe::EfiProgram;
use crate::{BootEvents, Initrd, KernelHashes};

/// The kernel's command line, which is the same on hardware and in simulation.
pub const COMMAND_LINE: &str = concat!(
    // The kernel prints nothing, and there is nowhere to type. The serial port is for init alone.
    "console=null 8250.nr_uarts=1 quiet sysctl.kernel.sysrq=0 ",
    // A kernel that has gone wrong does not go on.
    "panic=-1 oops=panic ",
    // The host writes the ACPI tables, and the kernel would run their bytecode. Without that, it
    // has to be told where to look for the PCI buses and for the simulation's TPM.
    "initcall_blacklist=acpi_init,erst_init,bert_init pci=lastbus=1 tpm_tis.force=1 ",
    // Nothing keeps the log of a panic, which has registers in it.
    "pstore.backend=none ",
    // Less code can be reached, and not even root can read or change the kernel.
    "efi=noruntime ia32_emulation=0 nohibernate lockdown=confidentiality module.sig_enforce=1 ",
    // Randomness comes from the processor, and not from the host.
    "random.trust_cpu=on random.trust_bootloader=off ",
    // On a busy host the timer's first ticks come late, and the kernel would panic.
    "no_timer_check ",
    // Time passes by the processor's counter. The date still comes from the host, and on SEV-SNP
    // so does the counter's rate.
    "no-kvmclock tsc=reliable clocksource=tsc",
);

/// Other versions of the stub measure other things, which [`BootEvents`] does not predict.
const STUB_VERSION: &str = "252";
const STUB_MARK: &str = "#### LoaderInfo: systemd-stub ";
/// Where a Linux kernel for x86 has the mark of its boot header.
const KERNEL_MARK: (usize, &[u8]) = (0x202, b"HdrS");
/// Some versions of QEMU take any `-kernel` without that mark for an ancient Linux, and write these
/// bytes into its DOS header, where they mean nothing. With them in place, every QEMU boots the same.
const QEMU_PATCH: (usize, &[u8]) = (0x20, &[0x3f, 0xa3, 0xf0, 0x9f]);
/// The firmware's protocol for extending an RTMR. A kernel that does not name it leaves RTMR2 at
/// zero, and a host with a command line of its own could then give RTMR2 any value.
const CC_MEASUREMENT_PROTOCOL: Uuid = uuid!("96751a3d-72f4-41a6-a794-ed5d0e67ae6b");
/// All the sections that the stub acts on.
const STUB_SECTIONS: [&str; 8] =
    [".linux", ".osrel", ".cmdline", ".initrd", ".splash", ".dtb", ".pcrsig", ".pcrpkey"];

pub struct BootImage {
    bytes: Vec<u8>,
    events: BootEvents,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("the stub is not systemd's; use linuxx64.efi.stub from the package systemd-boot-efi")]
    NotAStub,
    #[error(
        "the stub is from systemd {0}; use that of systemd {STUB_VERSION}, as in Debian 12, since \
         no other's measurements can be predicted"
    )]
    StubVersion(u32),
    #[error("the stub holds parts of an image already; use linuxx64.efi.stub as it was installed")]
    StubIsAnImage,
    #[error("the kernel is not Linux for x86-64 with its EFI stub; use a distribution's vmlinuz")]
    NotAKernel,
    #[error(
        "the kernel does not measure its command line on TDX; use Linux 6.9 or newer, such as \
         Debian's linux-image-6.12-cloud-amd64"
    )]
    KernelTooOld,
    #[error("the kernel and its files do not fit into the stub; they must stay under 4 GB")]
    DoesNotFit,
}

impl BootImage {
    /// A new image gets [`COMMAND_LINE`]. A bundle keeps the one that it was packed with.
    pub fn new(
        stub: &[u8],
        kernel: &[u8],
        command_line: &str,
        initrd: &Initrd,
    ) -> Result<Self, ImageError> {
        let stub = parse_stub(stub)?;
        let (offset, mark) = KERNEL_MARK;
        let is_linux = kernel.get(offset..).is_some_and(|it| it.starts_with(mark));
        let linux = EfiProgram::parse(kernel).filter(|_| is_linux).ok_or(ImageError::NotAKernel)?;
        let protocol = CC_MEASUREMENT_PROTOCOL.to_bytes_le();
        if !kernel.windows(protocol.len()).any(|it| it == protocol) {
            return Err(ImageError::KernelTooOld);
        }

        let initrd = initrd.to_bytes();
        // In the order in which the stub measures them.
        let sections =
            [(".linux", kernel), (".cmdline", command_line.as_bytes()), (".initrd", &initrd)];
        let mut bytes = stub.with_sections(&sections).ok_or(ImageError::DoesNotFit)?;
        let (offset, patch) = QEMU_PATCH;
        bytes[offset..][..patch.len()].copy_from_slice(patch);
        let image = EfiProgram::parse(&bytes).ok_or(ImageError::DoesNotFit)?;
        let events = BootEvents {
            partition_table: None,
            first_program: image.authenticode(),
            later_programs: vec![linux.authenticode()],
            sections: sections.into_iter().flat_map(measure_section).collect(),
            command_line: sha384(command_line.encode_utf16().chain([0]).map(u16::to_le_bytes)),
            initrd: sha384([&initrd]),
        };
        Ok(Self { bytes, events })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What is measured when QEMU gets the image as `-kernel`, with no `-append` or `-initrd`.
    pub fn direct_boot(&self) -> &BootEvents {
        &self.events
    }

    /// What SEV-SNP measures of that same boot.
    pub fn kernel_hashes(&self) -> KernelHashes {
        KernelHashes {
            kernel: sha256(&self.bytes),
            initrd: sha256(b""),
            command_line: sha256(b"\0"),
        }
    }
}

fn parse_stub(bytes: &[u8]) -> Result<EfiProgram<'_>, ImageError> {
    let stub = EfiProgram::parse(bytes).ok_or(ImageError::NotAStub)?;
    let mark = String::from_utf8_lossy(stub.section(".sdmagic").unwrap_or_default());
    let version = mark.strip_prefix(STUB_MARK).ok_or(ImageError::NotAStub)?;
    let major = version.split(|it: char| !it.is_ascii_digit()).next().unwrap_or_default();
    if major != STUB_VERSION {
        return Err(major.parse().map_or(ImageError::NotAStub, ImageError::StubVersion));
    }
    match STUB_SECTIONS.iter().any(|name| stub.section(name).is_some()) {
        true => Err(ImageError::StubIsAnImage),
        false => Ok(stub),
    }
}

fn measure_section((name, contents): (&str, &[u8])) -> [Sha384; 2] {
    [sha384([name, "\0"]), sha384([contents])]
}
