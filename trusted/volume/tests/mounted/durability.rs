//! When changes reach the host's disk, and what happens when that is slow or fails.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use donjon_protocol::control::Ask;
use donjon_test_needs::needs;
use donjon_tests::eventually;
use donjon_tree::JOURNAL;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::rig::{Disk, MB, fails};

/// Stalls the next synced write. The receiver says when it has come, and dropping the sender lets
/// it go on.
fn stall(disk: &Disk) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
    let ((arrive, arrived), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    disk.intercept(move |ask| {
        if let Ask::Write { sync: true, .. } = ask {
            let _ = (arrive.send(()), resumed.recv());
        }
        Ok(())
    });
    (arrived, resume)
}

#[needs(root, fuse)]
#[test]
fn what_nobody_syncs_is_sealed_all_the_same() {
    let disk = Disk::new();
    let mounted = disk.boot();
    fs::create_dir(mounted.path("folder")).unwrap();
    eventually("it is sealed", || (mounted.store.size(JOURNAL) > 0).then_some(()));
    drop(mounted);
    assert!(disk.boot().path("folder").is_dir());
}

#[needs(root, fuse)]
#[test]
fn a_sync_waits_for_the_disk_and_other_requests_do_not() {
    let disk = Disk::new();
    let mounted = disk.boot();
    let file = File::create(mounted.path("file")).unwrap();
    file.sync_all().unwrap();
    let (arrived, resume) = stall(&disk);
    thread::scope(|scope| {
        file.write_all_at(b"one", 0).unwrap();
        let syncing = scope.spawn(|| file.sync_data().unwrap());
        arrived.recv().unwrap();
        (0..100).for_each(|it| fs::write(mounted.path(it.to_string()), "other").unwrap());
        assert!(!syncing.is_finished());
        drop(resume);
    });
    drop(mounted);
    assert_eq!(fs::read(disk.boot().path("file")).unwrap(), b"one");
}

#[needs(root, fuse)]
#[test]
fn a_writer_gets_only_so_far_ahead_of_the_disk() {
    let disk = Disk::with_quota(64 << 20);
    let mounted = disk.boot_with(32 * MB).unwrap();
    let (file, written) =
        (File::create(mounted.path("file")).unwrap(), &*Box::leak(Box::default()));
    let (lead, mut sealed) = (&*Box::leak(Box::<AtomicUsize>::default()), 0);
    disk.intercept(move |ask| {
        if let Ask::Write { bytes, .. } = ask {
            thread::sleep(std::time::Duration::from_millis(30));
            lead.fetch_max(AtomicUsize::load(written, SeqCst).saturating_sub(sealed), SeqCst);
            sealed += bytes.len();
        }
        Ok(())
    });
    // Each in a place of its own, since what is overwritten in time never reaches the disk.
    for index in 0..12 {
        file.write_all_at(&vec![1; MB], index * MB as u64).unwrap();
        written.fetch_add(MB, SeqCst);
    }
    assert!((1..=5 * MB).contains(&lead.load(SeqCst)), "{lead:?}");
}

#[needs(root, fuse)]
#[test]
fn a_failed_disk_fails_writes_and_syncs_but_not_deleting_and_is_recovered_from() {
    for (cause, told) in [(Errno::NOSPC, Errno::NOSPC), (Errno::ROFS, Errno::IO)] {
        let disk = Disk::new();
        let mounted = disk.boot();
        ["deleted", "emptied"].iter().for_each(|it| fs::write(mounted.path(it), "x").unwrap());
        let mut options = File::options();
        options.create(true).write(true).custom_flags(OFlags::DSYNC.bits() as i32);
        let mut file = options.open(mounted.path("file")).unwrap();
        file.write_all(b"one").unwrap();

        disk.intercept(move |_| Err(cause));
        fails(file.write_all(b" two"), told);
        fails(file.sync_all(), told);
        fails(fs::create_dir(mounted.path("folder")), told);
        assert_eq!(mounted.volume.sync().err(), mounted.volume.failure());
        assert!(mounted.volume.failure().is_some() && !mounted.volume.is_sealed());
        fs::remove_file(mounted.path("deleted")).unwrap();
        File::create(mounted.path("emptied")).unwrap();
        let log = mounted.log.lock().clone();
        assert!(log.len() == 1 && log[0].contains(&cause.to_string()), "{log:?}");

        disk.intercept(|_| Ok(()));
        fs::write(mounted.path("later"), "three").unwrap();
        assert_eq!(mounted.volume.failure(), None);
        let mounted = mounted.restart(&disk);
        let read = |name| fs::read_to_string(mounted.path(name)).ok();
        let found = ["file", "later", "emptied", "deleted"].map(read);
        assert_eq!(
            found,
            [Some("one two"), Some("three"), Some(""), None].map(|it| it.map(From::from))
        );
    }
}

#[needs(root, fuse)]
#[test]
fn a_write_that_nobody_syncs_and_the_host_refuses_is_not_hidden() {
    let disk = Disk::new();
    let mounted = disk.boot();
    disk.intercept(|ask| if let Ask::Write { .. } = ask { Err(Errno::IO) } else { Ok(()) });
    let file = File::create(mounted.path("file")).unwrap();
    let failure = eventually("the failure shows", || mounted.volume.failure());
    assert!(failure.message.contains("Input/output error"), "{failure}");
    fails(file.write_all_at(b"x", 0), Errno::IO);
    disk.intercept(|_| Ok(()));
    eventually("it is sealed after all", || mounted.volume.is_sealed().then_some(()));
    drop(mounted);
    assert!(disk.boot().path("file").exists());
}

#[needs(root, fuse)]
#[test]
fn a_small_sync_is_one_write_to_the_host() {
    let disk = Disk::new();
    let mounted = disk.boot();
    let file = File::create(mounted.path("file")).unwrap();
    file.sync_all().unwrap();
    let (sender, asks) = mpsc::channel();
    disk.intercept(move |ask| {
        let _ = (!matches!(ask, Ask::Space))
            .then(|| sender.send(matches!(ask, Ask::Write { sync: true, .. })));
        Ok(())
    });
    for index in 0..20 {
        file.write_all_at(&[1; 4096], index * 4096).and_then(|()| file.sync_data()).unwrap();
    }
    assert_eq!(Vec::from_iter(asks.try_iter()), [true; 20]);
}

#[needs(root, fuse)]
#[test]
fn what_many_sync_during_checkpoints_and_cleaning_is_kept() {
    let disk = Disk::with_quota(16 << 20);
    let mounted = disk.boot();
    let counts = thread::scope(|scope| {
        let churning = &*Box::leak(Box::new(AtomicUsize::new(1)));
        let count = |name| {
            let mut file = File::create(mounted.path(name)).unwrap();
            scope.spawn(move || {
                let mut append = || file.write_all(b"x").and_then(|()| file.sync_all()).unwrap();
                (0..).take_while(|_| churning.load(SeqCst) == 1).inspect(|_| append()).count()
            })
        };
        let counters = ["a", "b", "c", "d"].map(|name| (name, count(name)));
        (0..40).for_each(|_| mounted.churn());
        churning.store(0, SeqCst);
        counters.map(|(name, counter)| (name, counter.join().unwrap()))
    });
    drop(mounted);
    let mounted = disk.boot();
    for (name, count) in counts {
        assert!(count > 0 && fs::read(mounted.path(name)).unwrap() == vec![b'x'; count]);
    }
}
