//! Where the files of a tree come from, and whether they have changed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use donjon_home::At;
use donjon_protocol::crypto::{Digest, Hasher};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::path::Arg;

use super::tree::MAX_DEPTH;
use crate::Result;

/// By their places in the tree.
pub type Sources = BTreeMap<String, Source>;

#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    /// All files beneath it. A link counts as a copy of its target.
    Folder(PathBuf),
    Bytes(Cow<'static, [u8]>),
}

impl Source {
    pub(super) fn text(text: impl Into<String>) -> Self {
        Self::Bytes(text.into().into_bytes().into())
    }

    /// Whichever `path` is, if it is there.
    pub(super) fn at(path: PathBuf) -> Option<Self> {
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
    let mut hasher = Hasher::default();
    for (name, source) in sources {
        match source {
            Source::File(path) => {
                let file = rustix::fs::stat(path).map_err(io::Error::from).at("read", path)?;
                stamp(&mut hasher, name, &file);
            }
            Source::Folder(path) => {
                let mut files = Hasher::default();
                walk(path, Links::Follow, &mut |name, file| stamp(&mut files, name, file))?;
                hasher.update(&Digest::labelled("folder", &(name, files.finish())).0);
            }
            Source::Bytes(bytes) => hasher.update(&Digest::labelled(name, &Digest::of(bytes)).0),
        }
    }
    Ok(hasher.finish())
}

pub(super) fn stamp(hasher: &mut Hasher, name: &str, file: &Stat) {
    let facts = [
        name.len() as u64,
        file.st_ino,
        file.st_size as u64,
        file.st_ctime as u64,
        file.st_ctime_nsec as u64,
        file.st_mtime as u64,
        file.st_mtime_nsec as u64,
    ];
    hasher.update(facts.map(u64::to_le_bytes).as_flattened());
    hasher.update(name.as_bytes());
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Links {
    /// Only plain files are visited, so a link that leads nowhere is left out.
    Follow,
    /// All but folders are visited.
    Keep,
}

type Visitor<'a> = &'a mut dyn FnMut(&str, &Stat);

/// Visits the files beneath `root`, with their paths from there.
///
/// Each launch does this for thousands of files. Asking for a file by its open folder takes half
/// as long as by its whole path, which is all that `walkdir` can do.
pub(super) fn walk(root: &Path, links: Links, visit: Visitor) -> Result<()> {
    let mut path = String::new();
    let walked = walk_folder(CWD, root, &mut path, links, visit);
    Ok(walked.map_err(io::Error::from).at("read", root.join(path))?)
}

fn walk_folder(
    parent: BorrowedFd,
    name: impl Arg,
    path: &mut String,
    links: Links,
    visit: Visitor,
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
                walk_folder(folder.fd()?.as_fd(), name, path, links, visit)?;
            }
            kind if kind.is_file() || links == Links::Keep => visit(path, &file),
            _ => {}
        }
    }
    Ok(())
}
