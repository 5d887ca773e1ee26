//! All that a folder holds, in a form that can be compared.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use donjon_protocol::crypto::Digest;

pub type Listing = BTreeMap<PathBuf, String>;

/// Types, modes, link counts, contents and targets.
pub fn list(root: &Path) -> Listing {
    describe(root, |path, it| {
        let body = match it.file_type() {
            kind if kind.is_file() => {
                format!("{} {}", it.len(), Digest::of(&fs::read(path).unwrap()))
            }
            kind if kind.is_symlink() => format!("{:?}", fs::read_link(path).unwrap()),
            _ => String::new(),
        };
        format!("{:o} {} {body}", it.mode(), it.nlink())
    })
}

/// What differs from one file system to another, and must not from one boot to the next.
pub fn list_inodes(root: &Path) -> Listing {
    describe(root, |_, it| {
        let times = (it.accessed().unwrap(), it.modified().unwrap(), it.ctime(), it.ctime_nsec());
        format!("{} {} {times:?}", it.ino(), it.blocks())
    })
}

fn describe(root: &Path, line: impl Fn(&Path, &Metadata) -> String) -> Listing {
    let (mut listing, mut waiting) = (Listing::new(), vec![PathBuf::new()]);
    while let Some(folder) = waiting.pop() {
        for entry in fs::read_dir(root.join(&folder)).unwrap().map(Result::unwrap) {
            let (name, metadata) = (folder.join(entry.file_name()), entry.metadata().unwrap());
            assert_eq!(entry.file_type().unwrap(), metadata.file_type());
            waiting.extend(metadata.is_dir().then(|| name.clone()));
            assert!(listing.insert(name, line(&entry.path(), &metadata)).is_none());
        }
    }
    listing
}
