//! The disk is the limit, and space comes back.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, symlink};

use donjon_test_needs::needs;
use donjon_tests::{Random, eventually};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};
use rustix::io::Errno;

use crate::rig::{Disk, MB, Mounted, errno, fails, pattern};

/// What the host may have written past the end of the journal, on disks as small as these.
const ZEROS_AHEAD: usize = 100 << 10;

/// Gives how much it has written.
fn fill(mounted: &Mounted, name: &str) -> usize {
    let mut file = File::create(mounted.path(name)).unwrap();
    let refusal = (0..4096).find_map(|index| file.write_all(&pattern(index, 64 << 10)).err());
    assert_eq!(refusal.map(errno), Some(Errno::NOSPC));
    file.sync_all().unwrap();
    file.metadata().unwrap().len() as usize
}

#[needs(root, fuse)]
#[test]
fn everything_counts_and_deleting_gives_it_back() {
    let disk = Disk::with_quota(MB as u64);
    let mounted = disk.boot();
    let (file, free) = (mounted.path("in/file"), mounted.free());
    let path = |index| mounted.path(format!("in/{index:0>200}"));
    let fillers: [&dyn Fn(u64) -> std::io::Result<()>; 5] = [
        &|index| File::create(path(index)).map(drop),
        &|index| fs::create_dir(path(index)),
        &|index| fs::hard_link(&file, path(index)),
        &|index| symlink("x".repeat(4000), path(index)),
        &|index| File::options().write(true).open(&file)?.write_all_at(b"x", index << 30 | 4000),
    ];
    for (filler, least_cost) in fillers.into_iter().zip([400, 400, 400, 4000, 4000]) {
        fs::create_dir(mounted.path("in")).unwrap();
        File::create(&file).unwrap();
        let refusal = (0..MB as u64 / least_cost).find_map(|index| filler(index).err());
        assert_eq!(refusal.map(errno), Some(Errno::NOSPC));
        assert!(mounted.free() <= 16 << 10, "{}", mounted.free());
        mounted.volume.sync().unwrap();
        fs::remove_dir_all(mounted.path("in")).unwrap();
        eventually("all is free", || (mounted.free() + ZEROS_AHEAD >= free).then_some(()));
    }
}

#[needs(root, fuse)]
#[test]
fn df_foretells_a_full_quota_and_deleting_mends_it_at_once() {
    let disk = Disk::with_quota(24 << 20);
    let mounted = disk.boot();
    for _ in 0..3 {
        let free = mounted.free();
        let written = fill(&mounted, "large");
        assert!(free > 18 * MB && written.abs_diff(free) < MB / 4, "{written} of {free}");
        // A checkpoint may since have made room for one more write.
        let failure = eventually("it stays full", || {
            let file = File::options().append(true).open(mounted.path("large"));
            let _ = file.unwrap().write_all(&pattern(1, 64 << 10));
            mounted.volume.failure()
        });
        assert!(failure.message.contains("No space left"));
        fs::remove_file(mounted.path("large")).unwrap();
        fs::write(mounted.path("next"), pattern(1, 8 * MB)).unwrap();
        assert_eq!(mounted.volume.failure(), None);
        File::create(mounted.path("next")).unwrap();
    }
    assert!(mounted.log.lock().iter().all(|line| line.contains("quota")));
    eventually("the host has its space back", || (disk.quota.used() < MB as u64).then_some(()));
}

#[needs(root, fuse)]
#[test]
fn a_full_folder_can_be_overwritten_for_ever() {
    let disk = Disk::with_quota(8 << 20);
    let (mounted, mut random) = (disk.boot(), Random(1));
    let length = fill(&mounted, "full") / 4096 * 4096;
    let mut expected = fs::read(mounted.path("full")).unwrap();
    let file = File::options().write(true).open(mounted.path("full")).unwrap();
    for index in 0..4000 {
        let (offset, bytes) = (random.below(length / 4096) * 4096, pattern(index, 4096));
        file.write_all_at(&bytes, offset as u64).unwrap();
        expected[offset..][..4096].copy_from_slice(&bytes);
        if index % 7 == 0 {
            file.sync_data().unwrap();
        }
    }
    assert!(fs::read(mounted.restart(&disk).path("full")).unwrap() == expected);
}

#[needs(root, fuse)]
#[test]
fn deleting_frees_a_disk_that_others_have_filled() {
    let disk = Disk::with_quota(64 << 20);
    let mounted = disk.boot();
    for (name, size) in [("kept", 6 * MB), ("large", 20 * MB)] {
        fs::write(mounted.path(name), pattern(1, size)).unwrap();
    }
    eventually("there is a reserve", || disk.path("volume-reserve-2").exists().then_some(()));
    mounted.volume.sync().unwrap();
    drop(mounted);
    disk.fill();

    let mounted = disk.boot();
    fails(fs::write(mounted.path("next"), "x"), Errno::NOSPC);
    fs::remove_file(mounted.path("large")).unwrap();
    fs::write(mounted.path("next"), pattern(2, 8 * MB)).unwrap();
    let mounted = mounted.restart(&disk);
    assert!(fs::read(mounted.path("kept")).unwrap() == pattern(1, 6 * MB));
    assert!(fs::read(mounted.path("next")).unwrap() == pattern(2, 8 * MB));
}

#[needs(root, fuse)]
#[test]
fn the_disk_holds_at_most_twice_what_is_live() {
    const COUNT: usize = 2000;
    let disk = Disk::new();
    let (mounted, mut random) = (disk.boot_with(4 * MB).unwrap(), Random(2));
    let (mut seeds, size) = (Vec::from_iter(0..COUNT), 12_000);
    let write =
        |index: usize, seed| fs::write(mounted.path(index.to_string()), pattern(seed, size));
    (0..COUNT).for_each(|index| write(index, index).unwrap());
    for seed in COUNT..4 * COUNT {
        let index = random.below(COUNT);
        write(index, seed).unwrap();
        seeds[index] = seed;
        assert!(disk.quota.used() as usize <= 2 * COUNT * size + 16 * MB);
    }
    // Each segment keeps a few files.
    let is_kept = |index: &usize| index.is_multiple_of(5);
    for index in (0..COUNT).filter(|it| !is_kept(it)) {
        fs::remove_file(mounted.path(index.to_string())).unwrap();
    }
    let most = (2 * COUNT / 5 * size) as u64;
    eventually("the host has its space back", || (disk.quota.used() <= most).then_some(()));
    let mounted = mounted.restart(&disk);
    for index in (0..COUNT).filter(is_kept) {
        assert!(fs::read(mounted.path(index.to_string())).unwrap() == pattern(seeds[index], size));
    }
}

#[needs(root, fuse)]
#[test]
fn a_boot_reads_no_contents_and_boots_do_not_pile_up_files() {
    let disk = Disk::new();
    let mut mounted = disk.boot();
    fs::write(mounted.path("large"), pattern(1, 32 * MB)).unwrap();
    for index in 0..40 {
        fs::write(mounted.path(index.to_string()), pattern(index, 150_000)).unwrap();
        mounted = mounted.restart(&disk);
    }
    eventually("small segments are merged", || (disk.files().len() < 40).then_some(()));
    mounted.churn();
    mounted.volume.sync().unwrap();
    drop(mounted);
    let (sender, reads) = std::sync::mpsc::channel();
    disk.intercept(move |ask| {
        if let donjon_protocol::control::Ask::Read { file, length, .. } = ask
            && file.starts_with("volume-")
        {
            let _ = sender.send(*length);
        }
        Ok(())
    });
    let mounted = disk.boot();
    assert!(reads.try_iter().sum::<u32>() < MB as u32);
    assert!(fs::read(mounted.path("large")).unwrap() == pattern(1, 32 * MB));
}

#[needs(root, fuse)]
#[test]
fn a_file_without_a_name_counts_until_it_is_closed_or_the_core_ends() {
    let disk = Disk::with_quota(6 << 20);
    let mounted = disk.boot();
    let free = mounted.free();
    let all_is_free = |mounted: &Mounted| {
        eventually("all is free", || (mounted.free() + ZEROS_AHEAD >= free).then_some(()));
    };
    let temporary = || {
        let flags = OFlags::RDWR | OFlags::TMPFILE;
        File::from(rustix::fs::open(&mounted.root, flags, Mode::RWXU).unwrap())
    };
    let deleted = File::create(mounted.path("deleted")).unwrap();
    fs::remove_file(mounted.path("deleted")).unwrap();
    for file in [deleted].into_iter().chain(std::iter::once_with(temporary)) {
        file.write_all_at(&vec![1; 3 * MB], 0).unwrap();
        fails(fs::write(mounted.path("other"), vec![1; 2 * MB]), Errno::NOSPC);
        fs::remove_file(mounted.path("other")).unwrap();
        drop(file);
        all_is_free(&mounted);
    }
    let still_open = temporary();
    still_open.write_all_at(&vec![1; 2 * MB], 0).unwrap();
    all_is_free(&mounted.restart(&disk));
}

#[needs(root, fuse)]
#[test]
fn reserved_space_can_be_written_when_all_else_is_full() {
    let disk = Disk::with_quota(8 << 20);
    let mounted = disk.boot();
    let reserved = File::create(mounted.path("reserved")).unwrap();
    fails(fallocate(&reserved, FallocateFlags::empty(), 0, 1 << 62), Errno::NOSPC);
    assert_eq!(mounted.volume.failure(), None);
    fallocate(&reserved, FallocateFlags::KEEP_SIZE, 0, 3 * MB as u64).unwrap();
    let mounted = mounted.restart(&disk);
    assert!(fill(&mounted, "other") < 4 * MB);
    let reserved = File::options().write(true).open(mounted.path("reserved")).unwrap();
    reserved.write_all_at(&pattern(1, 3 * MB), 0).unwrap();
    assert!(fs::read(mounted.restart(&disk).path("reserved")).unwrap() == pattern(1, 3 * MB));
}
