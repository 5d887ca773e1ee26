//! A shared library, and the libraries that travel with it.

use std::io::Cursor;
use std::path::Path;

use donjon_elf_deps::{Dynamic, Libraries};
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::{Area, NEEDED};
use donjon_session::{Error, Result};

use super::{Workload, name_of, read};

impl Workload {
    /// For a native enclave. Nothing may take more than `limit` bytes.
    pub fn add_library(&mut self, path: &Path, limit: u64) -> Result<()> {
        let (bytes, shown) = (read(path, limit)?, path.to_string_lossy());
        let dynamic = Dynamic::read(Cursor::new(&bytes), &shown).map_err(as_own)?;
        let unusable = |why: &str| Err(Error::Input(format!("{} {why}", Escaped(&shown))));
        if !dynamic.is_library {
            return unusable("is not a shared library; build it with `-shared -fPIC`");
        }
        // The linker may store `main` as the tail of a longer name in the string table.
        let is_entry_point =
            |it: &[u8]| it.ends_with(b"main") || it.starts_with(b"donjon_function_");
        if !dynamic.strings().any(is_entry_point) {
            return unusable(
                "declares no function with DONJON_FUNCTION and has no `main`; if another library \
                 needs it, give only that one, and it travels along",
            );
        }
        self.insert(Area::Code, &name_of(path), bytes)?;
        self.add_needs_of(path, limit)
    }

    /// Adds the libraries that the one at `path` needs, but for those that the enclave has.
    pub fn add_needs_of(&mut self, path: &Path, limit: u64) -> Result<()> {
        Libraries::travelling_with(path).map_err(as_own)?.paths().try_for_each(|(name, path)| {
            self.insert(Area::Code, &format!("{NEEDED}{name}"), read(path, limit)?)
        })
    }
}

fn as_own(error: donjon_elf_deps::Error) -> Error {
    match error {
        donjon_elf_deps::Error::File(error) => Error::File(error),
        donjon_elf_deps::Error::Unusable(why) => Error::Input(why),
    }
}
