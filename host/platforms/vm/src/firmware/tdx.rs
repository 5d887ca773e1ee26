//! MRTD: what the TDX module measures while the hypervisor loads the firmware.

use aws_lc_rs::digest::{Context, SHA384};
use uuid::{Uuid, uuid};

use super::{FIRMWARE_END, Firmware, FirmwareError, PAGE, are_measurable};
use crate::hash::{Sha384, finish};

const TDX: &str = "TDX";
const DESCRIPTOR: Uuid = uuid!("e47a6535-984a-4798-865e-4685a7bf8ec2");
/// A section with this attribute has its contents measured, and not only its addresses.
const MR_EXTEND: u32 = 1;
/// A section with this attribute is added after the measurement is final.
const PAGE_AUG: u32 = 2;
/// How much one TDH.MR.EXTEND measures.
const CHUNK: usize = 256;

struct TdxSection {
    file_offset: usize,
    file_size: usize,
    address: u64,
    size: u64,
    attributes: u32,
}

impl From<[u32; 8]> for TdxSection {
    fn from(numbers: [u32; 8]) -> Self {
        let wide = |low: usize| u64::from(numbers[low + 1]) << 32 | u64::from(numbers[low]);
        let [file_offset, file_size, .., _kind, attributes] = numbers;
        let (file_offset, file_size) = (file_offset as usize, file_size as usize);
        Self { file_offset, file_size, address: wide(2), size: wide(4), attributes }
    }
}

impl Firmware<'_> {
    /// The MRTD of a guest that Linux's KVM launches, which measures each page as it adds it.
    /// Hypervisors that add all of a section's pages first give another value.
    pub fn mrtd(&self) -> Result<Sha384, FirmwareError> {
        let descriptor = self.entry(DESCRIPTOR).ok_or(FirmwareError::Lacks(TDX))?;
        let sections = self.sections(descriptor, *b"TDVF").ok_or(FirmwareError::Damaged(TDX))?;
        let mut sections = Vec::from_iter(sections.into_iter().map(TdxSection::from));
        sections.retain(|it| it.attributes & PAGE_AUG == 0);
        let is_first_code = |it: &TdxSection| {
            it.attributes & MR_EXTEND != 0 && it.size != 0 && it.address + it.size == FIRMWARE_END
        };
        if !are_measurable(sections.iter().map(|it| (it.address, it.size)))
            || !sections.iter().any(is_first_code)
        {
            return Err(FirmwareError::Damaged(TDX));
        }
        let mut calls = Context::new(&SHA384);
        for section in &sections {
            let contents = self.measured_contents(section)?;
            let mut pages = contents.chunks(PAGE);
            for page in (section.address..section.address + section.size).step_by(PAGE) {
                calls.update(&call("MEM.PAGE.ADD", page));
                for (index, chunk) in pages.next().unwrap_or_default().chunks(CHUNK).enumerate() {
                    calls.update(&call("MR.EXTEND", page + (index * CHUNK) as u64));
                    calls.update(chunk);
                }
            }
        }
        Ok(finish(calls))
    }

    fn measured_contents(&self, section: &TdxSection) -> Result<&[u8], FirmwareError> {
        let in_file = self.bytes.get(section.file_offset..section.file_offset + section.file_size);
        let in_file = in_file.ok_or(FirmwareError::Partial)?;
        match section.attributes & MR_EXTEND {
            0 => Ok(&[]),
            _ if in_file.len() as u64 == section.size => Ok(in_file),
            _ => Err(FirmwareError::Damaged(TDX)),
        }
    }
}

/// How the TDX module notes one of the hypervisor's calls in the measurement.
fn call(name: &str, address: u64) -> [u8; 128] {
    let mut block = [0; 128];
    block[..name.len()].copy_from_slice(name.as_bytes());
    block[16..24].copy_from_slice(&address.to_le_bytes());
    block
}
