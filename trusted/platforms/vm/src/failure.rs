//! Why a boot has failed. The host is told, so the words are fixed ones that can carry no secret.

use std::fs::File;
use std::io::Write;
use std::panic::PanicHookInfo;
use std::{fmt, io};

use donjon_protocol::control::GUEST_MARK;

pub const BAD_IMAGE: &str = "the boot image is incomplete; pack it again";
pub const NO_MEMORY: &str = "the boot image did not fit into memory; give the VM more";
pub const NO_BUNDLE: &str =
    "no disk that can be read holds the bundle; attach it by virtio-blk or NVMe";
pub const BAD_BUNDLE: &str =
    "the bundle on the disk is not the one that was measured; give the VM a new copy";
pub const FAILED_BUNDLE: &str = "the disk with the bundle cannot be read";
pub const LARGE_BUNDLE: &str = "the bundle did not fit into memory; give the VM more";
pub const BAD_KERNEL: &str = "the kernel lacks what init needs; pack with Debian's cloud kernel";
pub const BAD_MODULE: &str = "a kernel module did not load; pack with the kernel's own modules";
pub const BAD_CLOCK: &str =
    "the kernel has mistimed the processor; boot again, or give the VM an HPET and an RTC";
pub const NO_REPORTS: &str = "the driver for hardware reports did not start";
pub const NO_EVIDENCE: &str =
    "this VM has neither TDX, SEV-SNP nor a TPM; start it as a confidential VM";
pub const NOT_KVM: &str = "the hypervisor does not show itself as KVM; run the VM under that";
pub const BAD_TPM: &str = "the TPM made no attestation key";
pub const NO_INTERFACE: &str = "the VM has no network interface; give it virtio-net or gVNIC";
pub const NO_LEASE: &str = "no DHCP server gave the VM an address and a router";
pub const BAD_LEASE: &str = "the address from DHCP cannot be used";
pub const NO_LAUNCHER: &str = "the launcher cannot be reached";
pub const NO_PORT: &str = "the port for sessions cannot be opened";
pub const NO_NAME: &str = "an image without a name runs only under a launcher";
pub const NO_DISK: &str = "the VM has no disk for its state; attach a second, blank disk";
pub const SEVERAL_DISKS: &str = "several disks could hold the state; detach all but one of them";
pub const SMALL_DISK: &str = "the disk for the state is too small; attach one of 1 GB or more";
pub const DAMAGED_DISK: &str =
    "the disk with the state is damaged; attach a snapshot of it, or a blank disk and restore";
pub const NEWER_DISK: &str = "a newer Donjon wrote the disk with the state; boot that";
pub const FAILED_DISK: &str = "the disk for the state cannot be read or written";
pub const NO_CORE: &str = "the core did not start; --memory may be too low";

#[derive(Debug)]
pub struct BootFailure {
    words: &'static str,
    errno: Option<i32>,
}

impl BootFailure {
    pub(crate) fn announce(self) {
        write_line(format_args!("{self}"));
    }
}

/// The panic's own message could hold a secret.
pub(crate) fn announce_panic(_: &PanicHookInfo) {
    write_line(format_args!("init has crashed, which is a bug in Donjon"));
}

/// The serial port is used for nothing else, and never read.
fn write_line(line: fmt::Arguments) {
    if let Ok(mut port) = File::options().write(true).open("/dev/ttyS0") {
        let _ = writeln!(port, "\n{GUEST_MARK}{line}");
        let _ = rustix::termios::tcdrain(&port);
    }
}

impl fmt::Display for BootFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the VM cannot boot: {}", self.words)?;
        self.errno.map_or(Ok(()), |errno| write!(f, " (error {errno})"))
    }
}

impl From<&'static str> for BootFailure {
    fn from(words: &'static str) -> Self {
        Self { words, errno: None }
    }
}

pub trait Because<T> {
    /// Keeps nothing of the error but its number.
    fn because(self, words: &'static str) -> Result<T, BootFailure>;
}

impl<T, E: Into<io::Error>> Because<T> for Result<T, E> {
    fn because(self, words: &'static str) -> Result<T, BootFailure> {
        self.map_err(|error| BootFailure { words, errno: error.into().raw_os_error() })
    }
}
