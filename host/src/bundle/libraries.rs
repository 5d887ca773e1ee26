//! The shared libraries of a bundle.

pub use donjon_libraries::{Dynamic, LOADER, Libraries};

use super::{Source, Sources};
use crate::Error;

pub fn put_libraries(libraries: &Libraries, sources: &mut Sources) {
    let files =
        libraries.paths().map(|(name, it)| (format!("lib/{name}"), Source::File(it.into())));
    sources.extend(files);
}

impl From<donjon_libraries::Error> for Error {
    fn from(error: donjon_libraries::Error) -> Self {
        match error {
            donjon_libraries::Error::File(error) => Self::File(error),
            donjon_libraries::Error::Unusable(why) => Self::Unusable(why),
        }
    }
}
