//! What the next bundle of an enclave takes over from its last, whose sources may be gone.

use std::fs::{self, File};
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::Result;
use donjon_elf_deps::Dynamic;
use donjon_host::bundle::{FileSource, Tree};
use donjon_local_files::At;

use super::BundleFiles;
use super::CA_BUNDLE;
use super::programs::{is_elf, place_of};

pub fn certificate_authorities(tree: &Tree) -> Option<PathBuf> {
    Some(tree.root().join(CA_BUNDLE)).filter(|path| path.exists())
}

impl BundleFiles {
    /// Begins with all the files of `tree`, but for the libraries that are preferred already.
    pub fn keep_all(&mut self, tree: &Tree) -> Result<()> {
        for place in tree.files()?.into_keys() {
            let name = place.strip_prefix("lib/");
            let folders = self.libraries.preferred.iter();
            let preferred = folders.filter_map(|it| Some(it.join(name?))).find(|it| it.is_file());
            let path = preferred.unwrap_or_else(|| tree.root().join(&place));
            self.sources.insert(place, FileSource::File(path));
        }
        if self.sources.contains_key(CA_BUNDLE) {
            self.add_certificate_authorities();
        }
        self.libraries.preferred.push(tree.root().join("lib"));
        self.is_kept = true;
        Ok(())
    }

    /// Adds the programs that `--with` once named, as `tree` has them.
    pub fn keep_programs(&mut self, tree: &Tree, paths: &[PathBuf]) -> Result<()> {
        let copy_of = |path: &PathBuf| tree.root().join(place_of(path));
        let is_same = |path: &PathBuf| fs::read(path).ok() == fs::read(copy_of(path)).ok();
        // The originals are better where they are unchanged, for the modules that their libraries
        // load are found beside them.
        if paths.iter().all(is_same) {
            return self.add_programs(paths);
        }
        self.libraries.preferred.push(tree.root().join("lib"));
        self.add_programs(&Vec::from_iter(paths.iter().map(copy_of)))
    }

    /// After [`BundleFiles::keep_all`]: puts `new` in the place of the programs `old`.
    pub fn replace_programs(&mut self, old: &[PathBuf], new: &[PathBuf]) -> Result<()> {
        old.iter().try_for_each(|path| self.remove_program(path))?;
        self.add_programs(new)?;
        let mut programs = new.iter().filter(|path| is_elf(path));
        programs
            .try_for_each(|path| self.check_libraries_for(path, &FileSource::File(path.clone())))
    }

    /// Fails if the libraries are too old for a new ELF file, which is shown as `name`.
    pub fn check_libraries_for(&self, name: &Path, source: &FileSource) -> Result<()> {
        let name = name.to_string_lossy();
        let object = match source {
            FileSource::File(path) if is_elf(path) => {
                Dynamic::read(File::open(path).at("read", path)?, &name)?
            }
            FileSource::Carried(_, bytes) => Dynamic::read(Cursor::new(bytes), &name)?,
            _ => return Ok(()),
        };
        self.libraries.check_versions(&object, &name).map_err(|_| {
            anyhow::Error::msg(format!(
                "{name} needs newer system libraries than the enclave has; add --refresh"
            ))
        })
    }
}
