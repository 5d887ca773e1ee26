//! Replaces a small file without asking the disk for space, so that it works on a full one.
//!
//! The file has a spare beside it, whose blocks are allocated already. The new contents go into
//! the spare, and the two change places.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use donjon_protocol::encoding::Stored;
use rustix::fs::{CWD, FallocateFlags, RenameFlags};

use crate::{At, FileError, Lock, if_present, make_folder};

/// How far a file can grow on a full disk.
const HEADROOM: u64 = 64 << 10;

/// Writers share the spare, so they hold a lock.
pub fn save(_writing: &Lock, path: &Path, value: &impl Stored) -> Result<(), FileError> {
    let folder = path.parent().unwrap_or(path);
    make_folder(folder)?;
    let replaced = replace_through(&path.with_extension("tmp"), path, &value.to_stored());
    replaced.and_then(|()| File::open(folder)?.sync_all()).at("write", path)
}

/// For a file that [`save`] writes.
pub fn load<T: Stored>(path: &Path) -> Result<Option<T>, FileError> {
    let read = File::open(path).and_then(|file| {
        file.lock_shared()?;
        let bytes = crate::read_stream(&file, crate::MAX_STORED);
        file.unlock().and(bytes)
    });
    let bytes = if_present(read).at("read", path)?;
    bytes.map(|it| T::from_stored(&it).map_err(io::Error::other)).transpose().at("read", path)
}

/// Replaces `path` by way of `spare`, which is left with the old contents or with none. The caller
/// must sync the folder. Whoever reads `path` while it may be replaced must hold a shared lock on
/// it.
pub fn replace_through(spare: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (draft, length) = (open(spare)?, bytes.len() as u64);
    draft.lock()?;
    let written = draft.write_all_at(bytes, 0).and_then(|()| {
        // Truncating frees the blocks that are reserved past the end, so it is done only if needed.
        if draft.metadata()?.len() > length { draft.set_len(length) } else { Ok(()) }
    });
    draft.unlock()?;
    written?;
    reserve(&draft);
    draft.sync_data()?;
    if rustix::fs::renameat_with(CWD, spare, CWD, path, RenameFlags::EXCHANGE).is_err() {
        // It is the first version, or the file system cannot exchange.
        fs::rename(spare, path)?;
    }
    open(spare).iter().for_each(reserve);
    Ok(())
}

fn open(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Allocates the headroom. A failure is ignored, since at worst the next change fails.
fn reserve(file: &File) {
    let length = file.metadata().map_or(0, |it| it.len());
    let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, length + HEADROOM);
}
