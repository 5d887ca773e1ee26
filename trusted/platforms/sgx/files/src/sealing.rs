//! When changes are sealed: at a sync, at the end of a call, in the background and at the end.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use donjon_core::folder::{Consistency, Recorder, until_settled};
use donjon_protocol::fault::{Fault, FaultKind};

use crate::observer::{IS_OBSERVED, Observer, has_streams, is_observed, with_recorder};
use crate::{errno, mappings, raw, returned};

/// How long a change waits for others to join it.
const DELAY: Duration = Duration::from_millis(30);
/// The time between two searches for changes when there is no reason to expect any.
const IDLE_SEARCH_INTERVAL: Duration = Duration::from_secs(1);
/// A search starts no sooner than this many times the duration of the last one.
const SEARCH_SPACING: u32 = 10;

/// How many changes have been made. It grows only while the recorder is held.
static CHANGES: AtomicU64 = AtomicU64::new(0);
/// How many of those changes a sync has sealed.
static SEALED: AtomicU64 = AtomicU64::new(0);
static WAKER: OnceLock<mpsc::SyncSender<()>> = OnceLock::new();

/// Call this once the folder has been restored, and before any workload runs. It takes effect only
/// for a named enclave whose core is in this process. Any other core hears of changes from the
/// kernel.
pub fn observe_data_folder() -> Result<(), Fault> {
    if !donjon_core::started().is_some_and(|core| core.data.folder.observe(write_back_all_mappings))
    {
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

fn write_back_all_mappings(recorder: &mut Recorder) {
    mappings::flush_gramines_own();
    with_recorder(recorder, |observer| observer.mappings.write_back(observer.recorder, |_| true));
}

/// Seals all changes, except stores into mappings that `write_back` does not write back. Gives
/// false if writers that cannot be paused left the files less consistent than is `needed`.
fn seal(needed: Consistency, write_back: impl FnOnce(&mut Observer)) -> Result<bool, Fault> {
    let (needs_survey, mut changes) = (raw::may_change_files_unseen(), 0);
    let is_sealed = donjon_core::global().data.folder.sync(needed, |recorder| {
        changes = CHANGES.load(Relaxed);
        with_recorder(recorder, |observer| {
            write_back(observer);
            observer.report_streams();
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

/// Seals what a call has changed. This costs next to nothing unless something may have changed.
pub fn seal_changes() -> Result<(), Fault> {
    match is_observed() && (has_changes() || has_streams() || raw::may_change_files_unseen()) {
        true => until_settled(|| seal(Consistency::Folder, |_| {})),
        false => Ok(()),
    }
}

pub fn sync() -> io::Result<()> {
    sync_after(|_| {})
}

/// The workload waits for this sync, so writes to other files must not delay it.
pub fn sync_after(write_back: impl Fn(&mut Observer)) -> io::Result<()> {
    match is_observed() {
        true => until_settled(|| seal(Consistency::EachFile, &write_back))
            .and_then(|()| donjon_core::global().state.store()?.confirm_found())
            .or_else(errno_of),
        false => Ok(()),
    }
}

/// Tries to seal the pending changes, to make room for a write. It promises nobody that they
/// are durable, so one attempt is enough.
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
        // The file was opened only for reading, or without the stand-ins, so it may be any file.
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

/// The folder remembers and logs a failure, and each round tries again.
fn seal_in_background(woken: &mpsc::Receiver<()>) {
    let folder = &donjon_core::global().data.folder;
    let (mut next_search, mut next_idle_search) =
        (Instant::now(), Instant::now() + IDLE_SEARCH_INTERVAL);
    let must_search = || has_streams() || mappings::exist() || raw::may_change_files_unseen();
    loop {
        if !must_search() || folder.failure().is_some() {
            let _ = woken.recv_timeout(IDLE_SEARCH_INTERVAL);
        }
        std::thread::sleep(DELAY);
        let _ = woken.try_recv();
        let start = Instant::now();
        let is_idle_search = start >= next_idle_search;
        if is_idle_search {
            folder.scan_for_changes();
        }
        // Changes that the stand-ins saw are never sealed without those that need a search.
        let is_due =
            if must_search() { start >= next_search } else { is_idle_search || has_changes() };
        if is_due && !folder.is_too_busy() {
            let _ = seal(Consistency::Folder, |it| it.mappings.write_back(it.recorder, |_| true));
            next_search = start + folder.last_comparison() * SEARCH_SPACING;
        }
        if is_idle_search {
            next_idle_search = start + IDLE_SEARCH_INTERVAL.max(start.elapsed() * SEARCH_SPACING);
        }
        folder.compact();
    }
}
