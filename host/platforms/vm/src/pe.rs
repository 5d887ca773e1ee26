//! EFI programs, which are PE files: their hash as firmware computes it, and adding sections.

use std::mem::{offset_of, size_of};
use std::ops::Range;

use object::pe::{
    IMAGE_DIRECTORY_ENTRY_SECURITY, IMAGE_FILE_MACHINE_AMD64, IMAGE_SCN_CNT_INITIALIZED_DATA,
    IMAGE_SCN_MEM_READ, IMAGE_SUBSYSTEM_EFI_APPLICATION, ImageDataDirectory, ImageDosHeader,
    ImageNtHeaders64, ImageOptionalHeader64, ImageSectionHeader,
};
use object::read::pe::{ImageNtHeaders, SectionTable};
use object::{LittleEndian as LE, U32, pod};

use crate::hash::{Sha384, sha384};

/// New sections start on a page, which suits every alignment that an EFI program has.
const PAGE: usize = 4096;
const CHECKSUM: usize =
    offset_of!(ImageNtHeaders64, optional_header) + offset_of!(ImageOptionalHeader64, check_sum);
const SIGNATURE_ENTRY: usize = size_of::<ImageNtHeaders64>()
    + IMAGE_DIRECTORY_ENTRY_SECURITY * size_of::<ImageDataDirectory>();

/// An EFI program for x86-64, all of whose parts lie within its file.
pub struct EfiProgram<'a> {
    bytes: &'a [u8],
    headers: &'a ImageNtHeaders64,
    headers_offset: usize,
    sections: SectionTable<'a>,
    section_table: Range<usize>,
    /// Where the headers and the sections are in the file, in the file's order.
    parts: Vec<Range<usize>>,
    /// Where the signatures begin, or the length of a file that has none.
    unsigned_end: usize,
}

impl<'a> EfiProgram<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut offset = ImageDosHeader::parse(bytes).ok()?.nt_headers_offset().into();
        let headers_offset = offset as usize;
        let (headers, directories) = ImageNtHeaders64::parse(bytes, &mut offset).ok()?;
        let sections = headers.sections(bytes, offset).ok()?;
        let table_start = offset as usize;
        let section_table = table_start..table_start + size_of_val(sections.iter().as_slice());
        let signatures = directories.iter().nth(IMAGE_DIRECTORY_ENTRY_SECURITY)?;
        let unsigned_end = bytes.len().checked_sub(signatures.size.get(LE) as usize)?;

        let headers_end = headers.optional_header.size_of_headers.get(LE) as usize;
        let mut parts = Vec::from_iter(sections.iter().map(in_file).filter(|it| !it.is_empty()));
        parts.sort_by_key(|it| it.start);
        parts.insert(0, 0..headers_end);
        let is_sound = headers.file_header.machine.get(LE) == IMAGE_FILE_MACHINE_AMD64
            && headers.optional_header.subsystem.get(LE) == IMAGE_SUBSYSTEM_EFI_APPLICATION
            && headers_offset >= size_of::<ImageDosHeader>()
            && section_table.end <= headers_end
            && parts.is_sorted_by(|one, next| one.end <= next.start)
            && parts.last()?.end <= unsigned_end;
        let program =
            Self { bytes, headers, headers_offset, sections, section_table, parts, unsigned_end };
        is_sound.then_some(program)
    }

    pub fn section(&self, name: &str) -> Option<&'a [u8]> {
        let section = self.sections.iter().find(|it| it.raw_name() == name.as_bytes())?;
        section.pe_data(self.bytes).ok()
    }

    /// The Authenticode hash, which leaves out all that signing a program changes.
    pub fn authenticode(&self) -> Sha384 {
        let checksum = self.headers_offset + CHECKSUM;
        let signature_entry = self.headers_offset + SIGNATURE_ENTRY;
        let headers = [
            0..checksum,
            checksum + size_of::<u32>()..signature_entry,
            signature_entry + size_of::<ImageDataDirectory>()..self.parts[0].end,
        ];
        // Authenticode takes the remainder from the offset that the parts' lengths add up to. That
        // is where the last part ends, unless the file has gaps.
        let rest = self.parts.iter().map(Range::len).sum()..self.unsigned_end;
        let ranges = headers.into_iter().chain(self.parts[1..].iter().cloned()).chain([rest]);
        sha384(ranges.map(|range| &self.bytes[range]))
    }

    /// The program with more read-only sections, and without its symbols and signatures. Gives
    /// `None` if its headers have no room for them, or if it would reach 4 GB.
    pub fn with_sections(&self, sections: &[(&str, &[u8])]) -> Option<Vec<u8>> {
        let optional = &self.headers.optional_header;
        let alignment = optional.file_alignment.get(LE) as usize;
        if !PAGE.is_multiple_of(alignment) {
            return None;
        }
        let field = |number: usize| Some(U32::new(LE, number.try_into().ok()?));
        let mut file = self.bytes[..self.parts.last()?.end].to_vec();
        let mut address = (optional.size_of_image.get(LE) as usize).next_multiple_of(PAGE);
        let mut table = Vec::new();
        for (name, contents) in sections {
            let start = file.len().next_multiple_of(alignment);
            let size = contents.len().next_multiple_of(alignment);
            let mut header = ImageSectionHeader {
                virtual_size: field(contents.len())?,
                virtual_address: field(address)?,
                size_of_raw_data: field(size)?,
                pointer_to_raw_data: field(start)?,
                characteristics: U32::new(LE, IMAGE_SCN_CNT_INITIALIZED_DATA | IMAGE_SCN_MEM_READ),
                ..ImageSectionHeader::default()
            };
            header.name[..name.len()].copy_from_slice(name.as_bytes());
            table.extend(pod::bytes_of(&header));
            file.resize(start, 0);
            file.extend(*contents);
            file.resize(start + size, 0);
            address += contents.len().next_multiple_of(PAGE);
        }
        let room = &mut file[self.section_table.end..self.parts[0].end];
        room.get_mut(..table.len())?.copy_from_slice(&table);

        let mut headers = *self.headers;
        let count = (self.sections.len() + sections.len()).try_into().ok()?;
        headers.file_header.number_of_sections.set(LE, count);
        headers.file_header.pointer_to_symbol_table.set(LE, 0);
        headers.file_header.number_of_symbols.set(LE, 0);
        headers.optional_header.size_of_image = field(address)?;
        headers.optional_header.check_sum.set(LE, 0);
        let start = &mut file[self.headers_offset..];
        start[..size_of_val(&headers)].copy_from_slice(pod::bytes_of(&headers));
        start[SIGNATURE_ENTRY..][..size_of::<ImageDataDirectory>()].fill(0);
        Some(file)
    }
}

fn in_file(section: &ImageSectionHeader) -> Range<usize> {
    let start = section.pointer_to_raw_data.get(LE) as usize;
    start..start + section.size_of_raw_data.get(LE) as usize
}
