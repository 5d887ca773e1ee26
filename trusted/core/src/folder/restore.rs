//! Makes the files that the journal adds up to.
//!
//! The journal is read twice: first to learn which files are left at its end, and then for the
//! contents of just those. So a file that was later removed takes no memory, and is in no other's
//! way.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use donjon_protocol::fault::Fault;
use donjon_protocol::session::CHUNK;

use super::index::{BLOCK, FolderIndex, fingerprint};
use super::recorder::set_mode;
use super::{FolderChange, each_change, outgrown, unrestorable};
use donjon_store::Store;

pub fn outline(store: &Store) -> Result<FolderIndex, Fault> {
    let mut index = FolderIndex::default();
    each_change(store, |change| {
        index.apply(&change);
        Ok(())
    })?;
    Ok(index)
}

pub fn restore(store: &Store, mut index: FolderIndex, memory: u64) -> Result<FolderIndex, Fault> {
    let lengths = || {
        index
            .entries
            .iter()
            .filter_map(|(path, entry)| Some((path, entry.contents.as_ref()?.length)))
    };
    if let Some((path, _)) = lengths().find(|(_, length)| *length > memory) {
        return Err(Fault::limit(format!(
            "{path:?} is longer than the memory limit, and this platform has no sparse files; \
             raise it with `donjon upgrade --memory`, or go to `--platform {}`",
            super::platforms_with_volume()
        )));
    }
    if lengths().fold(0, |sum: u64, (_, length)| sum.saturating_add(length)) > memory {
        return Err(outgrown());
    }
    let mut files = RestoredFiles::make(&index).map_err(unrestorable)?;
    let mut so_far = FolderIndex::default();
    each_change(store, |change| {
        so_far.apply(&change);
        let (FolderChange::Resize(path, _) | FolderChange::Write(path, ..)) = &change else {
            return Ok(());
        };
        so_far.contents(path).map_or(Ok(()), |contents| files.fill(contents.number, &change))
    })?;
    finish(&mut index).map_err(unrestorable)?;
    Ok(index)
}

struct RestoredFiles<'a> {
    by_number: BTreeMap<u64, RestoredFile<'a>>,
    /// Most writes go to the same file as the one before.
    last: Option<(u64, File)>,
}

struct RestoredFile<'a> {
    path: &'a Path,
    length: u64,
    /// From this offset on, the file holds only zeros.
    written: u64,
}

impl<'a> RestoredFiles<'a> {
    /// Makes each file with its final length.
    fn make(index: &'a FolderIndex) -> io::Result<Self> {
        let mut by_number = BTreeMap::new();
        for (path, entry) in index.entries.iter().skip(1) {
            let Some(contents) = &entry.contents else {
                fs::create_dir(path)?;
                continue;
            };
            File::create(path)?.set_len(contents.length)?;
            by_number.insert(
                contents.number,
                RestoredFile { path, length: contents.length, written: 0 },
            );
        }
        Ok(Self { by_number, last: None })
    }

    fn fill(&mut self, number: u64, change: &FolderChange) -> io::Result<()> {
        let Some(target) = self.by_number.get_mut(&number) else { return Ok(()) };
        let file = match self.last.take() {
            Some((last, file)) if last == number => file,
            _ => File::options().write(true).open(target.path)?,
        };
        let file = &self.last.insert((number, file)).1;
        match *change {
            FolderChange::Write(_, offset, ref bytes) if offset < target.length => {
                let size = bytes.len().min((target.length - offset) as usize);
                target.written = target.written.max(offset + size as u64);
                file.write_all_at(&bytes[..size], offset)
            }
            FolderChange::Resize(_, length) if length < target.written => {
                let end = std::mem::replace(&mut target.written, length);
                let zeros = |at| vec![0; CHUNK.min((end - at) as usize)];
                (length..end).step_by(CHUNK).try_for_each(|at| file.write_all_at(&zeros(at), at))
            }
            _ => Ok(()),
        }
    }
}

/// Takes the fingerprints, and sets the modes.
fn finish(index: &mut FolderIndex) -> io::Result<()> {
    let mut buffer = vec![0; 64 * BLOCK];
    for (path, entry) in index.entries.iter_mut().rev() {
        if let Some(contents) = &mut entry.contents {
            let file = File::open(path)?;
            for offset in (0..contents.length as usize).step_by(buffer.len()) {
                let size = buffer.len().min(contents.length as usize - offset);
                let blocks = &mut buffer[..size.next_multiple_of(BLOCK)];
                file.read_exact_at(&mut blocks[..size], offset as u64)?;
                blocks[size..].fill(0);
                for (block, number) in blocks.as_chunks().0.iter().zip(offset / BLOCK..) {
                    contents.set_fingerprint(number, fingerprint(block));
                }
            }
        }
        set_mode(path, entry.mode)?;
    }
    Ok(())
}
