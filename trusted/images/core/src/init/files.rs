//! The workload's files, as far as the core needs them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::messages::PIECE;

const SCRATCH_FOLDERS: [&str; 3] = ["/tmp", "/work", "/dev/shm"];

pub fn read(path: &str, offset: u64) -> io::Result<Vec<u8>> {
    // To open a FIFO would be to wait.
    if !fs::metadata(path)?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.take(PIECE as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn clear() -> io::Result<()> {
    SCRATCH_FOLDERS.iter().try_for_each(|folder| empty(Path::new(folder)))
}

/// It fails on a path that is too long, which also bounds the recursion.
fn empty(folder: &Path) -> io::Result<()> {
    if fs::metadata(folder)?.permissions().mode() & 0o700 != 0o700 {
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    }
    for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
        match entry.file_type()?.is_dir() {
            true => empty(&entry.path()).and_then(|()| fs::remove_dir(entry.path()))?,
            false => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}
