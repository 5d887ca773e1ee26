//! The coordinator's own storage, across restarts and torn writes.

use std::fs;

use donjon_coordinator::storage::{FolderStorage, Storage, Versioned};
use tempfile::TempDir;

fn open(folder: &TempDir) -> FolderStorage {
    FolderStorage::open(folder.path().into()).unwrap()
}

#[test]
fn entries_of_any_size_outlast_a_restart_and_a_stale_swap_fails() {
    let folder = TempDir::new().unwrap();
    for (version, size) in (0..).zip([1, 100, 5000, 40_000, 10, 10]) {
        let (storage, bytes) = (open(&folder), vec![version as u8; size]);
        assert_eq!(storage.swap("a", version + 1, &bytes).unwrap(), None);
        assert_eq!(storage.swap("a", version, &bytes).unwrap(), Some(version + 1));
        drop(storage);
        assert_eq!(open(&folder).get("a").unwrap(), Versioned { version: version + 1, bytes });
    }
    let storage = open(&folder);
    assert!(FolderStorage::open(folder.path().into()).is_err());
    let version = storage.get("a").unwrap().version;
    storage.erase("a").unwrap();
    assert_eq!(storage.swap("a", version, b"late").unwrap(), None);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_write_that_is_torn_anywhere_leaves_the_one_before() {
    let folder = TempDir::new().unwrap();
    let (storage, path) = (open(&folder), folder.path().join("a"));
    storage.swap("a", 0, &[1; 200]).unwrap();
    storage.swap("a", 1, &[2; 200]).unwrap();
    let before = fs::read(&path).unwrap();
    storage.swap("a", 2, &[3; 200]).unwrap();
    let after = fs::read(&path).unwrap();
    drop(storage);
    let changed = Vec::from_iter((0..after.len()).filter(|at| before[*at] != after[*at]));
    for cut in changed.into_iter().step_by(7) {
        fs::write(&path, [&after[..cut], &before[cut..]].concat()).unwrap();
        assert_eq!(open(&folder).get("a").unwrap(), Versioned { version: 2, bytes: vec![2; 200] });
    }
    for damaged in [Vec::new(), vec![0xff; after.len()], after[..10].to_vec()] {
        fs::write(&path, damaged).unwrap();
        assert!(open(&folder).get("a").unwrap_err().message.contains("damaged"));
    }
}
