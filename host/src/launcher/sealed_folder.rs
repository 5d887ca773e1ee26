//! An enclave's sealed folder. The enclave has no files on the host; it asks for each write.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use donjon_local_files::At;
use donjon_protocol::control::{
    Ask, MAX_CONTROL_MESSAGE, MAX_SEALED_FILES, MAX_TRANSFER, Reply, is_sealed_file_name,
};

use super::writeback;
use crate::{Error, Result};

const OPEN_FILES: usize = 32;
/// A small synced write into space that exists already spares the file system a commit of its own.
const PREALLOCATION: u64 = 256 << 10;
/// Freeing a file's blocks can take a millisecond for each megabyte.
const SLOW_TO_FREE: u64 = 8 << 20;
const ROOT: &str = "root";
/// The spare through which the root is replaced. It holds zeros in between.
const DRAFT: &str = "draft.tmp";

/// Disk space that several folders share.
pub struct Quota {
    limit: u64,
    used: AtomicU64,
}

impl Quota {
    /// By how much the store's root may exceed the quota, so that grants and audit entries can
    /// still be sealed.
    pub const OVERDRAFT: u64 = 256 << 10;

    pub fn new(limit: u64, used: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: used.into() })
    }

    pub fn unlimited() -> Arc<Self> {
        Self::new(u64::MAX, 0)
    }

    pub fn take(&self, bytes: u64) -> io::Result<()> {
        self.take_within(self.limit, bytes)
    }

    fn take_within(&self, limit: u64, bytes: u64) -> io::Result<()> {
        let fits = |used: u64| used.checked_add(bytes).filter(|sum| bytes == 0 || *sum <= limit);
        let taken = self.used.fetch_update(Relaxed, Relaxed, fits);
        taken.map(drop).map_err(|_| rustix::io::Errno::DQUOT.into())
    }

    pub fn give_back(&self, bytes: u64) {
        let _ = self.used.fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(bytes)));
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    fn left(&self) -> u64 {
        self.limit.saturating_sub(self.used())
    }
}

pub struct SealedFolder {
    path: PathBuf,
    /// Locked, so that two launchers never write one folder.
    folder: File,
    quota: Arc<Quota>,
    sizes: BTreeMap<String, u64>,
    open: BTreeMap<String, File>,
    freeing: Option<JoinHandle<()>>,
}

impl SealedFolder {
    pub fn open(path: &Path, quota: Arc<Quota>) -> Result<Self> {
        donjon_local_files::make_folder(path)?;
        let folder = File::open(path).at("open", path)?;
        if folder.try_lock().is_err() {
            return Err(Error::Unusable(format!("another launcher is using {}", path.display())));
        }
        let mut sealed = Self {
            path: path.into(),
            folder,
            quota,
            sizes: BTreeMap::new(),
            open: BTreeMap::new(),
            freeing: None,
        };
        sealed.rescan()?;
        Ok(sealed)
    }

    /// Whether a folder that has `files` files may take another with this name.
    pub(crate) fn may_hold(name: &str, files: usize) -> bool {
        check(name).is_ok() && files <= MAX_SEALED_FILES
    }

    /// Looks at the folder afresh, for it may have been restored since the last boot.
    pub(super) fn rescan(&mut self) -> Result<()> {
        let names = donjon_local_files::names_in(&self.path)?
            .into_iter()
            .filter(|name| check(name).is_ok());
        self.sizes = names
            .flat_map(|name| Some((name.clone(), self.path.join(name).metadata().ok()?.len())))
            .collect();
        self.open.clear();
        // A launcher may have died before its last root was safe. A disk that fails here can
        // still be read, and the next write reports it.
        let _ = self.folder.sync_all();
        Ok(())
    }

    /// Fails for an ask that is not about files.
    pub fn serve(&mut self, ask: Ask) -> io::Result<Reply> {
        match ask {
            Ask::List => return Ok(Reply::Names(self.sizes.keys().cloned().collect())),
            Ask::Read { file, offset, length } => {
                let left =
                    self.sizes.get(&file).ok_or(rustix::io::Errno::NOENT)?.saturating_sub(offset);
                let mut bytes = vec![0; left.min(length.into()).min(MAX_TRANSFER as u64) as usize];
                self.file(&file)?.read_exact_at(&mut bytes, offset)?;
                return Ok(Reply::Bytes(bytes.into()));
            }
            Ask::Write { file, offset, bytes, sync } => {
                self.write(check_editable(&file)?, offset, &bytes, sync)?
            }
            Ask::Truncate { file, length } => {
                let is_new = !self.sizes.contains_key(check_editable(&file)?);
                self.account(&file, length)?;
                let file = self.file(&file)?;
                file.set_len(length)?;
                if is_new { self.folder.sync_all()? } else { file.sync_data()? }
            }
            Ask::Replace { file, bytes } => self.replace(&file, &bytes)?,
            Ask::Remove { file } => self.remove(&file)?,
            Ask::Space => return self.space().map(Reply::Space),
            _ => return Err(ErrorKind::Unsupported.into()),
        }
        Ok(Reply::Done)
    }

    pub(super) fn size(&self) -> u64 {
        let sizes = self.sizes.keys().flat_map(|name| self.path.join(name).metadata());
        sizes.map(|file| file.len()).sum()
    }

    fn space(&self) -> io::Result<u64> {
        let disk = rustix::fs::fstatvfs(&self.folder)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize).min(self.quota.left()))
    }

    /// Opens a file for the enclave to use directly. What is written through the descriptor counts
    /// against the quota only from the file's next `Truncate`.
    pub(super) fn lend(&self, name: &str) -> io::Result<OwnedFd> {
        Ok(options().create(false).open(self.path.join(check_editable(name)?))?.into())
    }

    fn write(&mut self, name: &str, offset: u64, bytes: &[u8], sync: bool) -> io::Result<()> {
        let size = *self.sizes.get(name).ok_or(rustix::io::Errno::NOENT)?;
        let end = offset.checked_add(bytes.len() as u64).ok_or(ErrorKind::InvalidInput)?;
        self.account(name, size.max(end))?;
        let mut written = writeback::write_all_at(self.file(name)?, bytes, offset);
        let ahead = end.min(PREALLOCATION);
        if written.is_ok()
            && sync
            && end > size
            && bytes.len() < PREALLOCATION as usize
            // Nothing is preallocated when space is short, so that the rest is left for real
            // writes.
            && self.space().is_ok_and(|space| space / 16 >= ahead)
            && self.account(name, end.saturating_add(ahead)).is_ok()
        {
            // If the preallocation fails, the write itself has still succeeded.
            if self.file(name)?.write_all_at(&vec![0; ahead as usize], end).is_err() {
                self.recount(name);
            }
        }
        if sync {
            written = written.and(self.file(name)?.sync_data());
            writeback::release(self.file(name)?, offset, bytes.len() as u64);
        }
        written.inspect_err(|_| self.recount(name))
    }

    /// Replaces the root, without needing new space on the disk. No other file may be replaced,
    /// since each file that has been the spare holds blocks past its end, which the quota does not
    /// count.
    fn replace(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if name != ROOT {
            return Err(rustix::io::Errno::INVAL.into());
        }
        let (draft, path) = (self.path.join(DRAFT), self.path.join(name));
        let size = |path: &Path| path.metadata().map_or(0, |file| file.len());
        self.account(name, self.sizes.get(name).copied().unwrap_or(0))?;
        let (before, growth) = (size(&draft) + size(&path), bytes.len() as u64);
        let growth = growth.saturating_sub(size(&draft));
        let taken =
            self.quota.take_within(self.quota.limit.saturating_add(Quota::OVERDRAFT), growth);
        taken.inspect_err(|_| self.recount(name))?;
        let replaced = donjon_local_files::reserve::replace_through(&draft, &path, bytes);
        self.quota.give_back((before + growth).saturating_sub(size(&draft) + size(&path)));
        self.open.remove(name);
        self.sizes.insert(name.into(), size(&path));
        self.recount(name);
        replaced.and_then(|()| self.folder.sync_all())?;
        // The spare is blanked, because the previous root in it may hold a key under a wrap that
        // the new root has dropped.
        let blank = vec![0; size(&draft).min(MAX_CONTROL_MESSAGE as u64) as usize];
        let _ = options().open(&draft).and_then(|draft| draft.write_all_at(&blank, 0));
        Ok(())
    }

    /// The kernel frees a file's blocks when its last descriptor is closed. That is slow for a
    /// large file, so another thread closes it.
    fn remove(&mut self, name: &str) -> io::Result<()> {
        let path = self.path.join(check(name)?);
        let last = (self.sizes.get(name) >= Some(&SLOW_TO_FREE)).then(|| File::open(&path));
        fs::remove_file(path)?;
        self.open.remove(name);
        self.recount(name);
        if let Some(Ok(last)) = last {
            // One at a time, so that little more than the quota is ever held.
            let _ = self.freeing.take().map(JoinHandle::join);
            self.freeing = thread::Builder::new().spawn(|| drop(last)).ok();
        }
        Ok(())
    }

    fn file(&mut self, name: &str) -> io::Result<&File> {
        if !self.open.contains_key(name) {
            if self.open.len() == OPEN_FILES {
                self.open.clear();
            }
            self.open.insert(name.into(), options().open(self.path.join(check(name)?))?);
        }
        Ok(&self.open[name])
    }

    fn account(&mut self, name: &str, size: u64) -> io::Result<()> {
        let before = self.sizes.get(check(name)?).copied();
        if before.is_none() && self.sizes.len() >= MAX_SEALED_FILES {
            return Err(rustix::io::Errno::DQUOT.into());
        }
        self.quota.take(size.saturating_sub(before.unwrap_or(0)))?;
        self.quota.give_back(before.unwrap_or(0).saturating_sub(size));
        self.sizes.insert(name.into(), size);
        Ok(())
    }

    /// Corrects the quota to the file's real size, which is never larger than the size that was
    /// accounted for.
    fn recount(&mut self, name: &str) {
        let actual = self.path.join(name).metadata().ok().map(|file| file.len());
        let counted = self.sizes.remove(name).unwrap_or(0);
        self.quota.give_back(counted.saturating_sub(actual.unwrap_or(0)));
        self.sizes.extend(actual.map(|size| (name.into(), size)));
    }
}

impl Drop for SealedFolder {
    /// Closing the folder would not release the lock while a child that another thread is starting
    /// has the descriptor too.
    fn drop(&mut self) {
        let _ = self.folder.unlock();
    }
}

fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

fn check(name: &str) -> io::Result<&str> {
    if is_sealed_file_name(name) { Ok(name) } else { Err(rustix::io::Errno::INVAL.into()) }
}

/// The root is only ever replaced, so neither it nor its spare outgrows one message.
fn check_editable(name: &str) -> io::Result<&str> {
    if name == ROOT { Err(rustix::io::Errno::INVAL.into()) } else { check(name) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_is_free_with_its_vault_though_a_child_has_the_descriptor() {
        let folder = tempfile::tempdir().unwrap();
        let open = || SealedFolder::open(folder.path(), Quota::unlimited());
        let sealed = open().unwrap();
        let _inherited = sealed.folder.try_clone().unwrap();
        assert!(open().is_err());
        drop(sealed);
        open().unwrap();
    }

    #[test]
    fn space_is_the_lesser_of_what_the_quota_and_the_disk_have_left() {
        let folder = tempfile::tempdir().unwrap();
        let space = |quota| {
            let mut sealed = SealedFolder::open(folder.path(), quota).unwrap();
            sealed.serve(Ask::Truncate { file: "file".into(), length: 300 }).unwrap();
            let Ok(Reply::Space(space)) = sealed.serve(Ask::Space) else { panic!("no space") };
            space
        };
        assert_eq!(space(Quota::new(1000, 200)), 500);
        let disk = rustix::fs::statvfs(folder.path()).unwrap();
        assert!((1000..=disk.f_blocks * disk.f_frsize).contains(&space(Quota::unlimited())));
    }

    #[test]
    fn a_full_folder_takes_a_new_file_only_in_place_of_another() {
        let folder = tempfile::tempdir().unwrap();
        (1..MAX_SEALED_FILES)
            .for_each(|it| fs::write(folder.path().join(it.to_string()), "").unwrap());
        let mut sealed = SealedFolder::open(folder.path(), Quota::unlimited()).unwrap();
        let create = |file: &str| Ask::Truncate { file: file.into(), length: 0 };
        sealed.serve(create("last")).unwrap();
        assert_eq!(sealed.serve(create("more")).unwrap_err().kind(), ErrorKind::QuotaExceeded);
        assert!(!folder.path().join("more").exists());
        sealed.serve(Ask::Remove { file: "last".into() }).unwrap();
        sealed.serve(create("more")).unwrap();
    }
}
