//! The shared libraries of a bundle.

pub use donjon_elf_deps::{LOADER, Libraries};

use crate::Error;

impl From<donjon_elf_deps::Error> for Error {
    fn from(error: donjon_elf_deps::Error) -> Self {
        match error {
            donjon_elf_deps::Error::File(error) => Self::File(error),
            donjon_elf_deps::Error::Unusable(why) => Self::Unusable(why),
        }
    }
}
