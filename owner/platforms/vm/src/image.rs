//! A unified kernel image: systemd's stub, with a kernel, a command line and an initrd in it.

use crate::hash::{Sha384, sha256, sha384};
use crate::pe::EfiProgram;
use crate::{BootEvents, Initrd, KernelHashes};

/// The kernel's command line, which is the same on hardware and in simulation.
pub const COMMAND_LINE: &str = concat!(
    // Nothing is printed, and there is nowhere to type.
    "console=null 8250.nr_uarts=0 quiet sysctl.kernel.sysrq=0 ",
    // A kernel that has gone wrong does not go on.
    "panic=-1 oops=panic ",
    // The host writes the ACPI tables, and the kernel would run their bytecode. Without that, it
    // has to be told where to look for the PCI buses and for the simulation's TPM.
    "initcall_blacklist=acpi_init pci=lastbus=1 tpm_tis.force=1 ",
    // Less code can be reached, and not even root can read or change the kernel.
    "efi=noruntime ia32_emulation=0 nohibernate lockdown=confidentiality module.sig_enforce=1 ",
    // Randomness and the passing of time come from the processor, and not from the host.
    "random.trust_cpu=on random.trust_bootloader=off no-kvmclock tsc=reliable",
);

/// Other versions of the stub measure other things, which [`BootEvents`] does not predict.
const STUB_VERSION: &str = "252";
const STUB_MARK: &str = "#### LoaderInfo: systemd-stub ";
/// Where a Linux kernel for x86 has the mark of its boot header.
const KERNEL_MARK: (usize, &[u8]) = (0x202, b"HdrS");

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
    #[error("the stub holds a kernel already; use linuxx64.efi.stub as it was installed")]
    StubIsAnImage,
    #[error("the kernel is not Linux for x86-64 with its EFI stub; use a distribution's vmlinuz")]
    NotAKernel,
    #[error("the kernel and its files do not fit into the stub; they must stay under 4 GB")]
    DoesNotFit,
}

impl BootImage {
    pub fn new(stub: &[u8], kernel: &[u8], initrd: &Initrd) -> Result<Self, ImageError> {
        let stub = parse_stub(stub)?;
        let (offset, mark) = KERNEL_MARK;
        let is_linux = kernel.get(offset..).is_some_and(|it| it.starts_with(mark));
        let linux = EfiProgram::parse(kernel).filter(|_| is_linux).ok_or(ImageError::NotAKernel)?;

        let initrd = initrd.to_bytes();
        // In the order in which the stub measures them.
        let sections =
            [(".linux", kernel), (".cmdline", COMMAND_LINE.as_bytes()), (".initrd", &initrd)];
        let bytes = stub.with_sections(&sections).ok_or(ImageError::DoesNotFit)?;
        let image = EfiProgram::parse(&bytes).ok_or(ImageError::DoesNotFit)?;
        let events = BootEvents {
            partition_table: None,
            first_program: image.authenticode(),
            later_programs: vec![linux.authenticode()],
            sections: sections.into_iter().flat_map(measure_section).collect(),
            command_line: sha384(COMMAND_LINE.encode_utf16().chain([0]).map(u16::to_le_bytes)),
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
    match stub.section(".linux") {
        Some(_) => Err(ImageError::StubIsAnImage),
        None => Ok(stub),
    }
}

fn measure_section((name, contents): (&str, &[u8])) -> [Sha384; 2] {
    [sha384([name, "\0"]), sha384([contents])]
}
