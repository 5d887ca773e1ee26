//! The workload cannot take more of the core's memory than the capacity.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};

use donjon_protocol::fault::FaultKind;
use donjon_tests::eventually;
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};
use rustix::io::Errno;

use crate::rig::{Disk, MB, errno, fails};

#[test]
fn everything_counts_and_deleting_gives_it_back() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot_with(MB).unwrap();
    let (file, path) = (mounted.path("in/file"), |index| mounted.path(format!("in/{index}")));
    let fillers: [&dyn Fn(u64) -> std::io::Result<()>; 5] = [
        &|index| File::create(path(index)).map(drop),
        &|index| fs::create_dir(path(index)),
        &|index| fs::hard_link(&file, path(index)),
        &|index| symlink("x".repeat(4000), path(index)),
        &|index| File::options().write(true).open(&file)?.write_all_at(b"x", index << 30),
    ];
    for (filler, least_cost) in fillers.into_iter().zip([512, 512, 256, 4000, 4096]) {
        fs::create_dir(mounted.path("in")).unwrap();
        File::create(&file).unwrap();
        let refusal = (0..MB as u64 / least_cost).find_map(|index| filler(index).err());
        assert_eq!(refusal.map(errno), Some(Errno::NOSPC));
        assert!(mounted.free() <= 4096);
        fs::remove_dir_all(mounted.path("in")).unwrap();
        eventually("all is free", || (mounted.free() == MB).then_some(()));
    }
}

#[test]
fn a_file_without_a_name_counts_until_it_is_closed_or_the_core_ends() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot_with(MB).unwrap();
    let temporary = || {
        let flags = OFlags::RDWR | OFlags::TMPFILE;
        File::from(rustix::fs::open(&mounted.root, flags, Mode::RWXU).unwrap())
    };
    let deleted = File::create(mounted.path("deleted")).unwrap();
    fs::remove_file(mounted.path("deleted")).unwrap();
    for file in [deleted].into_iter().chain(std::iter::once_with(temporary)) {
        file.write_all_at(&vec![1; MB * 3 / 4], 0).unwrap();
        fails(fs::write(mounted.path("other"), vec![1; MB / 2]), Errno::NOSPC);
        fs::remove_file(mounted.path("other")).unwrap();
        drop(file);
        eventually("all is free", || (mounted.free() == MB).then_some(()));
    }
    let still_open = temporary();
    still_open.write_all_at(&vec![1; MB / 2], 0).unwrap();
    assert_eq!(mounted.restart(&disk).free(), 256 * MB);
}

#[test]
fn reserved_space_can_be_written_when_all_else_is_full() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot_with(MB).unwrap();
    let [reserved, other] = ["reserved", "other"].map(|it| File::create(mounted.path(it)).unwrap());
    fails(fallocate(&reserved, FallocateFlags::empty(), 0, 1 << 62), Errno::NOSPC);
    fallocate(&reserved, FallocateFlags::KEEP_SIZE, 0, MB as u64 / 2).unwrap();
    assert!((0..MB as u64 / 2).step_by(4096).any(|at| other.write_all_at(b"x", at).is_err()));
    reserved.write_all_at(&vec![1; MB / 2], 0).unwrap();
    mounted.volume.sync().unwrap();
    drop(mounted);

    let refusal = disk.boot_with(MB / 2).err().unwrap();
    assert!(refusal.kind == FaultKind::Limit && refusal.message.contains("upgrade --memory"));
    assert_eq!(fs::read(disk.boot_with(MB).unwrap().path("reserved")).unwrap(), vec![1; MB / 2]);
}

#[test]
fn free_space_is_no_more_than_the_host_has() {
    let Some(disk) = Disk::with_quota(8 << 20) else { return };
    let mounted = disk.boot();
    fs::write(mounted.path("file"), vec![1; 3 * MB]).unwrap();
    mounted.volume.sync().unwrap();
    assert!((4 * MB..5 * MB).contains(&mounted.free()), "{}", mounted.free());
}
