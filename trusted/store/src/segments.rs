//! The data folder's segments. The store reads and writes their files, but does not seal them. The
//! tree does, with keys that it keeps in one of the store's journals.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use donjon_platforms::LauncherLink;
use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::crypto::Nonce;
use donjon_protocol::fault::Fault;
use donjon_tree::{Disk, JOURNAL, SEGMENT_PREFIX, SealedTree};

use crate::holds::Holds;
use crate::{Store, disk};

pub struct SegmentFiles {
    host: Arc<LauncherLink>,
    epoch: Nonce,
    holds: Arc<Holds>,
}

impl Store {
    pub fn segment_files(&self) -> Arc<SegmentFiles> {
        let derived = self.key.derive("donjon segment epoch 1", &());
        let epoch = Nonce(*derived.0.first_chunk().expect("a key is longer"));
        Arc::new(SegmentFiles { host: self.host.clone(), epoch, holds: self.holds.clone() })
    }

    /// Replays the tree's journal, and writes nothing. Also returns the files that are named like
    /// segments, but that the tree does not use.
    pub fn open_tree(
        &self,
        files: &Arc<SegmentFiles>,
        cache: usize,
    ) -> Result<(SealedTree, BTreeSet<String>), Fault> {
        let (mut tree, mut others) = (SealedTree::new(files.clone(), cache), files.list()?);
        tree.replay(self.read(JOURNAL), &mut others)?;
        Ok((tree, others))
    }
}

impl SegmentFiles {
    pub fn list(&self) -> Result<BTreeSet<String>, Fault> {
        let is_segment = |file: &String| file.starts_with(SEGMENT_PREFIX);
        Ok(disk::list(&self.host)?.into_iter().filter(is_segment).collect())
    }

    /// The file must exist. The bytes are safe after [`SegmentFiles::set_length`].
    pub fn write(&self, file: &str, offset: u64, bytes: &[u8]) -> Result<(), Fault> {
        match self.host.borrowed_file(file) {
            Some(file) => file.write_all_at(bytes, offset).map_err(disk::unwritable),
            None => {
                let (file, bytes) = (file.into(), bytes.to_vec().into());
                disk::change(&self.host, &Ask::Write { file, offset, bytes, sync: false })
            }
        }
    }

    /// Makes the file if need be, and syncs it.
    pub fn set_length(&self, file: &str, length: u64) -> Result<(), Fault> {
        disk::change(&self.host, &Ask::Truncate { file: file.into(), length })
    }

    /// Shortens a large file, as one step of removing it. Returns false if that fails, or if a
    /// backup still needs the file.
    pub fn shorten(&self, file: &str, length: u64) -> bool {
        !self.holds.is_held(file) && self.set_length(file, length).is_ok()
    }

    /// If it fails, the next boot tries again.
    pub fn remove(&self, file: &str) {
        self.holds.discard(&self.host, file.into());
    }
}

impl Disk for SegmentFiles {
    fn epoch(&self) -> Nonce {
        self.epoch
    }

    fn read(&self, file: &str, offset: u64, length: usize) -> Result<Vec<u8>, Fault> {
        if let Some(borrowed) = self.host.borrowed_file(file) {
            let mut bytes = vec![0; length];
            return match borrowed.read_exact_at(&mut bytes, offset) {
                Ok(()) => Ok(bytes),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(Vec::new()),
                Err(error) => Err(disk::unreadable(file, &error)),
            };
        }
        let ask = Ask::Read { file: file.into(), offset, length: length as u32 };
        match self.host.ask(&ask) {
            Ok(Reply::Bytes(bytes)) => Ok(bytes.into()),
            Ok(_) => Err(Fault::host(format!("the host does not read the sealed file `{file}`"))),
            Err(error) => Err(disk::unreadable(file, &error)),
        }
    }
}
