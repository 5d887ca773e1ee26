//! What an ELF file asks of the loader.

use std::io::{self, Read, Seek};

use donjon_protocol::text::Escaped;
use elf::endian::{AnyEndian, EndianParse};
use elf::file::Class;
use elf::gnu_symver::VerNeedIterator;
use elf::string_table::StringTable;
use elf::{ElfStream, abi};

use crate::{Error, Result};

pub const ELF_MAGIC: &[u8] = b"\x7fELF";
/// The most bytes of names that are read from one file, which is far more than any linker writes.
/// Entries may share a name, so without a limit a small file could name gigabytes.
const MAX_NAMES: usize = 1 << 20;

#[derive(Default)]
pub struct Dynamic {
    pub needed: Vec<String>,
    /// False for a program, and for an object that has yet to be linked.
    pub is_library: bool,
    pub(crate) search: Vec<String>,
    /// The symbol versions that it needs, each with its library.
    pub(crate) versions: Vec<(String, String)>,
    strings: Vec<u8>,
}

impl Dynamic {
    pub fn read(mut file: impl Read + Seek, name: &str) -> Result<Self> {
        let unusable = |what: &str| {
            Error::Unusable(format!(
                "{} is not built for Linux on x86-64: it is {what}; build it there",
                Escaped(name)
            ))
        };
        let mut start = Vec::with_capacity(20);
        let _ = file.by_ref().take(20).read_to_end(&mut start);
        if let Some(what) = foreign(&start) {
            return Err(unusable(&what));
        }
        let length = file.seek(io::SeekFrom::End(0)).unwrap_or(0);
        let elf = ElfStream::<AnyEndian, _>::open_stream(file).ok();
        // The loader would map the missing part of a segment, and crash when it is used.
        let is_whole = |elf: &ElfStream<_, _>| {
            elf.segments().iter().all(|it| it.p_offset.saturating_add(it.p_filesz) <= length)
        };
        elf.filter(is_whole).and_then(Self::of).ok_or_else(|| unusable("damaged or cut short"))
    }

    /// The dynamic string table. It includes the names of the file's symbols, and of the versions
    /// that the file defines.
    pub fn strings(&self) -> impl Iterator<Item = &[u8]> {
        self.strings.split(|byte| *byte == 0)
    }

    fn of(mut elf: ElfStream<AnyEndian, impl Read + Seek>) -> Option<Self> {
        let mut dynamic = Self { is_library: elf.ehdr.e_type == abi::ET_DYN, ..Self::default() };
        let sections = elf.section_headers();
        let Some(section) = sections.iter().find(|it| it.sh_type == abi::SHT_DYNAMIC) else {
            return Some(dynamic);
        };
        let strings = *sections.get(section.sh_link as usize)?;
        let versions = sections.iter().find(|it| it.sh_type == abi::SHT_GNU_VERNEED).copied();
        let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
        let bytes = elf.section_data(&strings).ok()?.0.to_vec();
        let (strings, order) = (StringTable::new(&bytes), elf.ehdr.endianness);
        let mut room = MAX_NAMES;
        let mut text = |offset: u64| {
            let name = strings.get(offset as usize).ok()?;
            room = room.checked_sub(size_of::<String>() + name.len())?;
            Some(name.to_owned())
        };
        if let Some(section) = versions {
            let (count, data) = (section.sh_info.into(), elf.section_data(&section).ok()?.0);
            for (library, versions) in VerNeedIterator::new(order, Class::ELF64, count, 0, data) {
                for it in versions {
                    dynamic
                        .versions
                        .push((text(library.vn_file.into())?, text(it.vna_name.into())?));
                }
            }
        }
        for entry in entries {
            match entry.d_tag {
                abi::DT_NEEDED => dynamic.needed.push(text(entry.d_val())?),
                abi::DT_RPATH | abi::DT_RUNPATH => {
                    dynamic.search.extend(text(entry.d_val())?.split(':').map(Into::into))
                }
                abi::DT_FLAGS_1 => dynamic.is_library &= entry.d_val() as i64 & abi::DF_1_PIE == 0,
                _ => {}
            }
        }
        Some(Self { strings: bytes, ..dynamic })
    }
}

/// Describes the kind of file that begins with these bytes, or gives `None` if it may be for
/// x86-64.
fn foreign(start: &[u8]) -> Option<String> {
    let what = match start {
        [] => "empty",
        [b'M', b'Z', ..] => "for Windows",
        [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, ..] => "for macOS",
        [0x7f, b'E', b'L', b'F', class, order, ..] => {
            let order = AnyEndian::from_ei_data(*order).ok()?;
            match order.parse_u16_at(&mut 18, start).ok()? {
                abi::EM_X86_64 if *class == abi::ELFCLASS64 => return None,
                abi::EM_X86_64 => "for x32",
                abi::EM_386 => "for 32-bit x86 (i386)",
                abi::EM_AARCH64 => "for AArch64 (aarch64, arm64)",
                abi::EM_ARM => "for 32-bit ARM",
                abi::EM_RISCV => "for RISC-V",
                abi::EM_PPC64 => "for 64-bit PowerPC",
                abi::EM_S390 => "for IBM Z (s390x)",
                other => return Some(format!("for the machine that ELF numbers {other}")),
            }
        }
        _ => "not an ELF file",
    };
    Some(what.into())
}
