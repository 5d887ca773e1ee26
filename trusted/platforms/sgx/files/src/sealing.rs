//! When changes are sealed: at a sync, at the end of a call, in the background and at the end.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use donjon_core::enclave;
use donjon_core::folder::{Consistency, Recorder, until_settled};
use donjon_protocol::fault::{Fault, FaultKind};

use crate::observer::{IS_OBSERVED, Observer, has_streams, is_observed, with_recorder};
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

/// Seals all changes, but for stores into mappings that `look` does not write back. Gives false
/// if writers that cannot be held back have left them less consistent than is `needed`.
fn seal(needed: Consistency, look: impl FnOnce(&mut Observer)) -> Result<bool, Fault> {
    let (needs_survey, mut changes) = (raw::may_change_files_unseen(), 0);
    let is_sealed = enclave().folder.sync(needed, |recorder| {
        changes = CHANGES.load(Relaxed);
        with_recorder(recorder, |observer| {
            look(observer);
            observer.look_at_streams();
        });
        if needs_survey {
            recorder.survey_next();
        }
    })?;
    if is_sealed {
        SEALED.fetch_max(changes, Relaxed);
    }
    Ok(is_sealed)
}

/// For the end of a call. It costs next to nothing unless something may have changed.
pub fn seal_changes() -> Result<(), Fault> {
    match is_observed() && (has_changes() || has_streams() || raw::may_change_files_unseen()) {
        true => until_settled(|| seal(Consistency::Folder, |_| {})),
        false => Ok(()),
    }
}

pub fn sync() -> io::Result<()> {
    sync_after(|_| {})
}

/// The workload waits for this one, so other files that are busy must not put it off.
pub fn sync_after(look: impl Fn(&mut Observer)) -> io::Result<()> {
    match is_observed() {
        true => until_settled(|| seal(Consistency::EachFile, &look)).or_else(errno_of),
        false => Ok(()),
    }
}

/// Tries to store what waits, for a write that needs the room. Nobody is told that it is stored.
pub fn catch_up() -> io::Result<()> {
    seal(Consistency::Folder, |_| {}).map(drop).or_else(errno_of)
}

fn errno_of(fault: Fault) -> io::Result<()> {
    errno(if fault.kind == FaultKind::Limit { libc::ENOSPC } else { libc::EIO })
}

/// Seals the changes to every file, and the stores into this one. Returns as `fsync` does.
pub fn sync_file(descriptor: c_int) -> c_int {
    let synced = sync_after(|observer| match observer.file(descriptor) {
        Some(file) => observer.mappings.write_back(observer.recorder, |it| it.is_of(&file.path)),
        // It was opened only for reading, or past the stand-ins, so it may be any file.
        None if mappings::exist() && is_file(descriptor) => {
            observer.mappings.write_back(observer.recorder, |_| true);
        }
        None => {}
    });
    returned(synced.map(|()| 0))
}

fn is_file(descriptor: c_int) -> bool {
    // SAFETY: all zeros are a valid `stat`, and `fstat` writes no more than one.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        libc::fstat(descriptor, &raw mut status);
        status.st_mode & libc::S_IFMT == libc::S_IFREG
    }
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
        // What has been reported is never sealed without what must be searched for.
        let is_due = if must_search() { start >= next_search } else { is_patrol || has_changes() };
        if is_due && !folder.is_too_busy() {
            let _ = seal(Consistency::Folder, |it| it.mappings.write_back(it.recorder, |_| true));
            next_search = start + folder.last_comparison() * REST;
        }
        if is_patrol {
            next_patrol = start + PATROL.max(start.elapsed() * REST);
        }
        folder.compact();
    }
}
