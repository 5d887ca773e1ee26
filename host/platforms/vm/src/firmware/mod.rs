//! OVMF's file, and the table at its end that tells a hypervisor how to load it.

mod snp;
mod tdx;
mod vmsa;

use uuid::{Uuid, uuid};

pub use self::snp::{KernelHashes, SnpFirmware, SnpSection, SnpSectionKind};
pub use self::vmsa::Vcpus;

const PAGE: usize = 4096;
/// The firmware is loaded so that it ends here, where the processor starts.
const FIRMWARE_END: u64 = 1 << 32;
const MAX_SIZE: usize = 16 << 20;
/// Bounds the hashing that a file's sections can ask for. OVMF's own need a few megabytes.
const MAX_MEASURED_MEMORY: u64 = 256 << 20;
/// The reset vector lies between the table and the end of the file.
const RESET_VECTOR_SIZE: usize = 32;
const TABLE: Uuid = uuid!("96b582de-1fb2-45f7-baea-a366c55a082d");

/// A build of OVMF. Its tables do not show whether it is sound, so its owner has to know that:
///
/// - For TDX, it measures what it boots, which takes `CC_MEASUREMENT_ENABLE`. Debian 12's does not.
/// - For TDX, it has no TPM driver, as IntelTdxX64 has none. Linux measures its command line into a
///   TPM if the host offers one, and then not into RTMR2.
/// - For a boot from a disk, it has no legacy loader, which starts a host's kernel unmeasured.
/// - For SEV-SNP, it starts no file whose hash it has not checked. From edk2-stable202502 on,
///   AmdSevX64 starts the file that QEMU gets as `-shim`.
pub struct Firmware<'a> {
    bytes: &'a [u8],
    entries: Vec<(Uuid, &'a [u8])>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FirmwareError {
    #[error("the firmware is larger than {} MB; is this the right file?", MAX_SIZE >> 20)]
    TooLarge,
    #[error("the firmware is not OVMF, or is cut short; name the file that QEMU gets as -bios")]
    NotOvmf,
    #[error("the firmware's table for {0} is damaged; copy the file again, whole")]
    Damaged(&'static str),
    #[error("the firmware was built without {0}; use a build of OVMF that has it")]
    Lacks(&'static str),
    #[error(
        "the firmware is only a part of OVMF, such as OVMF_CODE.fd; name the whole, which QEMU \
         gets as -bios"
    )]
    Partial,
    #[error(
        "the firmware checks no kernel hashes, so a host could boot any kernel under the same \
         measurement; use a build of OVMF's AmdSevX64 that starts no unhashed file, not even -shim"
    )]
    NoKernelHashes,
}

impl<'a> Firmware<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FirmwareError> {
        if bytes.len() > MAX_SIZE {
            return Err(FirmwareError::TooLarge);
        }
        let entries = read_table(bytes).filter(|_| bytes.len().is_multiple_of(PAGE));
        Ok(Self { bytes, entries: entries.ok_or(FirmwareError::NotOvmf)? })
    }

    /// The number with which the table's entry of this name begins.
    fn entry(&self, name: Uuid) -> Option<u32> {
        let (_, contents) = self.entries.iter().find(|(id, _)| *id == name)?;
        Some(u32::from_le_bytes(*contents.first_chunk()?))
    }

    /// The sections that a descriptor lists, each as `N` numbers. TDX's and SEV-SNP's descriptors
    /// have the same header: a mark, a length, a version and a count.
    fn sections<const N: usize>(&self, from_end: u32, mark: [u8; 4]) -> Option<Vec<[u32; N]>> {
        let descriptor = &self.bytes[self.bytes.len().checked_sub(from_end as usize)?..];
        let mut numbers = descriptor.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let header: [u32; 4] = take(&mut numbers)?;
        let count = header[3];
        let length = count.checked_mul(size_of::<[u32; N]>() as u32)?.checked_add(16)?;
        if header != [u32::from_le_bytes(mark), length, 1, count] {
            return None;
        }
        (0..count).map(|_| take(&mut numbers)).collect()
    }
}

fn take<const N: usize>(numbers: impl Iterator<Item = u32>) -> Option<[u32; N]> {
    Vec::from_iter(numbers.take(N)).try_into().ok()
}

/// The table is read backwards. It is itself one entry, which holds the others.
fn read_table(bytes: &[u8]) -> Option<Vec<(Uuid, &[u8])>> {
    let mut rest = &bytes[..bytes.len().checked_sub(RESET_VECTOR_SIZE)?];
    let (_, mut table) = take_last_entry(&mut rest).filter(|(name, _)| *name == TABLE)?;
    let mut entries = Vec::new();
    while !table.is_empty() {
        entries.push(take_last_entry(&mut table)?);
    }
    Some(entries)
}

/// An entry is its contents, then its whole length, then its name.
fn take_last_entry<'a>(bytes: &mut &'a [u8]) -> Option<(Uuid, &'a [u8])> {
    let (rest, name) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let start = bytes.len().checked_sub(u16::from_le_bytes(*length).into())?;
    let contents;
    (*bytes, contents) = rest.split_at_checked(start)?;
    Some((Uuid::from_bytes_le(*name), contents))
}

/// Whether each of these areas, given as an address and a size, is whole pages, and all together
/// are few enough to hash.
fn are_measurable(areas: impl IntoIterator<Item = (u64, u64)>) -> bool {
    let add = |total: u64, (address, size): (u64, u64)| {
        let is_aligned = (address | size).is_multiple_of(PAGE as u64);
        address.checked_add(size).and(total.checked_add(size)).filter(|_| is_aligned)
    };
    areas.into_iter().try_fold(0, add).is_some_and(|total| total <= MAX_MEASURED_MEMORY)
}
