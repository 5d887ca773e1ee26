//! A deployment's files.

use std::fs::{self, File, Permissions};
use std::io::read_to_string;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::io::Errno;

use crate::listing::list;
use crate::rig::{Disk, fails};

#[test]
fn a_provided_file_cannot_be_changed_and_is_not_journalled() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot();
    let [top, folder, file, own] = ["a", "a/b", "a/b/file", "a/b/own"].map(|it| mounted.path(it));
    assert!(!top.exists());
    mounted.volume.provide("a/b/file", b"given".into(), true).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"given");
    assert_eq!(fs::metadata(&file).unwrap().mode(), 0o100755);

    fs::write(&own, "own").unwrap();
    fs::create_dir_all(&folder).unwrap();
    fails(File::options().append(true).open(&file), Errno::ROFS);
    fails(rustix::fs::open(&file, rustix::fs::OFlags::TRUNC, 0.into()), Errno::ROFS);
    fails(fs::set_permissions(&file, Permissions::from_mode(0o777)), Errno::ROFS);
    fails(fs::hard_link(&file, mounted.path("link")), Errno::ROFS);
    fails(fs::remove_file(&file), Errno::ROFS);
    fails(fs::rename(&own, &file), Errno::ROFS);
    fails(fs::remove_dir(&folder), Errno::ROFS);
    for moved in [&top, &folder, &file] {
        fails(fs::rename(moved, mounted.path("moved")), Errno::ROFS);
    }
    assert_eq!(list(&folder).len(), 2);

    mounted.churn();
    let mounted = mounted.restart(&disk);
    assert!(list(&mounted.root).keys().eq(["a", "a/b", "a/b/own"].map(std::path::Path::new)));
}

#[test]
fn the_workloads_own_file_is_hidden_and_comes_back() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot();
    let (file, read) = (mounted.path("a/db"), |it| fs::read_to_string(mounted.path(it)).unwrap());
    fs::create_dir(mounted.path("a")).unwrap();
    fs::write(&file, "own").unwrap();
    mounted.volume.provide("a/db", b"first".into(), false).unwrap();
    let first = File::open(&file).unwrap();
    mounted.volume.provide("a/db", b"second".into(), false).unwrap();
    assert_eq!((read("a/db"), read_to_string(first).unwrap()), ("second".into(), "first".into()));
    assert_eq!(list(&mounted.root).len(), 2);

    for (path, why) in [("a", "a folder has"), ("a/db/x", "a file has"), ("../x", "Invalid")] {
        let refusal = mounted.volume.provide(path, Vec::new(), false).unwrap_err().message;
        assert!(refusal.contains(path) && refusal.contains(why), "{refusal}");
    }

    mounted.churn();
    mounted.volume.withdraw_all();
    assert_eq!(read("a/db"), "own");
    fs::rename(mounted.path("a"), mounted.path("b")).unwrap();
    assert_eq!(fs::read(mounted.restart(&disk).path("b/db")).unwrap(), b"own");
}
