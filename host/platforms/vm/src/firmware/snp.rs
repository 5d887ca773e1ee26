//! The SEV-SNP launch digest: what AMD's processor measures while QEMU sets a guest up.

use uuid::{Uuid, uuid};

use super::vmsa::{FIRST_VCPU_START, Vcpus};
use super::{FIRMWARE_END, Firmware, FirmwareError, PAGE, are_measurable};
use crate::hash::{Sha384, sha384};

const SNP: &str = "SEV-SNP";
const DESCRIPTOR: Uuid = uuid!("dc886566-984a-4798-a75e-5585a7bf67cc");
const RESET_BLOCK: Uuid = uuid!("00f771de-1a7e-4fcb-890e-68c77e2fb44e");
const HASH_TABLE_ADDRESS: Uuid = uuid!("7255371f-3a3b-4b04-927b-1da6efa8d454");

const HASH_TABLE: Uuid = uuid!("9438d606-4f22-4cc9-b479-a793d411fd21");
const COMMAND_LINE_HASH: Uuid = uuid!("97d02dd8-bd20-4c94-aa78-e7714d36ab2a");
const INITRD_HASH: Uuid = uuid!("44baf731-3a2f-4bd7-9af1-41e29169781d");
const KERNEL_HASH: Uuid = uuid!("4de79437-abd2-427f-b835-d5b172d2045b");
/// The table and each of its entries begin with a name and a length.
const HASH_ENTRY_SIZE: u16 = 18 + 32;
const HASH_TABLE_SIZE: u16 = 18 + 3 * HASH_ENTRY_SIZE;

/// A vCPU's registers are in no page of the guest, and are measured under this address.
const VMSA_ADDRESS: u64 = 0xffff_ffff_f000;

/// The SHA-256 hashes that QEMU passes under `kernel-hashes=on`. They are in the launch digest, and
/// the firmware compares them with what it is given to boot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelHashes {
    pub kernel: [u8; 32],
    pub initrd: [u8; 32],
    /// With its closing NUL.
    pub command_line: [u8; 32],
}

/// All that the launch digest takes from the firmware.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnpFirmware {
    /// The launch digest once the firmware's own pages are measured.
    pub digest: Sha384,
    pub sections: Vec<SnpSection>,
    /// Where the firmware looks for the [`KernelHashes`].
    pub hash_table_address: u32,
    /// Where each vCPU but the first starts.
    pub other_vcpus_start: u32,
}

/// Memory that the firmware wants set up before it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnpSection {
    pub address: u32,
    pub size: u32,
    pub kind: SnpSectionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnpSectionKind {
    Zeros,
    Secrets,
    Cpuid,
    KernelHashes,
}

impl SnpSectionKind {
    /// By the number that OVMF gives it. 4 is an area for an SVSM, which QEMU fills with zeros.
    pub fn from_number(number: u32) -> Option<Self> {
        match number {
            1 | 4 => Some(Self::Zeros),
            2 => Some(Self::Secrets),
            3 => Some(Self::Cpuid),
            16 => Some(Self::KernelHashes),
            _ => None,
        }
    }
}

/// The types of page in AMD's SNP_LAUNCH_UPDATE. Only the first two have their contents measured.
#[derive(Clone, Copy)]
enum LaunchPage<'a> {
    Normal(&'a [u8]),
    Vmsa(&'a [u8]),
    Zero,
    Secrets,
    Cpuid,
}

impl Firmware<'_> {
    pub fn for_snp(&self) -> Result<SnpFirmware, FirmwareError> {
        let required = |name| self.entry(name).ok_or(FirmwareError::Lacks(SNP));
        let section = |[address, size, kind]: [u32; 3]| {
            Some(SnpSection { address, size, kind: SnpSectionKind::from_number(kind)? })
        };
        let sections = self.sections(required(DESCRIPTOR)?, *b"ASEV");
        let sections = sections.and_then(|it| it.into_iter().map(section).collect());
        let addresses = (FIRMWARE_END - self.bytes.len() as u64..).step_by(PAGE);
        let pages = self.bytes.chunks(PAGE).map(LaunchPage::Normal).zip(addresses);
        Ok(SnpFirmware {
            digest: pages.fold([0; 48], measure),
            sections: sections.ok_or(FirmwareError::Damaged(SNP))?,
            hash_table_address: self.entry(HASH_TABLE_ADDRESS).unwrap_or(0),
            other_vcpus_start: required(RESET_BLOCK)?,
        })
    }
}

impl SnpFirmware {
    /// Refuses firmware that has no measured page for the hashes. See [`Firmware`] for what else
    /// the firmware must do.
    pub fn launch_digest(
        &self,
        hashes: &KernelHashes,
        vcpus: &Vcpus,
    ) -> Result<Sha384, FirmwareError> {
        if !are_measurable(self.sections.iter().map(|it| (it.address.into(), it.size.into()))) {
            return Err(FirmwareError::Damaged(SNP));
        }
        let hashes = self.page_of(hashes).ok_or(FirmwareError::NoKernelHashes)?;
        let memory = self.sections.iter().flat_map(|section| {
            let page = match section.kind {
                SnpSectionKind::Zeros => LaunchPage::Zero,
                SnpSectionKind::Secrets => LaunchPage::Secrets,
                SnpSectionKind::Cpuid => LaunchPage::Cpuid,
                SnpSectionKind::KernelHashes => LaunchPage::Normal(&hashes),
            };
            let start = u64::from(section.address);
            (start..start + u64::from(section.size)).step_by(PAGE).map(move |it| (page, it))
        });
        let (first, other) = (vcpus.vmsa(FIRST_VCPU_START), vcpus.vmsa(self.other_vcpus_start));
        let registers = (0..vcpus.count.get()).map(|index| {
            (LaunchPage::Vmsa(if index == 0 { &first } else { &other }), VMSA_ADDRESS)
        });
        Ok(memory.chain(registers).fold(self.digest, measure))
    }

    /// The page in which QEMU hands over the hashes. Gives `None` unless the firmware reads them
    /// from the one page that is measured for that purpose.
    fn page_of(&self, hashes: &KernelHashes) -> Option<[u8; PAGE]> {
        let mut pages = self.sections.iter().filter(|it| it.kind == SnpSectionKind::KernelHashes);
        let section = pages.next().filter(|it| it.size as usize == PAGE && it.address != 0)?;
        let offset = self.hash_table_address.checked_sub(section.address)? as usize;

        let header =
            |name: Uuid, size: u16| [&name.to_bytes_le()[..], &size.to_le_bytes()].concat();
        let entry = |name, hash: &[u8]| [&header(name, HASH_ENTRY_SIZE), hash].concat();
        let table = [
            header(HASH_TABLE, HASH_TABLE_SIZE),
            entry(COMMAND_LINE_HASH, &hashes.command_line),
            entry(INITRD_HASH, &hashes.initrd),
            entry(KERNEL_HASH, &hashes.kernel),
        ];
        let mut page = [0; PAGE];
        let place = page.get_mut(offset..offset + usize::from(HASH_TABLE_SIZE))?;
        place.copy_from_slice(&table.concat());
        pages.next().is_none().then_some(page)
    }
}

/// Hashes AMD's PAGE_INFO structure, which begins with the digest so far.
fn measure(digest: Sha384, (page, address): (LaunchPage, u64)) -> Sha384 {
    const LENGTH: u16 = 0x70;
    let (page_type, contents) = match page {
        LaunchPage::Normal(contents) => (1, sha384([contents])),
        LaunchPage::Vmsa(contents) => (2, sha384([contents])),
        LaunchPage::Zero => (3, [0; 48]),
        LaunchPage::Secrets => (5, [0; 48]),
        LaunchPage::Cpuid => (6, [0; 48]),
    };
    // The zeros say that the page is not part of a migration image, and is for VMPL 0 alone.
    let attributes = [page_type, 0, 0, 0, 0, 0];
    sha384([&digest[..], &contents, &LENGTH.to_le_bytes(), &attributes, &address.to_le_bytes()])
}
