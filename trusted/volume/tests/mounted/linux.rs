//! It does what Linux does, and keeps it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use donjon_test_needs::needs;
use donjon_tests::Random;
use rustix::fs::{self as sys, AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, SeekFrom};
use rustix::io::{Errno, pread, pwrite};

use crate::listing::{list, list_inodes};
use crate::rig::{Disk, errno, fails};

fn path(root: &Path, random: &mut Random) -> PathBuf {
    let names: [&[u8]; 4] = [b"a", b"b", b"c", b"\xff\n"];
    let depth = *random.pick(&[1, 1, 2, 2, 3]);
    (0..depth).fold(root.into(), |path, _| path.join(OsStr::from_bytes(names[random.below(4)])))
}

/// One random system call, and what it gave. Files stay open while their names come and go.
fn step(root: &Path, open: &mut Vec<OwnedFd>, mut random: Random) -> Result<Vec<u8>, Errno> {
    let random = &mut random;
    let (one, other) = (path(root, random), path(root, random));
    let mode = Mode::from_raw_mode(random.below(0o10000) as u32);
    let mut size = || [random.below(20_000), random.below(5) * 4096][random.below(2)] as u64;
    let (offset, length) = (size(), size());
    let file = open.get(random.below(4)).ok_or(Errno::BADF);
    let mut opened = None;
    let mut keep = |file| opened = Some(file);
    match random.below(24) {
        0..=1 => keep(sys::open(&one, OFlags::RDWR | OFlags::CREATE, mode)?),
        2 => {
            let flags = *random.pick(&[OFlags::TRUNC, OFlags::APPEND, OFlags::SYNC]);
            keep(sys::open(&one, OFlags::RDWR | flags, mode)?);
        }
        3 => keep(sys::open(root, OFlags::RDWR | OFlags::TMPFILE, mode)?),
        4..=5 => sys::mkdir(&one, mode)?,
        6..=7 => sys::unlink(&one)?,
        8 => sys::rmdir(&one)?,
        9..=12 => {
            let flags = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
            sys::renameat_with(CWD, &one, CWD, &other, *random.pick(&flags))?;
        }
        13 => sys::symlink(*random.pick(&["a", "b/c"]), &one)?,
        14 => sys::link(&one, &other)?,
        15 => sys::chmod(&one, mode)?,
        16 => {
            let name = format!("/proc/self/fd/{}", file?.as_raw_fd());
            sys::linkat(CWD, name, CWD, &one, AtFlags::SYMLINK_FOLLOW)?;
        }
        17..=19 => _ = pwrite(file?, &vec![random.below(256) as u8; length as usize], offset)?,
        20 => sys::ftruncate(file?, length)?,
        21..=22 => {
            use FallocateFlags as Flags;
            let how = *random.pick(&[Flags::empty(), Flags::PUNCH_HOLE, Flags::ZERO_RANGE]);
            let size = *random.pick(&[Flags::empty(), Flags::KEEP_SIZE]);
            sys::fallocate(file?, how | size, offset, length)?;
        }
        _ => {
            let mut bytes = vec![0; 40_000];
            sys::fadvise(file?, 0, None, sys::Advice::DontNeed)?;
            let length = pread(file?, &mut bytes, 0)?;
            return Ok(bytes[..length].to_vec());
        }
    }
    open.splice(..0, opened);
    open.truncate(4);
    Ok(Vec::new())
}

#[needs(root, fuse)]
#[test]
fn random_calls_give_what_they_give_on_a_real_folder_across_kills_and_checkpoints() {
    let disk = Disk::new();
    let real = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (mut mounted, mut successes) = (disk.boot(), 0);
    for round in 0..12 {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for index in 0..800 {
            let seed = || Random((round * 800 + index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let expected = step(real.path(), &mut theirs, seed());
            let found = step(&mounted.root, &mut ours, seed());
            assert!(found == expected, "round {round}, call {index}: {found:?}, not {expected:?}");
            successes += usize::from(found.is_ok());
            if round % 4 == 1 && index == 700 {
                mounted.churn();
            }
        }
        assert_eq!(list(&mounted.root), list(real.path()), "round {round}");
        let inodes = list_inodes(&mounted.root);
        mounted = mounted.restart(&disk);
        assert_eq!(list(&mounted.root), list(real.path()), "round {round}");
        assert_eq!(list_inodes(&mounted.root), inodes, "round {round}");
    }
    assert!(successes > 3000, "{successes}");
}

#[needs(root, fuse)]
#[test]
fn any_time_is_kept() {
    let disk = Disk::new();
    let (mounted, times) = (disk.boot(), [(i64::MIN, 0), (-2, 5), (1 << 40, 7), (i64::MAX, 0)]);
    for (tv_sec, tv_nsec) in times {
        let time = sys::Timespec { tv_sec, tv_nsec };
        let times = sys::Timestamps { last_access: time, last_modification: time };
        sys::futimens(File::create(mounted.path(tv_sec.to_string())).unwrap(), &times).unwrap();
    }
    let mounted = mounted.restart(&disk);
    for time in times {
        let found = fs::metadata(mounted.path(time.0.to_string())).unwrap();
        assert_eq!((found.mtime(), found.mtime_nsec()), time);
        assert_eq!((found.atime(), found.atime_nsec()), time);
    }
}

#[needs(root, fuse)]
#[test]
fn holes_cost_nothing_at_any_offset() {
    let disk = Disk::new();
    let (mounted, offsets) = (disk.boot(), [1 << 62, i64::MAX as u64 - 1]);
    for offset in offsets {
        File::create(mounted.path(offset.to_string())).unwrap().write_all_at(b"x", offset).unwrap();
    }
    mounted.churn();
    let mounted = mounted.restart(&disk);
    for offset in offsets {
        let file = File::open(mounted.path(offset.to_string())).unwrap();
        let found = file.metadata().unwrap();
        assert_eq!((found.len(), found.blocks()), (offset + 1, 8));
        assert_eq!(sys::seek(&file, SeekFrom::Hole(5)), Ok(5));
        assert_eq!(sys::seek(&file, SeekFrom::Data(0)), Ok(offset & !4095));
        assert_eq!(sys::seek(&file, SeekFrom::Hole(offset)), Ok(offset + 1));
        fails(sys::seek(&file, SeekFrom::Data(offset + 1)), Errno::NXIO);
    }
    let mut bytes = [9; 3];
    let file = File::open(mounted.path(offsets[0].to_string())).unwrap();
    assert_eq!((file.read_at(&mut bytes, offsets[0] - 1).unwrap(), bytes), (2, *b"\0x\x09"));
}

#[needs(root, fuse)]
#[test]
fn a_tree_of_any_depth_is_kept() {
    const DEPTH: usize = 10_000;
    let disk = Disk::new();
    let name = "n".repeat(255);
    let descend = |root: &Path, each: &dyn Fn(&OwnedFd)| {
        (0..DEPTH).fold(OwnedFd::from(File::open(root).unwrap()), |folder, _| {
            each(&folder);
            sys::openat(&folder, &name, OFlags::PATH, Mode::empty()).unwrap()
        })
    };
    let mounted = disk.boot();
    let bottom = descend(&mounted.root, &|it| sys::mkdirat(it, &name, Mode::RWXU).unwrap());
    sys::symlinkat("found", &bottom, "link").unwrap();
    fails(sys::mkdirat(&bottom, "n".repeat(256), Mode::RWXU), Errno::NAMETOOLONG);
    mounted.churn();
    let mounted = mounted.restart(&disk);
    let target = sys::readlinkat(descend(&mounted.root, &|_| ()), "link", []).unwrap();
    assert_eq!(&*target, c"found");
}

#[needs(root, fuse)]
#[test]
fn a_listing_shows_each_lasting_name_once_while_others_come_and_go() {
    let disk = Disk::new();
    let (mounted, mut seen) = (disk.boot(), Vec::new());
    let make = |name: String| drop(File::create(mounted.path(name)).unwrap());
    (0..3000).for_each(|index| make(index.to_string()));
    for entry in fs::read_dir(&mounted.root).unwrap().map(Result::unwrap) {
        let Ok(index) = entry.file_name().to_str().unwrap().parse::<u32>() else { continue };
        seen.push(index);
        make(format!("new-{index}"));
        match index % 2 {
            0 => fs::remove_file(entry.path()).unwrap(),
            _ => fs::rename(mounted.path(format!("new-{index}")), entry.path()).unwrap(),
        }
    }
    seen.sort();
    assert_eq!(seen, Vec::from_iter(0..3000));
}

#[needs(root, fuse)]
#[test]
fn there_are_locks_fifos_and_sockets_but_no_devices_or_other_owners() {
    let disk = Disk::new();
    let mounted = disk.boot();
    let [one, other] = [0; 2].map(|_| File::create(mounted.path("file")).unwrap());
    one.lock().unwrap();
    assert!(other.try_lock().is_err());
    drop(one);
    other.try_lock().unwrap();

    let _listener = UnixListener::bind(mounted.path("socket")).unwrap();
    UnixStream::connect(mounted.path("socket")).unwrap();
    let make = |name, kind| sys::mknodat(CWD, mounted.path(name), kind, Mode::RWXU, 0);
    make("fifo", sys::FileType::Fifo).unwrap();
    fails(make("device", sys::FileType::CharacterDevice), Errno::PERM);
    let whiteout = RenameFlags::WHITEOUT;
    let renamed = sys::renameat_with(CWD, mounted.path("file"), CWD, mounted.path("x"), whiteout);
    fails(renamed, Errno::INVAL);
    chown(mounted.path("file"), Some(1000), Some(1000)).unwrap();
    assert_eq!(chown(mounted.path("file"), Some(0), None).map_err(errno), Err(Errno::PERM));

    let mounted = mounted.restart(&disk);
    let found = |name| fs::metadata(mounted.path(name)).unwrap();
    assert!(found("fifo").file_type().is_fifo() && found("socket").file_type().is_socket());
    assert_eq!((found("file").uid(), found("file").gid()), (1000, 1000));
}
