//! When changes are sealed: at a sync, at the end of a call, in the background and at the end.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use donjon_core::enclave;
use donjon_core::folder::Recorder;
use donjon_protocol::fault::{Fault, FaultKind};

use crate::observer::{IS_OBSERVED, Observer, has_streams, is_observed, is_watched, with_recorder};
use crate::{errno, mappings, raw, returned};

/// How long a change waits for others to join it.
const DELAY: Duration = Duration::from_millis(30);
/// Between two searches for changes that there is no reason to expect.
const PATROL: Duration = Duration::from_secs(1);
/// Searching takes at most one part in so many of the time.
const REST: u32 = 10;

/// Both change only while the recorder is held, or after a sync.
static CHANGES: AtomicU64 = AtomicU64::new(0);
static SEALED: AtomicU64 = AtomicU64::new(0);
static WAKER: OnceLock<mpsc::SyncSender<()>> = OnceLock::new();

/// For a named enclave, once the folder has been restored and before any workload runs. A core in
/// another process hears of every change from the kernel instead.
pub fn observe_data_folder() -> Result<(), Fault> {
    if !donjon_core::started().is_some_and(|enclave| enclave.folder.observe(last_look)) {
        return Ok(());
    }
    let (waker, woken) = mpsc::sync_channel(1);
    WAKER.get_or_init(|| waker);
    IS_OBSERVED.store(true, Release);
    donjon_core::spawn("donjon-folder", move || seal_in_background(&woken))
}

pub fn count_change() {
    CHANGES.fetch_add(1, Relaxed);
    wake();
}

pub fn wake() {
    let _ = WAKER.get().map(|waker| waker.try_send(()));
}

fn has_changes() -> bool {
    CHANGES.load(Relaxed) != SEALED.load(Relaxed)
}

fn last_look(recorder: &mut Recorder) {
    mappings::flush_gramines_own();
    with_recorder(recorder, |observer| observer.mappings.write_back(observer.recorder, |_| true));
}

/// Seals what has been reported, after `look` has added to that.
fn seal(look: impl FnOnce(&mut Observer)) -> Result<(), Fault> {
    let mut changes = 0;
    enclave().folder.sync(|recorder| {
        changes = CHANGES.load(Relaxed);
        with_recorder(recorder, look);
    })?;
    SEALED.fetch_max(changes, Relaxed);
    Ok(())
}

/// Seals all changes, but for stores into mappings that `look` does not write back.
fn seal_all(look: impl FnOnce(&mut Observer)) -> Result<(), Fault> {
    let needs_survey = raw::may_change_files_unseen();
    seal(|observer| {
        look(observer);
        observer.look_at_streams();
        if needs_survey {
            observer.recorder.survey_next();
        }
    })
}

/// For the end of a call. It costs next to nothing unless something may have changed.
pub fn seal_changes() -> Result<(), Fault> {
    match is_observed() && (has_changes() || has_streams() || raw::may_change_files_unseen()) {
        true => seal_all(|_| {}),
        false => Ok(()),
    }
}

pub fn sync() -> io::Result<()> {
    sync_after(|_| {})
}

pub fn sync_after(look: impl FnOnce(&mut Observer)) -> io::Result<()> {
    match is_observed().then(|| seal_all(look)) {
        Some(Err(fault)) if fault.kind == FaultKind::Limit => errno(libc::ENOSPC),
        Some(Err(_)) => errno(libc::EIO),
        _ => Ok(()),
    }
}

/// Seals the changes to every file, and the stores into this one. Returns as `fsync` does.
pub fn sync_file(descriptor: c_int) -> c_int {
    let is_watched = is_watched(descriptor);
    let synced = sync_after(|observer| {
        if let Some(file) = observer.file(descriptor).filter(|_| is_watched) {
            observer.mappings.write_back(observer.recorder, |it| it.is_of(&file.path));
        }
    });
    returned(synced.map(|()| 0))
}

/// A failure is kept by the folder, which logs it. Each round tries again.
fn seal_in_background(woken: &mpsc::Receiver<()>) {
    let folder = &enclave().folder;
    let (mut next_search, mut next_patrol) = (Instant::now(), Instant::now() + PATROL);
    let must_search = || has_streams() || mappings::exist() || raw::may_change_files_unseen();
    loop {
        if !must_search() || folder.failure().is_some() {
            let _ = woken.recv_timeout(PATROL);
        }
        std::thread::sleep(DELAY);
        let _ = woken.try_recv();
        let start = Instant::now();
        let is_patrol = start >= next_patrol;
        if is_patrol {
            folder.patrol();
        }
        if must_search() && start >= next_search {
            let _ = seal_all(|it| it.mappings.write_back(it.recorder, |_| true));
            next_search = start + folder.last_comparison() * REST;
        } else if is_patrol || has_changes() {
            let _ = seal(|_| {});
        }
        if is_patrol {
            next_patrol = start + PATROL.max(start.elapsed() * REST);
        }
        folder.compact();
    }
}
