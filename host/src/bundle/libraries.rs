//! The shared libraries of a bundle.

pub use donjon_libraries::{Dynamic, LOADER, Libraries};

use crate::Error;

impl From<donjon_libraries::Error> for Error {
    fn from(error: donjon_libraries::Error) -> Self {
        match error {
            donjon_libraries::Error::File(error) => Self::File(error),
            donjon_libraries::Error::Unusable(why) => Self::Unusable(why),
        }
    }
}
