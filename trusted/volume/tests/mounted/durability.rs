//! When changes reach the host's disk, and what happens when that is slow or fails.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;

use donjon_core::folder::JOURNAL;
use donjon_protocol::control::Ask;
use donjon_tests::eventually;
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::rig::{Disk, MB, fails};

/// Keeps the next synced write waiting. Says when it has come, and goes on at a drop.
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

#[test]
fn what_nobody_syncs_is_sealed_all_the_same() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot();
    fs::create_dir(mounted.path("folder")).unwrap();
    eventually("it is sealed", || (mounted.store.size(JOURNAL) > 0).then_some(()));
    drop(mounted);
    assert!(disk.boot().path("folder").is_dir());
}

#[test]
fn a_sync_waits_for_the_disk_and_other_requests_do_not() {
    let Some(disk) = Disk::new() else { return };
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

#[test]
fn a_writer_gets_only_so_far_ahead_of_the_disk() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot_with(32 * MB).unwrap();
    let (file, written) =
        (File::create(mounted.path("file")).unwrap(), &*Box::leak(Box::default()));
    let (lead, mut sealed) = (&*Box::leak(Box::<AtomicUsize>::default()), 0);
    disk.intercept(move |ask| {
        if let Ask::Write { sync: true, bytes, .. } = ask {
            thread::sleep(std::time::Duration::from_millis(100));
            lead.fetch_max(AtomicUsize::load(written, SeqCst).saturating_sub(sealed), SeqCst);
            sealed += bytes.len();
        }
        Ok(())
    });
    for _ in 0..12 {
        file.write_all_at(&vec![1; MB], 0).unwrap();
        written.fetch_add(MB, SeqCst);
    }
    assert!((1..=5 * MB).contains(&lead.load(SeqCst)), "{lead:?}");
}

#[test]
fn a_failed_disk_fails_writes_and_syncs_but_not_deleting_and_is_recovered_from() {
    for (cause, told) in [(Errno::NOSPC, Errno::NOSPC), (Errno::ROFS, Errno::IO)] {
        let Some(disk) = Disk::new() else { return };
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
        mounted.volume.sync().unwrap_err();
        fs::remove_file(mounted.path("deleted")).unwrap();
        File::create(mounted.path("emptied")).unwrap();
        let log = mounted.log.lock().clone();
        assert!(log.len() == 1 && log[0].contains(&cause.to_string()), "{log:?}");

        disk.intercept(|_| Ok(()));
        fs::write(mounted.path("later"), "three").unwrap();
        let mounted = mounted.restart(&disk);
        let read = |name| fs::read_to_string(mounted.path(name)).ok();
        let found = ["file", "later", "emptied", "deleted"].map(read);
        assert_eq!(
            found,
            [Some("one two"), Some("three"), Some(""), None].map(|it| it.map(From::from))
        );
    }
}

#[test]
fn deleting_frees_a_full_quota_if_the_rest_fits_beside_it() {
    let Some(disk) = Disk::with_quota(4 << 20) else { return };
    let mounted = disk.boot();
    fs::write(mounted.path("kept"), "kept").unwrap();
    let mut file = File::create(mounted.path("large")).unwrap();
    let refusal = (0..8).try_for_each(|_| file.write_all(&vec![1; MB]).and(file.sync_all()));
    fails(refusal, Errno::NOSPC);
    drop(file);
    fs::remove_file(mounted.path("large")).unwrap();
    eventually("there is room", || mounted.volume.sync().ok());
    assert!(disk.quota.used() < MB as u64);
    assert_eq!(fs::read(mounted.restart(&disk).path("kept")).unwrap(), b"kept");
}

#[test]
fn what_is_synced_during_a_rewrite_is_in_the_new_journal() {
    let Some(disk) = Disk::new() else { return };
    let mounted = disk.boot();
    fs::write(mounted.path("large"), vec![1; 6 * MB]).unwrap();
    let (mut file, mut count) = (File::create(mounted.path("count")).unwrap(), 0);
    // Only a draft is written without a sync.
    let (interleaved, mut last) = (&*Box::leak(Box::<AtomicUsize>::default()), [true; 2]);
    disk.intercept(move |ask| {
        if let Ask::Write { sync, .. } = *ask {
            interleaved.fetch_add((last == [false, true] && !sync).into(), SeqCst);
            last = [last[1], sync];
        }
        Ok(())
    });
    while interleaved.load(SeqCst) == 0 {
        assert!(count < 10_000, "no sync was answered during a rewrite");
        thread::scope(|scope| {
            let churning = scope.spawn(|| mounted.churn());
            while !churning.is_finished() {
                file.write_all(b"x").and_then(|()| file.sync_all()).unwrap();
                count += 1;
            }
        });
    }
    drop(mounted);
    assert_eq!(fs::read(disk.boot().path("count")).unwrap(), vec![b'x'; count]);
}
