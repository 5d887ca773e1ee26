//! Entries in a folder, a file for each.
//!
//! A file has two slots, which are overwritten in turn. So a change is one write and one sync, as
//! every sync in an enclave waits for it, and a crash tears only a slot that nobody was told of.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use donjon_local_files::{At, FileError};
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{Bytes, Stored, frame, read_frame};
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use super::{Storage, Versioned};

const BLOCK: usize = 4096;
const MAX_FILE: u64 = 2 << 20;

#[derive(Encode, Decode)]
struct EntrySlot(#[n(0)] u64, #[n(1)] Bytes);

impl Stored for EntrySlot {
    const FORMAT: &'static str = "coordinator slot";
}

pub struct FolderStorage {
    folder: PathBuf,
    files: Mutex<BTreeMap<String, Arc<Mutex<EntryFile>>>>,
    /// The folder, which is locked.
    lock: File,
}

#[derive(Default)]
struct EntryFile {
    newest: Versioned,
    /// Zero if the file is to be written whole.
    slot_size: usize,
    /// Open from the first write into a slot on.
    handle: Option<File>,
}

impl FolderStorage {
    pub fn open(folder: PathBuf) -> Result<Self> {
        donjon_local_files::make_folder(&folder)?;
        let lock = File::open(&folder).at("open", &folder)?;
        lock.try_lock().map_err(|_| {
            anyhow!("another coordinator is using this DONJON_HOME; several need --etcd")
        })?;
        // An earlier process may have died between a rename and its sync.
        lock.sync_all().at("sync", &folder)?;
        File::open(folder.join("..")).and_then(|it| it.sync_all()).at("sync", &folder)?;
        Ok(Self { folder, files: Mutex::default(), lock })
    }

    /// Anyone can ask about a name, so one without a file is remembered only for a write.
    fn file(&self, id: &str, is_for_write: bool) -> Result<Arc<Mutex<EntryFile>>, Fault> {
        if let Some(file) = self.files.lock().get(id) {
            return Ok(file.clone());
        }
        let file = EntryFile::read(&self.folder.join(id)).map_err(Fault::host)?;
        Ok(match file.newest.version > 0 || is_for_write {
            true => self.files.lock().entry(id.into()).or_insert(Arc::new(file.into())).clone(),
            false => Arc::default(),
        })
    }
}

impl Storage for FolderStorage {
    fn get(&self, id: &str) -> Result<Versioned, Fault> {
        Ok(self.file(id, false)?.lock().newest.clone())
    }

    fn swap(&self, id: &str, version: u64, bytes: &[u8]) -> Result<Option<u64>, Fault> {
        let file = self.file(id, true)?;
        let mut file = file.lock();
        let written =
            (file.newest.version == version).then(|| file.write(&self.folder.join(id), bytes));
        written.transpose().map_err(Fault::host)
    }

    fn erase(&self, id: &str) -> Result<(), Fault> {
        let file = self.files.lock().entry(id.into()).or_default().clone();
        let (mut file, path) = (file.lock(), self.folder.join(id));
        // The version goes on counting, so that a change which was prepared earlier fails.
        *file = EntryFile {
            newest: Versioned { version: file.newest.version + 1, bytes: Vec::new() },
            ..EntryFile::default()
        };
        let removed = donjon_local_files::if_present(std::fs::remove_file(&path));
        removed.and_then(|_| self.lock.sync_all()).at("remove", path).map_err(Fault::host)
    }
}

impl EntryFile {
    fn read(path: &Path) -> Result<Self, FileError> {
        let Some(file) = donjon_local_files::if_present(File::open(path)).at("open", path)? else {
            return Ok(Self::default());
        };
        // An earlier process may have died between a write and its sync.
        file.sync_data().at("sync", path)?;
        let bytes = donjon_local_files::read(path, MAX_FILE)?;
        let slot_size = bytes.len() / 2;
        let slots = bytes.chunks_exact(slot_size.max(1)).filter_map(|slot| {
            let (digest, stored): (Digest, Bytes) = read_frame(slot, slot_size).ok()?;
            (Digest::of(&stored) == digest).then(|| EntrySlot::from_stored(&stored))
        });
        let slots: Vec<_> =
            slots.collect::<Result<_, _>>().map_err(io::Error::other).at("read", path)?;
        let damaged = io::Error::other("it is damaged; remove it, and unlock its enclave");
        let EntrySlot(version, bytes) =
            slots.into_iter().max_by_key(|it| it.0).ok_or(damaged).at("read", path)?;
        Ok(Self { newest: Versioned { version, bytes: bytes.into() }, slot_size, handle: None })
    }

    fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<u64, FileError> {
        let version = self.newest.version + 1;
        let stored = Bytes::from(EntrySlot(version, bytes.to_vec().into()).to_stored());
        let (slot, turn) = (frame(&(Digest::of(&stored), stored)), (version % 2) as usize);
        // After a failure, what the file holds is unknown.
        let (mut slot_size, mut handle) = (std::mem::take(&mut self.slot_size), None);
        let open = self.handle.take();
        if slot.len() <= slot_size {
            let file = open.map_or_else(|| File::options().write(true).open(path), Ok);
            let file = handle.insert(file.at("open", path)?);
            let written = file.write_all_at(&slot, (turn * slot_size) as u64);
            written.and_then(|()| file.sync_data()).at("write", path)?;
        } else {
            slot_size = slot.len().next_multiple_of(BLOCK);
            let mut whole = vec![0; 2 * slot_size];
            whole[turn * slot_size..][..slot.len()].copy_from_slice(&slot);
            donjon_local_files::replace(path, &whole)?;
        }
        *self = Self { newest: Versioned { version, bytes: bytes.into() }, slot_size, handle };
        Ok(version)
    }
}
