//! The files that results go into.

use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use donjon_local_files::At;
use donjon_owner::UsageError;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::{NamedTempFile, TempPath};

/// A file for a result. It is opened before the work is done, so that a bad path fails early.
pub struct OutputFile<'a> {
    path: &'a Path,
    file: File,
    is_new: bool,
    /// For a secret: the path, with links resolved, at which a new file replaces the old one.
    /// Others may have the old one open, or linked under another name.
    replaced: Option<PathBuf>,
}

impl<'a> OutputFile<'a> {
    /// An existing file is left as it is until the result is written. Only its user can read a new
    /// file.
    pub fn open(path: &'a Path) -> Result<Self> {
        spare_private_key(path).and_then(|()| Self::with_mode(path, 0o600))
    }

    /// A new file gets the mode that the umask gives it.
    pub fn for_public(path: &'a Path) -> Result<Self> {
        spare_private_key(path).and_then(|()| Self::with_mode(path, 0o666))
    }

    /// Only its user can read what is written, whatever was there.
    pub fn for_secret(path: &'a Path) -> Result<Self> {
        let mut output = Self::with_mode(path, 0o600)?;
        let is_stream = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
        let is_stream = is_stream.iter().any(|it| path.starts_with(it));
        if !is_stream && output.file.metadata().at("write", path)?.is_file() {
            let real = path.canonicalize().at("write", path)?;
            let folder = real.parent().unwrap_or(&real);
            NamedTempFile::new_in(folder).at("write in", folder)?;
            output.replaced = Some(real);
        }
        Ok(output)
    }

    fn with_mode(path: &'a Path, mode: u32) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = File::options().write(true).create(true).truncate(false).mode(mode).open(path);
        Ok(Self { path, file: file.at("write", path)?, is_new, replaced: None })
    }

    pub fn write(self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.write_after(bytes.as_ref(), || Ok(()))
    }

    /// A secret is on the disk before `change` is made, and takes the file's place only after it.
    pub fn write_after(mut self, bytes: &[u8], change: impl FnOnce() -> Result<()>) -> Result<()> {
        let path = self.path;
        match &self.replaced {
            Some(real) => {
                let folder = real.parent().unwrap_or(real);
                let mut draft = NamedTempFile::new_in(folder).at("write in", folder)?;
                draft
                    .write_all(bytes)
                    .and_then(|()| draft.as_file().sync_data())
                    .at("write", path)?;
                change()?;
                draft.persist(real).at("write", path)?;
            }
            None => {
                change()?;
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

impl Drop for OutputFile<'_> {
    fn drop(&mut self) {
        if self.is_new {
            let _ = fs::remove_file(self.path);
        }
    }
}

pub fn is_private_key(bytes: &[u8]) -> bool {
    const END_OF_LABEL: &[u8] = b"PRIVATE KEY-----";
    bytes.windows(END_OF_LABEL.len()).any(|it| it == END_OF_LABEL)
}

/// Fails if the file holds a private key, which a slip of the hand must not destroy.
pub fn spare_private_key(out: &Path) -> Result<()> {
    let old = out
        .is_file()
        .then(|| donjon_local_files::read(out, donjon_local_files::MAX_TEXT).ok())
        .flatten();
    if old.map(zeroize::Zeroizing::new).is_some_and(|it| is_private_key(&it)) {
        let out = out.display();
        bail!(UsageError(format!(
            "{out} holds a private key; name another file, or delete it first"
        )));
    }
    Ok(())
}

/// Fails if writing `out` would destroy one of the files that the command reads.
pub fn keep_apart(out: Option<&Path>, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Result<()> {
    let identify =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let Some(file) = out.and_then(identify) else { return Ok(()) };
    if let Some(input) = inputs.into_iter().find(|it| identify(it.as_ref()) == Some(file)) {
        let input = input.as_ref().display();
        bail!(UsageError(format!(
            "the result would overwrite its input {input}; name another file"
        )));
    }
    Ok(())
}

/// A large result, which takes the place of its file only once it is whole.
pub struct OutputDraft {
    file: File,
    /// The path without links, unless it leads to a pipe or a device.
    target: Option<PathBuf>,
    /// The draft's temporary name, on a file system that has no nameless files.
    name: Option<TempPath>,
}

impl OutputDraft {
    pub fn begin(path: &Path) -> Result<Self> {
        spare_private_key(path)?;
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            let file = File::options().write(true).open(path).at("write", path)?;
            ensure!(
                !file.is_terminal(),
                UsageError("this is not for a terminal; name a file".into())
            );
            return Ok(Self { file, target: None, name: None });
        }
        let target =
            path.canonicalize().or_else(|_| std::path::absolute(path)).at("write", path)?;
        let folder = target.parent().unwrap_or(&target);
        // A command that is killed leaves nothing of a nameless file.
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(folder, flags, Mode::from_raw_mode(0o600)) {
            Ok(file) => (file.into(), None),
            Err(_) => {
                let (file, name) =
                    NamedTempFile::new_in(folder).at("write in", folder)?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Self { file, target: Some(target), name })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_stream(&self) -> bool {
        self.target.is_none()
    }

    pub fn publish(self) -> Result<()> {
        let Self { file, target: Some(target), name } = self else { return Ok(()) };
        let folder = target.parent().unwrap_or(&target);
        let own = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |to: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        let published = file.sync_all().and_then(|()| {
            let linked =
                || tempfile::Builder::new().make_in(folder, link).map(|it| it.into_temp_path());
            name.map_or_else(linked, Ok)?.persist(&target)?;
            File::open(folder)?.sync_all()
        });
        Ok(published.at("write", &target)?)
    }

    /// Publishes it with `ending` added to its name, so that the existing file stays.
    pub fn publish_beside(mut self, ending: &str) -> Result<PathBuf> {
        self.target.iter_mut().for_each(|it| it.as_mut_os_string().push(format!(".{ending}")));
        let path = self.target.clone().unwrap_or("what was written".into());
        self.publish().map(|()| path)
    }
}
