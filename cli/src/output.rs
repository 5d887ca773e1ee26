//! The files that results go into.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use donjon_home::At;

use crate::Usage;

/// Opening it first finds a bad path before the work is done.
pub struct Output<'a> {
    path: &'a Path,
    file: File,
    is_new: bool,
    /// For a secret, the path without links. Others may have the file that is there open, or
    /// under another name, so a new one takes its place.
    replaced: Option<PathBuf>,
}

impl<'a> Output<'a> {
    /// What is there stays until there is something to write. Only its user can read a new file.
    pub fn open(path: &'a Path) -> Result<Self> {
        Self::with_mode(path, 0o600)
    }

    /// A new file gets the mode that the umask gives it.
    pub fn for_public(path: &'a Path) -> Result<Self> {
        Self::with_mode(path, 0o666)
    }

    /// Only its user can read what is written, whatever was there.
    pub fn for_secret(path: &'a Path) -> Result<Self> {
        let mut output = Self::open(path)?;
        let is_stream = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
        let is_stream = is_stream.iter().any(|it| path.starts_with(it));
        if !is_stream && output.file.metadata().at("write", path)?.is_file() {
            let real = path.canonicalize().at("write", path)?;
            let folder = real.parent().unwrap_or(&real);
            tempfile::NamedTempFile::new_in(folder).at("write in", folder)?;
            output.replaced = Some(real);
        }
        Ok(output)
    }

    fn with_mode(path: &'a Path, mode: u32) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = File::options().write(true).create(true).truncate(false).mode(mode).open(path);
        Ok(Self { path, file: file.at("write", path)?, is_new, replaced: None })
    }

    pub fn write(mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        let (bytes, path) = (bytes.as_ref(), self.path);
        match &self.replaced {
            Some(real) => donjon_home::replace(real, bytes)?,
            None => {
                if self.file.metadata().is_ok_and(|it| it.is_file()) {
                    self.file.set_len(0).at("write", path)?;
                }
                self.file.write_all(bytes).at("write", path)?;
            }
        }
        self.is_new = false;
        Ok(())
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_file(self.path);
        }
    }
}

/// Fails if writing `out` would destroy one of the files that the command reads.
pub fn keep_apart(out: Option<&Path>, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
    let identify =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let Some(file) = out.and_then(identify) else { return Ok(()) };
    if let Some(input) = inputs.into_iter().find(|it| identify(it.as_ref()) == Some(file)) {
        let input = input.as_ref().display();
        bail!(Usage(format!("the result would overwrite its input {input}; name another file")));
    }
    Ok(())
}
