//! Finds the shared libraries that a program needs, without running any of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use donjon_home::At;
use donjon_protocol::text::Escaped;
use elf::endian::LittleEndian;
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
        let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
        let strings = elf.section_data_as_strtab(&strings).ok()?;
        let mut dynamic = Self::default();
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
        Some(dynamic)
    }
}
