//! Where entries are kept: a map with compare-and-swap, whose writes last once they have returned.

mod etcd;
mod folder;

use donjon_protocol::fault::Fault;

pub use self::etcd::{EtcdOptions, EtcdStorage};
pub use self::folder::FolderStorage;

/// An entry that is not there has no bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Versioned {
    pub version: u64,
    pub bytes: Vec<u8>,
}

pub trait Storage: Send + Sync {
    /// Sees every write that has returned.
    fn get(&self, id: &str) -> Result<Versioned, Fault>;
    /// Gives the new version, or `None` if the entry no longer has `version`. After an error, the
    /// write may or may not have been made.
    fn swap(&self, id: &str, version: u64, bytes: &[u8]) -> Result<Option<u64>, Fault>;
    fn erase(&self, id: &str) -> Result<(), Fault>;
}
