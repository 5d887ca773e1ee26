//! Finds the shared libraries that a program needs, without running any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use donjon_home::At;
use donjon_protocol::text::Escaped;
use elf::endian::LittleEndian;
use elf::gnu_symver::VerNeedIterator;
use elf::string_table::StringTable;
use elf::{ElfStream, abi};

use super::{Source, Sources};
use crate::{Error, Result};

pub const LOADER: &str = "ld-linux-x86-64.so.2";
const SYSTEM_FOLDERS: [&str; 5] = [
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

/// One library of each name, for the whole enclave.
#[derive(Clone, Default)]
pub struct Libraries {
    /// Searched before all others.
    pub preferred: Vec<PathBuf>,
    found: BTreeMap<String, PathBuf>,
}

#[derive(Default)]
pub struct Dynamic {
    pub needed: Vec<String>,
    search: Vec<String>,
    /// The symbol versions that it needs, each with its library.
    versions: Vec<(String, String)>,
    /// Its dynamic strings, among which are the versions that it defines.
    strings: Vec<u8>,
}

impl Libraries {
    pub fn add_needs_of(&mut self, path: &Path) -> Result<()> {
        let dynamic = Dynamic::read(File::open(path).at("read", path)?, &path.to_string_lossy())?;
        let real = path.canonicalize().at("read", path)?;
        let origin = real.parent().unwrap_or(&real).to_string_lossy().into_owned();
        let expand =
            |folder: &String| folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
        let own: Vec<_> = dynamic.search.iter().map(expand).map(PathBuf::from).collect();
        dynamic.needed.iter().try_for_each(|name| self.add(name, &own, &path.to_string_lossy()))
    }

    pub fn add(&mut self, name: &str, own_folders: &[PathBuf], needed_by: &str) -> Result<()> {
        if self.found.contains_key(name) {
            return Ok(());
        }
        let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = (self.preferred.iter().chain(own_folders).cloned())
            .chain(std::env::split_paths(&variable).filter(|folder| folder.is_absolute()))
            .chain(SYSTEM_FOLDERS.map(PathBuf::from));
        let path = folders.map(|folder| folder.join(name)).find(|path| path.is_file());
        let path = path.filter(|_| !name.contains('/')).ok_or_else(|| {
            Error::Unusable(format!(
                "{} needs {}, which is not on this machine; install it, or add its folder to \
                 LD_LIBRARY_PATH",
                Escaped(needed_by),
                Escaped(name)
            ))
        })?;
        self.found.insert(name.into(), path.clone());
        self.add_needs_of(&path)
    }

    /// Fails if a library that was found is older than the one that `object` was built with.
    pub fn check_versions(&self, object: &Dynamic, name: &str) -> Result<()> {
        for (library, path) in self.found.iter().filter(|(it, _)| object.needed.contains(it)) {
            let strings = Dynamic::read(File::open(path).at("read", path)?, library)?.strings;
            let defined: BTreeSet<_> = strings.split(|byte| *byte == 0).collect();
            let mut wanted = object.versions.iter().filter(|(of, _)| of == library);
            if let Some((_, version)) = wanted.find(|(_, it)| !defined.contains(it.as_bytes())) {
                return Err(Error::Unusable(format!(
                    "{} needs {}, which {} lacks; put the `erl` that built it on PATH, or the \
                     folder of a newer library in LD_LIBRARY_PATH",
                    Escaped(name),
                    Escaped(version),
                    path.display()
                )));
            }
        }
        Ok(())
    }

    pub fn paths(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        self.found.iter()
    }

    pub fn put_into(&self, sources: &mut Sources) {
        let files =
            self.paths().map(|(name, path)| (format!("lib/{name}"), Source::File(path.clone())));
        sources.extend(files);
    }
}

impl Dynamic {
    pub fn read(file: impl Read + Seek, name: &str) -> Result<Self> {
        let parsed = ElfStream::<LittleEndian, _>::open_stream(io::BufReader::new(file));
        match parsed.ok().filter(|elf| elf.ehdr.e_machine == abi::EM_X86_64).and_then(Self::of) {
            Some(dynamic) => Ok(dynamic),
            None => Err(Error::Unusable(format!(
                "{} is not built for Linux on x86-64; build it there",
                Escaped(name)
            ))),
        }
    }

    fn of(mut elf: ElfStream<LittleEndian, impl Read + Seek>) -> Option<Self> {
        let sections = elf.section_headers();
        let Some(section) = sections.iter().find(|it| it.sh_type == abi::SHT_DYNAMIC) else {
            return Some(Self::default());
        };
        let strings = *sections.get(section.sh_link as usize)?;
        let versions = sections.iter().find(|it| it.sh_type == abi::SHT_GNU_VERNEED).copied();
        let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
        let bytes = elf.section_data(&strings).ok()?.0.to_vec();
        let (strings, class) = (StringTable::new(&bytes), elf.ehdr.class);
        let mut dynamic = Self::default();
        if let Some(section) = versions {
            let (count, data) = (section.sh_info.into(), elf.section_data(&section).ok()?.0);
            let text = |offset: u32| strings.get(offset as usize).ok().map(String::from);
            for (library, versions) in VerNeedIterator::new(LittleEndian, class, count, 0, data) {
                dynamic
                    .versions
                    .extend(versions.flat_map(|it| text(library.vn_file).zip(text(it.vna_name))));
            }
        }
        for entry in entries {
            let text = || strings.get(entry.d_val() as usize).ok();
            match entry.d_tag {
                abi::DT_NEEDED => dynamic.needed.push(text()?.into()),
                abi::DT_RPATH | abi::DT_RUNPATH => {
                    dynamic.search.extend(text()?.split(':').map(Into::into))
                }
                _ => {}
            }
        }
        Some(Self { strings: bytes, ..dynamic })
    }
}
