//! Where the files of a tree come from, and whether they have changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::DirEntry;
use std::os::fd::BorrowedFd;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::{io, thread};

use donjon_local_files::At;
use donjon_protocol::crypto::{Digest, Hasher};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::path::Arg;

use super::tree::MAX_DEPTH;
use crate::Result;

/// By their places in the tree.
pub type Sources = BTreeMap<String, FileSource>;

#[derive(Clone)]
pub enum FileSource {
    File(PathBuf),
    /// All files beneath it. A link counts as a copy of its target.
    Folder(PathBuf),
    Bytes(Cow<'static, [u8]>),
    /// A named part of this executable, too large to hash at each launch.
    Carried(&'static str, &'static [u8]),
}

impl FileSource {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Bytes(text.into().into_bytes().into())
    }

    /// The file or folder at `path`, if there is one.
    pub fn at(path: PathBuf) -> Option<Self> {
        let kind = path.metadata().ok()?.file_type();
        if kind.is_dir() {
            Some(Self::Folder(path))
        } else {
            kind.is_file().then_some(Self::File(path))
        }
    }
}

/// A hash that changes when any of the files does.
pub(super) fn stamp_of(sources: &Sources) -> Result<Digest> {
    let stamps = in_two_threads(&Vec::from_iter(sources), |(name, source)| {
        let mut hasher = Hasher::default();
        match source {
            FileSource::File(path) => {
                let file = rustix::fs::stat(path).map_err(io::Error::from).at("read", path)?;
                stamp(&mut hasher, "", &file);
            }
            FileSource::Folder(path) => {
                walk(path, Links::Follow, &mut |name, file| stamp(&mut hasher, name, file))?;
            }
            FileSource::Bytes(bytes) => hasher.update(bytes),
            FileSource::Carried(part, _) => {
                let own = "/proc/self/exe";
                let file = rustix::fs::stat(own).map_err(io::Error::from).at("read", own)?;
                stamp(&mut hasher, part, &file);
            }
        }
        Ok((*name, hasher.finish()))
    })?;
    Ok(Digest::labelled("donjon sources 1", &stamps))
}

/// The names of all but the folders under `root`, and a hash that changes when any of them does.
pub(super) fn survey(root: &Path) -> Result<(Digest, Vec<String>)> {
    let mut entries: Vec<_> = root.read_dir().and_then(Iterator::collect).at("read", root)?;
    entries.sort_by_cached_key(DirEntry::file_name);
    let parts = in_two_threads(&entries, |entry| {
        let (top, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        let (mut hasher, mut names) = (Hasher::default(), Vec::new());
        let mut note = |name: String, file: &Stat| {
            stamp(&mut hasher, &name, file);
            names.push(name);
        };
        let file = rustix::fs::lstat(&path).map_err(io::Error::from).at("read", &path)?;
        match FileType::from_raw_mode(file.st_mode).is_dir() {
            true => walk(&path, Links::Keep, &mut |name, it| note(format!("{top}/{name}"), it))?,
            false => note(top, &file),
        }
        Ok((hasher.finish(), names))
    })?;
    let (stamps, names): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    Ok((Digest::labelled("donjon survey 1", &stamps), names.into_iter().flatten().collect()))
}

/// Maps `items` on two threads, since every launch waits for this. The order of the results is
/// always the same, but it is not that of `items`.
fn in_two_threads<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let half = |first| items.iter().skip(first).step_by(2).map(&work).collect::<Result<Vec<R>>>();
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, || half(1));
        let mut results = half(0)?;
        results.extend(match helper {
            Ok(helper) => helper.join().unwrap_or_else(|panic| resume_unwind(panic))?,
            Err(_) => half(1)?,
        });
        Ok(results)
    })
}

fn stamp(hasher: &mut Hasher, name: &str, file: &Stat) {
    let facts = [
        name.len().to_le_bytes(),
        file.st_ino.to_le_bytes(),
        file.st_size.to_le_bytes(),
        file.st_ctime.to_le_bytes(),
        file.st_ctime_nsec.to_le_bytes(),
        file.st_mtime.to_le_bytes(),
        file.st_mtime_nsec.to_le_bytes(),
    ];
    hasher.update(facts.as_flattened());
    hasher.update(name.as_bytes());
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Links {
    /// Only plain files are visited, so a link that leads nowhere is left out.
    Follow,
    /// All but folders are visited.
    Keep,
}

type FileVisitor<'a> = &'a mut dyn FnMut(&str, &Stat);

/// Visits the files beneath `root`, with their paths from there.
///
/// Each launch does this for thousands of files, so each file is looked up relative to its open
/// folder. `walkdir` would have the kernel resolve its whole path.
pub(super) fn walk(root: &Path, links: Links, visit: FileVisitor) -> Result<()> {
    let mut path = String::new();
    let walked = walk_folder(CWD, root, &mut path, links, visit);
    Ok(walked.map_err(io::Error::from).at("read", root.join(path))?)
}

fn walk_folder(
    parent: BorrowedFd,
    name: impl Arg,
    path: &mut String,
    links: Links,
    visit: FileVisitor,
) -> rustix::io::Result<()> {
    if path.matches('/').count() > MAX_DEPTH {
        return Err(Errno::LOOP);
    }
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut folder = Dir::new(rustix::fs::openat(parent, name, flags, Mode::empty())?)?;
    let flags = if links == Links::Keep { AtFlags::SYMLINK_NOFOLLOW } else { AtFlags::empty() };
    let length = path.len();
    while let Some(entry) = folder.read().transpose()? {
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        path.truncate(length);
        path.push_str(&name.to_string_lossy());
        let file = match rustix::fs::statat(folder.fd()?, name, flags) {
            Err(Errno::NOENT) if links == Links::Follow => continue,
            file => file?,
        };
        match FileType::from_raw_mode(file.st_mode) {
            FileType::Directory => {
                path.push('/');
                walk_folder(folder.fd()?, name, path, links, visit)?;
            }
            kind if kind.is_file() || links == Links::Keep => visit(path, &file),
            _ => {}
        }
    }
    Ok(())
}
