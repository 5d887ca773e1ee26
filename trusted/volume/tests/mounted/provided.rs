//! A deployment's files.

use std::fs::{self, File, Permissions};
use std::io::read_to_string;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use donjon_protocol::fault::FaultKind;
use donjon_test_needs::needs;
use rustix::io::Errno;

use crate::listing::list;
use crate::rig::{Disk, fails};

#[needs(root, fuse)]
#[test]
fn a_provided_file_cannot_be_changed_and_is_not_journalled() {
    let disk = Disk::new();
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

#[needs(root, fuse)]
#[test]
fn a_provided_file_replaces_an_earlier_one_and_nothing_of_the_workloads() {
    let disk = Disk::new();
    let mounted = disk.boot();
    let read = |it| fs::read_to_string(mounted.path(it)).unwrap();
    fs::create_dir(mounted.path("a")).unwrap();
    fs::write(mounted.path("a/db"), "own").unwrap();
    std::os::unix::fs::symlink("a", mounted.path("link")).unwrap();
    mounted.volume.provide("a/given", b"first".into(), false).unwrap();
    let first = File::open(mounted.path("a/given")).unwrap();
    mounted.volume.provide("a/given", b"second".into(), false).unwrap();
    assert_eq!(
        (read("a/given"), read_to_string(first).unwrap()),
        ("second".into(), "first".into())
    );

    let before = list(&mounted.root);
    for (path, why) in [
        ("a/db", "the workload has a file"),
        ("link", "the workload has a file"),
        ("a", "a folder has"),
        ("a/db/x", "a file has"),
        ("a/given/x", "a file has"),
        ("link/db", "a file has"),
        ("../x", "Invalid"),
    ] {
        let refusal = mounted.volume.provide(path, Vec::new(), false).unwrap_err();
        assert_eq!(refusal.kind == FaultKind::Taken, path != "../x");
        let refusal = refusal.message;
        assert!(refusal.contains(path) && refusal.contains(why), "{refusal}");
    }
    assert!(list(&mounted.root) == before && before.len() == 4);

    mounted.volume.withdraw_all();
    assert!(read("a/db") == "own" && !mounted.path("a/given").exists());
    fs::rename(mounted.path("a"), mounted.path("b")).unwrap();
    assert_eq!(fs::read(mounted.restart(&disk).path("b/db")).unwrap(), b"own");
}

#[needs(root, fuse)]
#[test]
fn a_folder_that_the_host_cannot_read_is_no_clash() {
    let disk = Disk::new();
    let mounted = disk.boot();
    fs::create_dir(mounted.path("a")).unwrap();
    for number in 0..2000 {
        File::create(mounted.path(format!("a/{number:0>100}"))).unwrap();
    }
    mounted.churn();
    let mounted = mounted.restart(&disk);
    disk.intercept(|_| Err(Errno::IO));
    let provide = |number| mounted.volume.provide(&format!("a/{number}"), Vec::new(), false).err();
    assert_eq!((0..100).find_map(provide).unwrap().kind, FaultKind::Host);
}
