//! The files that the guest's kernel starts with.

use std::collections::BTreeMap;
use std::io::{self, Write};

use cpio::newc::{Builder, trailer};

const FOLDER: u32 = 0o040_755;
const FILE: u32 = 0o100_644;
const CHARACTER_DEVICE: u32 = 0o020_666;
const PROGRAM: u32 = 0o100_755;
/// Linux's limits. The kernel would skip a longer name without a word.
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
/// The entry that ends an archive.
const TRAILER: &str = "TRAILER!!!";

/// An archive that says nothing of when, where or in which order its files were added.
#[derive(Default)]
pub struct Initrd {
    /// The mode and contents by path. A folder sorts before all that it holds.
    entries: BTreeMap<String, (u32, Vec<u8>)>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InitrdError {
    #[error("{0:?} cannot be a path in the boot image; give a relative path such as bin/tool")]
    BadPath(String),
    #[error("the boot image has {0:?} already; rename one of the two")]
    Taken(String),
    #[error("{0:?} is 4 GB or larger, which a boot image cannot hold")]
    TooLarge(String),
}

impl Initrd {
    /// The path and the contents of the archive's last file. A kernel that runs out of memory while
    /// it unpacks boots all the same, and the host chooses the memory. So init must read this first.
    pub const END_MARK: (&str, &str) = ("unpacked", "all");

    pub fn add_file(&mut self, path: &str, contents: Vec<u8>) -> Result<(), InitrdError> {
        self.add(path, FILE, contents)
    }

    /// The kernel runs the program at `init`.
    pub fn add_program(&mut self, path: &str, contents: Vec<u8>) -> Result<(), InitrdError> {
        self.add(path, PROGRAM, contents)
    }

    /// Rust's runtime opens this before `main`, for a process that has no standard streams.
    pub fn add_null_device(&mut self) -> Result<(), InitrdError> {
        self.add("dev/null", CHARACTER_DEVICE, Vec::new())
    }

    fn add(&mut self, path: &str, mode: u32, contents: Vec<u8>) -> Result<(), InitrdError> {
        let is_bad = |name: &str| {
            matches!(name, "" | "." | "..") || name.len() > MAX_NAME || name.contains('\0')
        };
        if path.len() > MAX_PATH || path == TRAILER || path.split('/').any(is_bad) {
            return Err(InitrdError::BadPath(path.into()));
        }
        if u32::try_from(contents.len()).is_err() {
            return Err(InitrdError::TooLarge(path.into()));
        }
        let folders = || path.match_indices('/').map(|(end, _)| &path[..end]);
        let is_file = |it: &&str| {
            *it == Self::END_MARK.0 || self.entries.get(*it).is_some_and(|entry| entry.0 != FOLDER)
        };
        let taken = (is_file(&path) || self.entries.contains_key(path)).then_some(path);
        if let Some(taken) = taken.or(folders().find(is_file)) {
            return Err(InitrdError::Taken(taken.into()));
        }
        self.entries.extend(folders().map(|folder| (folder.into(), (FOLDER, Vec::new()))));
        self.entries.insert(path.into(), (mode, contents));
        Ok(())
    }

    /// It is not compressed, since another version of a compressor could give other bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.write(Vec::new()).expect("a Vec takes every write")
    }

    fn write(&self, mut archive: Vec<u8>) -> io::Result<Vec<u8>> {
        let mark = (&Self::END_MARK.0.into(), &(FILE, Self::END_MARK.1.into()));
        for (inode, (path, (mode, contents))) in (1..).zip(self.entries.iter().chain([mark])) {
            let mut header = Builder::new(path).ino(inode).mode(*mode);
            if *mode == CHARACTER_DEVICE {
                header = header.rdev_major(1).rdev_minor(3);
            }
            let mut entry = header.write(archive, contents.len() as u32);
            entry.write_all(contents)?;
            archive = entry.finish()?;
        }
        trailer(archive)
    }
}
