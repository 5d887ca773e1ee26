//! Converts a data folder that was stored as a tree, by the FUSE volume, into the journal of paths.
//! That takes one commit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use donjon_protocol::fault::Fault;
use donjon_protocol::session::CHUNK;
use donjon_protocol::workload::{RELEASE_FOLDER, SHIPPED_LIST};
use donjon_tree::{EntryName, FileKind, Inode, InodeNumber, ROOT, SealedTree, Time, View};

use super::{FolderChange, JOURNAL, PATH};
use donjon_store::{Encoded, Store};

const MAX_PATH: usize = 4095;
const CACHE: usize = 4 << 20;
const RECORD: usize = 768 << 10;

fn way_back() -> String {
    format!("go back with `donjon upgrade --platform {}`", super::platforms_with_volume())
}

/// Does nothing to a store that has no tree. If a file cannot be held in memory on this platform,
/// or the folder exceeds `capacity` bytes, it fails with the reason and changes nothing. Snapshots
/// are not carried over.
pub fn to_paths(store: &Store, capacity: u64) -> Result<(), Fault> {
    let files = store.segment_files();
    if store.size(donjon_tree::JOURNAL) > 0 {
        let (mut tree, _) = store.open_tree(&files, CACHE)?;
        check(&mut tree, capacity)?;
        let (mut draft, mut record, mut size) = (store.draft()?, Vec::new(), 0);
        walk(&mut tree, |tree, path, number, inode| {
            describe(tree, path, number, inode, |change| {
                size += change.size();
                record.push(change);
                if size >= RECORD {
                    size = 0;
                    draft.push(Encoded(std::mem::take(&mut record)))?;
                }
                Ok(())
            })
        })?;
        draft.push(Encoded(record))?;
        store.commit(|change| {
            change.remove(donjon_tree::JOURNAL);
            change.install(JOURNAL, draft)
        })?;
    }
    files.list()?.iter().for_each(|file| files.remove(file));
    Ok(())
}

fn check(tree: &mut SealedTree, capacity: u64) -> Result<(), Fault> {
    let mut room = capacity;
    walk(tree, |_, path, _, inode| {
        if let Some(obstacle) = obstacle(path, inode, capacity) {
            return Err(Fault::state(format!(
                "{path:?} {obstacle}, which the data folder cannot hold on this platform; \
                 {}, and remove it",
                way_back()
            )));
        }
        room = room.checked_sub(if inode.is_directory() { 0 } else { inode.length }).ok_or_else(
            || {
                Fault::limit(format!(
                    "the data folder does not fit the memory limit, as it must on this platform; \
                 raise that with `donjon upgrade --memory`, or {}",
                    way_back()
                ))
            },
        )?;
        Ok(())
    })
}

fn obstacle(path: &Path, inode: &Inode, capacity: u64) -> Option<&'static str> {
    Some(match inode.kind {
        FileKind::Symlink => "is a symbolic link",
        FileKind::Fifo => "is a FIFO",
        FileKind::Socket => "is a socket",
        _ if inode.names > 1 => "has a hard link",
        _ if path.as_os_str().len() > MAX_PATH => "has a path of over 4,095 bytes",
        // Gramine has no holes.
        FileKind::File if inode.length > capacity => "is longer than the memory limit",
        _ => return None,
    })
}

/// When the release's own files were put into its folder, if it has one.
fn shipping_time(tree: &mut SealedTree) -> Result<Option<Time>, Fault> {
    let mut number = ROOT;
    for name in [RELEASE_FOLDER, SHIPPED_LIST] {
        let place = EntryName { directory: number, name: name.as_bytes() };
        let Some(found) = tree.find(View::LIVE, place)? else { return Ok(None) };
        number = found;
    }
    Ok(Some(tree.inode(View::LIVE, number)?.modified))
}

/// Visits each name, that of a directory before those in it. In the release's folder it leaves out
/// the files that the deployment brings again.
fn walk(
    tree: &mut SealedTree,
    mut visit: impl FnMut(&mut SealedTree, &Path, InodeNumber, &Inode) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let (shipped, release) = (shipping_time(tree)?, Path::new(PATH).join(RELEASE_FOLDER));
    let root = tree.inode(View::LIVE, ROOT)?;
    visit(tree, Path::new(PATH), ROOT, &root)?;
    let mut waiting = vec![(PathBuf::from(PATH), ROOT, 0)];
    while let Some((folder, directory, after)) = waiting.pop() {
        let entries = tree.list(View::LIVE, directory, after)?;
        waiting.extend(entries.last().map(|last| (folder.clone(), directory, last.position)));
        for entry in entries {
            let path = folder.join(OsStr::from_bytes(&entry.name));
            let inode = tree.inode(View::LIVE, entry.number)?;
            let is_shipped = inode.kind == FileKind::Symlink
                || !inode.is_directory() && Some(inode.modified) == shipped;
            if is_shipped && path.starts_with(&release) {
                continue;
            }
            visit(tree, &path, entry.number, &inode)?;
            waiting.extend(inode.is_directory().then_some((path, entry.number, 0)));
        }
    }
    Ok(())
}

fn describe(
    tree: &mut SealedTree,
    path: &Path,
    number: InodeNumber,
    inode: &Inode,
    mut emit: impl FnMut(FolderChange) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if inode.is_directory() {
        emit(FolderChange::Directory(path.into()))?;
    } else {
        emit(FolderChange::Resize(path.into(), inode.length))?;
        for offset in (0..inode.length).step_by(CHUNK) {
            let bytes = tree.read(View::LIVE, number, offset, CHUNK as u32)?.fetch()?;
            if bytes.iter().any(|byte| *byte != 0) {
                emit(FolderChange::Write(path.into(), offset, bytes.into()))?;
            }
        }
    }
    emit(FolderChange::Mode(path.into(), inode.mode.into()))
}
