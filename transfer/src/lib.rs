//! A file or folder as a stream, for both ends of `donjon cp`. The sender may be hostile.
//!
//! The stream is the size of the files in eight bytes, a tar archive, and an end marker. Nothing is
//! put in place at the target until the whole stream has arrived.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The name of what is sent. The receiver chooses the real one.
const ITEM: &str = "item";
/// The end marker. Without it, a tar archive that is cut between two files would look whole.
const END: &[u8] = b"end of the copy";

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Visits a folder before what is in it. Only a link that is `source` itself is followed.
fn walk(
    source: &Path,
    mut visit: impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut waiting =
        vec![(source.to_owned(), PathBuf::from(ITEM), fs::metadata(source).map_err(at(source))?)];
    while let Some((path, name, metadata)) = waiting.pop() {
        visit(&path, &name, &metadata).map_err(at(&path))?;
        if metadata.is_dir() {
            for entry in fs::read_dir(&path).map_err(at(&path))? {
                let entry = entry.map_err(at(&path))?;
                waiting.push((
                    entry.path(),
                    name.join(entry.file_name()),
                    entry.metadata().map_err(at(&entry.path()))?,
                ));
            }
        }
    }
    Ok(())
}

/// The total size of the files that [`send`] would send.
pub fn size(source: &Path) -> io::Result<u64> {
    let mut total = 0;
    walk(source, |path, _, metadata| {
        match metadata.is_file() || metadata.is_dir() || path != source {
            true => {
                total += if metadata.is_file() { metadata.len() } else { 0 };
                Ok(())
            }
            false => Err(io::Error::other("it is neither a file nor a folder")),
        }
    })?;
    Ok(total)
}

/// `skipped` is told of each socket, FIFO and device in a folder.
pub fn send(
    source: &Path,
    mut stream: impl Write,
    mut skipped: impl FnMut(&Path),
) -> io::Result<()> {
    stream.write_all(&size(source)?.to_be_bytes())?;
    let mut archive = tar::Builder::new(stream);
    walk(source, |path, name, metadata| {
        let mut header = tar::Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.is_file() {
            // A file may grow or shrink while it is read, and the header has its length already.
            let contents = File::open(path)?.chain(io::repeat(0)).take(metadata.len());
            archive.append_data(&mut header, name, contents)
        } else if metadata.is_dir() {
            archive.append_data(&mut header, name, io::empty())
        } else if metadata.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(path)?)
        } else {
            skipped(path);
            Ok(())
        }
    })?;
    let mut stream = archive.into_inner()?;
    stream.write_all(END).and_then(|()| stream.flush())
}

/// As `cp -r` does: if `target` is a folder, what arrives goes into it as `name`, and folders are
/// merged. `announced` is told the size first.
pub fn receive(
    mut stream: impl Read,
    target: &Path,
    name: &OsStr,
    announced: impl FnOnce(u64),
) -> io::Result<()> {
    let mut size = [0; 8];
    stream.read_exact(&mut size).map_err(|_| cut_short())?;
    announced(u64::from_be_bytes(size));
    let destination = destination(target, name).map_err(at(target))?;
    // On the destination's own file system, for a rename to work.
    let folder = destination.parent().filter(|_| !is_folder(&destination)).unwrap_or(&destination);
    let staging = Staging::make(folder).map_err(at(folder))?;

    let mut archive = tar::Archive::new(stream);
    archive.unpack(&staging.0).map_err(with_causes)?;
    let mut rest = Vec::new();
    archive.into_inner().take(4096).read_to_end(&mut rest)?;
    if !rest.ends_with(END) {
        return Err(cut_short());
    }
    // A link is refused, because the same command, run again, would write to wherever the link
    // leads.
    if staging.0.join(ITEM).is_symlink() {
        return Err(io::Error::other("a link came in place of a file or a folder"));
    }
    merge(&staging.0.join(ITEM), &destination)
}

fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the copy broke off, and nothing was changed")
}

/// The library's own message names only the step that failed.
fn with_causes(error: io::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    io::Error::new(error.kind(), format!("the copy failed, and nothing was changed: {cause}"))
}

fn destination(target: &Path, name: &OsStr) -> io::Result<PathBuf> {
    if target.is_dir() {
        return Ok(target.canonicalize()?.join(name).components().collect());
    }
    match fs::metadata(target) {
        Ok(metadata) if metadata.is_file() => target.canonicalize(),
        Ok(_) => Err(io::Error::other("it is neither a file nor a folder")),
        Err(error) if target.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(error),
        Err(_) => std::path::absolute(target),
    }
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

/// No link is followed on either side.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let mut waiting = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = waiting.pop() {
        if !is_folder(&from) {
            fs::rename(&from, &to).map_err(at(&to))?;
            continue;
        }
        // Only a folder that can be written can be moved or emptied.
        let mode = from.metadata()?.permissions();
        fs::set_permissions(&from, Permissions::from_mode(0o700))?;
        if is_folder(&to) {
            for entry in fs::read_dir(&from)? {
                waiting.push(entry.map(|it| (it.path(), to.join(it.file_name())))?);
            }
        } else {
            fs::rename(&from, &to)
                .and_then(|()| fs::set_permissions(&to, mode))
                .map_err(at(&to))?;
        }
    }
    Ok(())
}

/// The folder in which a copy is unpacked. It is locked for as long as it is in use.
struct Staging(PathBuf, File);

impl Staging {
    /// Also removes the staging folders that killed copies have left behind.
    fn make(folder: &Path) -> io::Result<Self> {
        const PREFIX: &str = ".donjon-cp-";
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let is_staging = entry.file_name().to_str().is_some_and(|it| it.starts_with(PREFIX));
            // An empty staging folder is left alone, since its maker may be about to lock it.
            if is_staging
                && is_folder(&path)
                && path.join(ITEM).exists()
                && File::open(&path).is_ok_and(|it| it.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(path);
            }
        }
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = folder.join(format!("{PREFIX}{}-{time}", std::process::id()));
        fs::DirBuilder::new().mode(0o700).create(&path)?;
        let staging = Self(path.clone(), File::open(path)?);
        // Some file systems have no locks, and then no other copy can take it for abandoned.
        let _ = staging.1.try_lock();
        Ok(staging)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
