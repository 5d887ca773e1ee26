//! Journals that name paths, as 0.1.0 wrote them and `sgx` still does.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use donjon_core::folder::convert;
use donjon_protocol::fault::Fault;
use donjon_tests::Random;
use donjon_tree::Change::{self, Directory, Mode, Remove, Rename, Resize, Write};
use rustix::fs::{FallocateFlags, fallocate};

use crate::listing::{Listing, list};
use crate::rig::{Disk, MB};

fn at(name: &str) -> PathBuf {
    Path::new("/data").join(name)
}

fn write(name: &str, text: &str) -> Change {
    Write(at(name), 0, text.as_bytes().to_vec().into())
}

/// The folder as `sgx` would restore it.
fn converted(disk: &Disk) -> Result<Listing, Fault> {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("stale"), "").unwrap();
    disk.with_store(|store| convert::restore(store, root.path(), MB as u64))?;
    Ok(list(root.path()))
}

#[test]
fn paths_mean_what_they_meant_to_the_first_release() {
    let Some(disk) = Disk::new() else { return };
    disk.append(&[
        Remove(at("")),
        Directory(at("")),
        // Parents are made for a folder, and not for a file.
        Directory(at("a/b/c")),
        write("unseen/file", "lost"),
        // What is not there is passed over.
        Remove(at("given")),
        Mode(at("given"), 0o600),
        Rename(at("given"), at("a")),
        Rename(at("a"), at("unseen/a")),
        // Either change makes a file, and neither empties it.
        write("a/b/file", "hello"),
        Resize(at("a/b/file"), 4),
        write("a/b/file", "y"),
        Resize(at("empty"), 0),
        Mode(at("empty"), 0o040),
        Mode(at("a"), 0o050),
        Directory(at("moved")),
        Rename(at("a/b"), at("moved")),
        Directory(at("tree/with/more")),
        Remove(at("tree")),
        // A removal that was not seen.
        write("changed", "file"),
        Directory(at("changed")),
    ]);
    let mounted = disk.boot();
    let modes = list(&mounted.root).into_keys().map(|name| {
        format!("{} {:o}", name.display(), fs::metadata(mounted.path(&name)).unwrap().mode())
    });
    assert_eq!(
        Vec::from_iter(modes).join(", "),
        "a 40750, changed 40755, empty 100640, moved 40755, moved/c 40755, moved/file 100644"
    );
    assert_eq!(fs::read(mounted.path("moved/file")).unwrap(), b"yell");
}

#[test]
fn an_enclave_goes_back_and_forth_between_paths_and_nodes() {
    let Some(disk) = Disk::new() else { return };
    let mut random = Random(3);
    for round in 0..8 {
        let names = [0, 1].map(|it| format!("{}/{}", round / 2, (round + it) % 3));
        let folder = at(&(round / 2).to_string());
        disk.append(&[
            Directory(folder),
            write("new", "by path"),
            Rename(at("new"), at(&names[0])),
        ]);
        let expected = converted(&disk).unwrap();
        let mounted = disk.boot();
        assert_eq!(list(&mounted.root), expected);
        assert_eq!(fs::read(mounted.path(&names[0])).unwrap(), b"by path");

        for _ in 0..40 {
            let path = mounted.path(random.pick(&names));
            let file =
                File::options().create(true).truncate(false).write(true).open(&path).unwrap();
            let (offset, length) = (random.below(20_000) as u64, 1 + random.below(9000));
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match random.below(8) {
                0 => file.set_len(offset).unwrap(),
                1 => file.write_all_at(b"x", 1 << 60).and(file.set_len(offset)).unwrap(),
                2 => fallocate(&file, punch, offset, length as u64).unwrap(),
                3 => fs::rename(path, mounted.path(random.pick(&names))).unwrap(),
                4 => file.set_permissions(Permissions::from_mode(0o751)).unwrap(),
                _ => file.write_all_at(&vec![length as u8; length], offset).unwrap(),
            }
        }
        if round == 4 {
            mounted.churn();
        }
        let expected = list(&mounted.root);
        mounted.volume.sync().unwrap();
        drop(mounted);
        assert_eq!(converted(&disk).unwrap(), expected, "round {round}");
    }
}

#[test]
fn what_gramine_cannot_hold_is_refused_by_name_until_it_is_removed() {
    let Some(disk) = Disk::new() else { return };
    disk.append(&[write("file", "kept")]);
    type Make = fn(&Path) -> std::io::Result<()>;
    let cases: [(&[u8], &str, Make); 4] = [
        (b"soft", "soft\" is a symbolic link", |it| symlink("file", it)),
        (b"hard", "file\" has a hard link", |it| fs::hard_link(it.with_file_name("file"), it)),
        (b"\xff\n", "\\xFF\\n\" has a name that is not UTF-8", |it| fs::write(it, "")),
        (b"long", "long\" is longer than", |it| File::create(it)?.set_len(1 << 40)),
    ];
    for (name, words, make) in cases {
        let (name, mounted) = (OsStr::from_bytes(name), disk.boot());
        make(&mounted.path(name)).unwrap();
        drop(mounted.restart(&disk));
        let refusal = converted(&disk).unwrap_err().message;
        assert!(refusal.contains(words), "{refusal}");

        let mounted = disk.boot();
        fs::remove_file(mounted.path(name)).unwrap();
        let expected = list(&mounted.restart(&disk).root);
        assert_eq!(converted(&disk).unwrap(), expected);
    }
}
