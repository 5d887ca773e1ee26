//! Journals that name paths, as 0.1.0 wrote them and `sgx` still does.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use donjon_core::folder::FolderChange::{
    self, Directory, LooseMode, Remove, Rename, Resize, Write,
};
use donjon_core::folder::{JOURNAL, convert};
use donjon_protocol::fault::Fault;
use donjon_test_needs::needs;
use donjon_tests::{Random, eventually};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::listing::list;
use crate::power::Power;
use crate::rig::{Disk, MB, fails, pattern};

fn at(name: &str) -> PathBuf {
    Path::new("/data").join(name)
}

fn write(name: &str, text: &str) -> FolderChange {
    Write(at(name), 0, text.as_bytes().to_vec().into())
}

/// As a boot on `sgx` does.
fn to_paths(disk: &Disk) -> Result<(), Fault> {
    disk.with_store(|store| convert::to_paths(store, MB as u64))?;
    assert!(disk.with_store(|store| store.size(JOURNAL) > 0));
    assert!(!disk.files().keys().any(|file| file.starts_with("volume-")));
    Ok(())
}

#[needs(root, fuse)]
#[test]
fn paths_mean_what_they_meant_to_the_first_release() {
    let disk = Disk::new();
    disk.append(&[
        Remove(at("")),
        Directory(at("")),
        // Parents were made unseen.
        Directory(at("a/b/c")),
        write("unseen/file", "kept"),
        // What is not there is passed over.
        Remove(at("given")),
        LooseMode(at("given"), 0o600),
        Rename(at("given"), at("a")),
        // Either change makes a file, and neither empties it.
        write("a/b/file", "hello"),
        Resize(at("a/b/file"), 4),
        write("a/b/file", "y"),
        Resize(at("empty"), 0),
        LooseMode(at("empty"), 0o040),
        LooseMode(at("a"), 0o050),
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
        "a 40750, changed 40755, empty 100640, moved 40755, moved/c 40755, moved/file 100644, \
         unseen 40755, unseen/file 100644"
    );
    assert_eq!(fs::read(mounted.path("moved/file")).unwrap(), b"yell");
}

#[needs(root, fuse)]
#[test]
fn an_enclave_goes_back_and_forth_between_paths_and_nodes() {
    let disk = Disk::new();
    let mut random = Random(3);
    for round in 0..8 {
        let names = [0, 1].map(|it| format!("{}/{}", round / 2, (round + it) % 3));
        let folder = at(&(round / 2).to_string());
        disk.append(&[
            Directory(folder),
            write("new", "by path"),
            Rename(at("new"), at(&names[0])),
        ]);
        let mounted = disk.boot();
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
        to_paths(&disk).unwrap();
        assert_eq!(list(&disk.boot().root), expected, "round {round}");
        to_paths(&disk).unwrap();
    }
}

#[needs(root, fuse)]
#[test]
fn what_gramine_cannot_hold_is_refused_by_name_until_it_is_removed() {
    let disk = Disk::new();
    disk.append(&[write("file", "kept")]);
    type Make = fn(&Path) -> std::io::Result<()>;
    let cases: [(&str, &str, Make); 4] = [
        ("soft", "soft\" is a symbolic link", |it| symlink("file", it)),
        ("hard", "file\" has a hard link", |it| fs::hard_link(it.with_file_name("file"), it)),
        ("long", "long\" is longer than", |it| File::create(it)?.set_len(1 << 40)),
        ("large", "does not fit the memory limit", |it| fs::write(it, vec![1; MB])),
    ];
    for (name, words, make) in cases {
        let mounted = disk.boot();
        make(&mounted.path(name)).unwrap();
        mounted.volume.sync().unwrap();
        drop(mounted);
        let before = disk.files();
        let refusal = to_paths(&disk).unwrap_err().message;
        assert!(refusal.contains(words) && disk.files() == before, "{refusal}");

        let mounted = disk.boot();
        fs::remove_file(mounted.path(name)).unwrap();
        let expected = list(&mounted.restart(&disk).root);
        to_paths(&disk).unwrap();
        assert_eq!(list(&disk.boot().root), expected);
    }
}

const COUNT: usize = 12;
const SIZE: usize = 200_000;

/// Each file has been written three times.
fn append_history(disk: &Disk) {
    disk.with_store(|store| {
        for seed in 0..3 * COUNT {
            let change = Write(at(&format!("in/{}", seed % COUNT)), 0, pattern(seed, SIZE).into());
            store.append(JOURNAL, donjon_store::Encoded([change])).unwrap();
        }
    });
}

#[track_caller]
fn assert_holds(root: &Path, files: std::ops::Range<usize>) {
    assert_eq!(fs::read_dir(root.join("in")).unwrap().count(), files.len());
    for index in files {
        assert!(
            fs::read(root.join(format!("in/{index}"))).unwrap() == pattern(2 * COUNT + index, SIZE)
        );
    }
}

#[needs(root, fuse)]
#[test]
fn a_conversion_either_way_survives_a_power_cut_at_any_point() {
    let mut disk = Disk::new();
    append_history(&disk);
    let to_tree = |disk: &Disk| disk.boot_with(256 * MB).map(drop);
    let to_paths = |disk: &Disk| disk.with_store(|store| convert::to_paths(store, 8 << 20));
    for convert in [&to_tree as &dyn Fn(&Disk) -> _, &to_paths] {
        let before = disk.files();
        let cuts = (0..).take_while(|writes| {
            disk.put(&before);
            let power = Power::fails_after(&disk, *writes);
            let _ = convert(&disk);
            let has_failed = power.has_failed();
            disk.put(&power.cut(&mut Random(*writes as u64)));
            assert_holds(&disk.boot().root, 0..COUNT);
            has_failed
        });
        assert!(cuts.count() > 5);
        assert_eq!(disk.with_store(|store| store.size(JOURNAL)), 0);
    }
}

#[needs(root, fuse)]
#[test]
fn on_a_full_disk_the_old_folder_is_served_until_there_is_room_to_convert_it() {
    let disk = Disk::with_quota(16 << 20);
    append_history(&disk);
    let taken = disk.fill();
    let before = disk.files();
    let mounted = disk.boot();
    assert_holds(&mounted.root, 0..COUNT);
    fails(fs::write(mounted.path("more"), "x"), Errno::NOSPC);
    assert!(mounted.volume.failure().unwrap().message.contains("No space left"));
    assert!(mounted.volume.sync().is_ok() && disk.files() == before);
    drop(mounted);

    let mounted = disk.boot();
    fs::remove_file(mounted.path("in/0")).unwrap();
    disk.quota.give_back(taken);
    eventually("it is converted", || mounted.volume.failure().is_none().then_some(()));
    fs::write(mounted.path("more"), "x").unwrap();
    assert_holds(&mounted.restart(&disk).root, 1..COUNT);
}

#[needs(root, fuse)]
#[test]
fn deleting_goes_on_for_as_long_as_the_conversion_needs() {
    const FILES: usize = 4000;
    let disk = Disk::with_quota(32 << 20);
    let name = |index: usize| format!("{index:0>250}");
    for first in (0..FILES).step_by(500) {
        let file = |index| Write(at(&name(index)), 0, pattern(index, 1000).into());
        disk.append(&Vec::from_iter((first..first + 500).map(file)));
    }
    disk.fill();
    let mounted = disk.boot();
    // Each segment keeps a few files.
    let is_kept = |index: &usize| index.is_multiple_of(20);
    for index in (0..FILES).filter(|it| !is_kept(it)) {
        fs::remove_file(mounted.path(name(index))).unwrap();
    }
    disk.quota.give_back(2 << 20);
    eventually("it is converted", || (mounted.store.size(JOURNAL) == 0).then_some(()));
    let mounted = mounted.restart(&disk);
    assert_eq!(fs::read_dir(&mounted.root).unwrap().count(), FILES / 20);
    for index in (0..FILES).filter(is_kept) {
        assert!(fs::read(mounted.path(name(index))).unwrap() == pattern(index, 1000));
    }
}
