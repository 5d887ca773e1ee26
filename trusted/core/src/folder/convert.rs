//! Restores to real files a journal that a file system has written to.
//!
//! The journal is read twice, so that the contents are in memory only once: first for the names
//! that the nodes end up with, and then for their contents.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use donjon_protocol::fault::Fault;
use donjon_protocol::session::CHUNK;
use donjon_tree::{Body, Edit, Node, Number, ROOT, Time, Tree};

use super::{each_change, unrestorable};
use crate::store::Store;

const MAX_PATH: usize = 4095;

/// Fills `root` with the folder, or says which file it cannot hold. `capacity` is its size.
pub fn restore(store: &Store, root: &Path, capacity: u64) -> Result<(), Fault> {
    let tree = outline(store, |_| Ok(()))?;
    let paths = paths(&tree, root, capacity)?;
    let node = |number| tree.node(number).map_err(io::Error::from);
    let make = || {
        for (number, path) in &paths {
            let is_directory = node(*number)?.is_directory();
            let directory = if is_directory { path } else { path.parent().unwrap_or(root) };
            fs::create_dir_all(directory)?;
            if !is_directory {
                File::create(path)?;
            }
        }
        Ok(())
    };
    make().map_err(unrestorable)?;
    let filled = outline(store, |edit| {
        let Some((number, path)) = edit.subject().and_then(|it| paths.get_key_value(&it)) else {
            return Ok(());
        };
        match node(*number)?.contents() {
            Ok(contents) => fill(&File::options().write(true).open(path)?, edit, contents.length()),
            Err(_) => Ok(()),
        }
    });
    filled?;
    let set_mode = |(number, path): (&Number, &PathBuf)| {
        super::recorder::set_mode(path, node(*number)?.mode.into())
    };
    paths.iter().try_for_each(set_mode).map_err(unrestorable)
}

/// The tree without its contents. `visit` sees each edit.
fn outline(store: &Store, mut visit: impl FnMut(&Edit) -> io::Result<()>) -> Result<Tree, Fault> {
    let now = Time::now();
    let mut tree = Tree::new(now);
    each_change(store, |change| {
        let mut visited = Ok(());
        tree.replay(change, now, &mut |tree, time, edit| {
            if visited.is_ok() {
                visited = visit(&edit);
            }
            match edit {
                Edit::Write(file, offset, bytes) if !bytes.is_empty() => {
                    let end = offset.saturating_add(bytes.len() as u64);
                    let length = tree.node(file)?.contents()?.length().max(end);
                    tree.apply(time, &Edit::Resize(file, length))
                }
                Edit::Allocate(..) => Ok(()),
                edit => tree.apply(time, &edit),
            }
        })?;
        visited
    })?;
    Ok(tree)
}

fn paths(tree: &Tree, root: &Path, capacity: u64) -> Result<BTreeMap<Number, PathBuf>, Fault> {
    let mut paths = BTreeMap::from([(ROOT, root.to_owned())]);
    tree.walk(|place, number, node| {
        let path = paths[&place.directory].join(OsStr::from_bytes(&place.name));
        if let Some(obstacle) = obstacle(&path, node, capacity) {
            return Err(Fault::state(format!(
                "{path:?} {obstacle}, which the data folder cannot hold on this platform; \
                 go back with `donjon upgrade --platform process`, and remove it"
            )));
        }
        paths.insert(number, path);
        Ok(())
    })?;
    Ok(paths)
}

fn obstacle(path: &Path, node: &Node, capacity: u64) -> Option<&'static str> {
    Some(match &node.body {
        Body::Symlink(_) => "is a symbolic link",
        Body::Fifo => "is a FIFO",
        Body::Socket => "is a socket",
        _ if node.names > 1 => "has a hard link",
        _ if path.to_str().is_none() => "has a name that is not UTF-8",
        _ if path.as_os_str().len() > MAX_PATH => "has a path of over 4,095 bytes",
        // Gramine has no holes.
        Body::File(contents) if contents.length() > capacity => "is longer than the memory limit",
        _ => return None,
    })
}

/// Leaves out what lies past the length that the file ends up with.
fn fill(file: &File, edit: &Edit, last_length: u64) -> io::Result<()> {
    match *edit {
        Edit::Resize(_, length) => file.set_len(length.min(last_length)),
        Edit::Write(_, offset, _) if offset >= last_length => file.set_len(last_length),
        Edit::Write(_, offset, ref bytes) => {
            file.write_all_at(&bytes[..bytes.len().min((last_length - offset) as usize)], offset)
        }
        Edit::Punch(_, start, end) => {
            let end = end.min(file.metadata()?.len());
            let mut offsets = (start..end).step_by(CHUNK);
            offsets
                .try_for_each(|at| file.write_all_at(&vec![0; CHUNK.min((end - at) as usize)], at))
        }
        _ => Ok(()),
    }
}
