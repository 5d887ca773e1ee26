//! The system's files. Each is root's, and is replaced whole.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown, fchown};
use std::path::Path;

use anyhow::{Context as _, Result};
use donjon_local_files::At;

/// Gives whether the contents changed. A process that has the old file open keeps it.
pub fn put(path: impl AsRef<Path>, contents: &[u8], mode: u32, group: u32) -> Result<bool> {
    let path = path.as_ref();
    let folder = path.parent().context("a file has a folder")?;
    open_folder(folder)?;
    if fs::read(path).is_ok_and(|present| present == contents) {
        chown(path, Some(0), Some(group)).at("change the owner of", path)?;
        fs::set_permissions(path, Permissions::from_mode(mode)).at("change the mode of", path)?;
        return Ok(false);
    }
    let written = tempfile::NamedTempFile::new_in(folder).and_then(|mut draft| {
        draft.write_all(contents)?;
        fchown(&draft, Some(0), Some(group))?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        fs::File::open(folder)?.sync_all()
    });
    written.at("write", path)?;
    Ok(true)
}

/// Makes what is missing of `path`, open to all whatever the umask.
fn open_folder(path: &Path) -> Result<()> {
    if let (false, Some(parent)) = (path.is_dir(), path.parent()) {
        open_folder(parent)?;
        fs::create_dir(path).at("make", path)?;
        fs::set_permissions(path, Permissions::from_mode(0o755)).at("make", path)?;
    }
    Ok(())
}

/// Makes a folder for another user, inside one that root owns. Root touches nothing in the new one.
pub fn give_folder(path: &Path, mode: u32, user: u32, group: u32) -> Result<()> {
    open_folder(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).at("change the mode of", path)?;
    Ok(chown(path, Some(user), Some(group)).at("change the owner of", path)?)
}
