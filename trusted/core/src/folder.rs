//! The sealed data folder, where there is no FUSE to serve it through.
//!
//! Its files live in the enclave's memory, and a journal holds their history.
//!
//! ```text
//! the image's stand-ins ─┐ where to look
//! survey ────────────────┴─▶ recorder ─▶ what differs from the index ─▶ writer ─▶ the journal
//! ```
//!
//! Each sync is stored whole or not at all, so a crash leaves the folder as it was at one of them.

mod change;
pub mod convert;
mod index;
mod recorder;
mod restore;
mod survey;
mod writer;

use std::cell::Cell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use donjon_protocol::encoding::{Cbor, decode};
use donjon_protocol::fault::Fault;
use donjon_protocol::platforms::Platform;
use parking_lot::{Mutex, MutexGuard};

pub use self::change::FolderChange;
pub use self::index::{BLOCK, Fingerprint, FolderIndex, fingerprint, footprint, moved_path};
pub use self::recorder::{ALL, Consistency, MAX_PATH, Recorder, despite_mode};
use self::survey::Listing;
use self::writer::FolderWriter;
use crate::logs::CoreLogs;
use crate::state::StateTracker;
use donjon_store::Store;

/// Where the workload finds the folder.
pub const PATH: &str = "/data";
pub const JOURNAL: &str = "data";
/// The journal is rewritten when it is this much larger than twice the folder.
pub const SLACK: u64 = 16 << 20;
/// How long the folder may be too busy to be read at one moment, before that is a failure.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

thread_local!(static IS_RECORDING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread holds the recorder. If so, its file operations are the core's and not the
/// workload's.
pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

pub struct Folder {
    /// The enclave's memory limit, which the files must fit into.
    memory: u64,
    state: &'static StateTracker,
    logs: &'static CoreLogs,
    /// Locked before the recorder.
    writer: Mutex<FolderWriter>,
    recorder: Mutex<Recorder>,
    failure: Mutex<Option<Fault>>,
    /// Since when each sync has found the folder too busy, and whether that has been reported.
    unsettled: Mutex<Option<(Instant, bool)>>,
    last_comparison: Mutex<Duration>,
    /// The image's function that tells the recorder of every change that the image can still find.
    last_look: OnceLock<fn(&mut Recorder)>,
}

/// Held while a change is made, so that no sync sees half of it.
pub struct Recording<'a>(MutexGuard<'a, Recorder>);

impl Deref for Recording<'_> {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.0
    }
}

impl DerefMut for Recording<'_> {
    fn deref_mut(&mut self) -> &mut Recorder {
        &mut self.0
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        IS_RECORDING.set(false);
    }
}

impl Folder {
    pub(crate) fn new(memory: u64, state: &'static StateTracker, logs: &'static CoreLogs) -> Self {
        let (writer, failure, unsettled, last_comparison, last_look) = Default::default();
        let recorder = Recorder::new(memory).into();
        Self {
            memory,
            state,
            logs,
            writer,
            recorder,
            failure,
            unsettled,
            last_comparison,
            last_look,
        }
    }

    /// Returns false if the folder is being observed already.
    pub fn observe(&self, last_look: fn(&mut Recorder)) -> bool {
        self.last_look.set(last_look).is_ok()
    }

    pub fn lock(&self) -> Recording<'_> {
        let recording = Recording(self.recorder.lock());
        IS_RECORDING.set(true);
        recording
    }

    /// Calls `look`, which may give the recorder more hints, and then seals all changes that the
    /// recorder knows of. Returns true once they are on the host's disk. Returns false if they are
    /// less consistent than is `needed`. They then wait for the next sync.
    pub fn sync(
        &self,
        needed: Consistency,
        look: impl FnOnce(&mut Recorder),
    ) -> Result<bool, Fault> {
        let (store, mut writer) = (self.state.store()?, self.writer.lock());
        let (mut recorder, start) = (self.lock(), Instant::now());
        look(&mut recorder);
        let recorded = recorder.record(&mut |change| writer.push(store, change));
        drop(recorder);
        *self.last_comparison.lock() = start.elapsed();
        if recorded.as_ref().is_ok_and(|found| *found < needed) {
            self.note_unsettled();
            return Ok(false);
        }
        *self.unsettled.lock() = None;
        self.conclude(recorded.and_then(|_| writer.commit(store))).map(|()| true)
    }

    fn note_unsettled(&self) {
        let mut unsettled = self.unsettled.lock();
        let (since, is_reported) = unsettled.get_or_insert((Instant::now(), false));
        let is_news = since.elapsed() >= SETTLE_TIMEOUT && !std::mem::replace(is_reported, true);
        drop(unsettled);
        if is_news {
            self.report(&too_busy());
        }
    }

    fn is_overdue(&self) -> bool {
        self.unsettled.lock().is_some_and(|(_, is_reported)| is_reported)
    }

    /// Whether the folder is so busy that another sync would probably not complete either. That
    /// sync would only use up more of the disk.
    pub fn is_too_busy(&self) -> bool {
        self.is_overdue() && Listing::of_what_is_readable().busy_files() > 1
    }

    /// How long the last sync held up writers.
    pub fn last_comparison(&self) -> Duration {
        *self.last_comparison.lock()
    }

    /// Why changes are not being stored, if they are not.
    pub fn failure(&self) -> Option<Fault> {
        self.failure.lock().clone().or_else(|| self.is_overdue().then(too_busy))
    }

    /// Whether the last sync that got as far as storing has failed.
    pub fn has_failed(&self) -> bool {
        self.failure.lock().is_some()
    }

    /// The workload gets only an error number, so the reason is logged, once for each row of
    /// failures.
    fn conclude(&self, synced: Result<(), Fault>) -> Result<(), Fault> {
        let before = std::mem::replace(&mut *self.failure.lock(), synced.clone().err());
        if let (None, Err(fault)) = (before, &synced) {
            self.report(fault);
        }
        synced
    }

    /// Looks for changes that nobody has reported, and holds up no writer while it lists the files.
    pub fn scan_for_changes(&self) {
        let listing = Listing::of_what_is_readable();
        self.lock().note_settled(&listing);
    }

    /// Seals all that has been written so far, by whatever means, as of one moment.
    pub(crate) fn sync_all(&self) -> Result<(), Fault> {
        let Some(last_look) = self.last_look.get() else { return Ok(()) };
        until_settled(|| {
            self.sync(Consistency::Folder, |recorder| {
                last_look(recorder);
                recorder.survey_next();
            })
        })
    }

    /// The last sync. The recorder stays locked, so any later change blocks until the process ends.
    pub(crate) fn finish(&self, store: &Store) -> Result<(), Fault> {
        let Some(last_look) = self.last_look.get() else { return Ok(()) };
        if is_recording() {
            return Err(Fault::failed("the workload ended in the middle of a change to its files"));
        }
        let (mut writer, mut recorder) = (self.writer.lock(), self.lock());
        last_look(&mut recorder);
        recorder.survey_next();
        let recorded = until_settled(|| {
            Ok(recorder.record(&mut |change| writer.push(store, change))? == Consistency::Folder)
        });
        std::mem::forget(recorder);
        self.conclude(recorded.and_then(|()| writer.commit(store)))
    }

    pub(crate) fn restore(&self, store: &Store) -> Result<(), Fault> {
        let (_writer, mut recorder) = (self.writer.lock(), self.lock());
        let memory = self.memory;
        convert::to_paths(store, memory)?;
        restore::restore(store, restore::outline(store)?, memory).map(|it| recorder.resume(it))
    }

    /// Rewrites a journal that is mostly history. Writers wait meanwhile.
    pub fn compact(&self) {
        let (Ok(store), mut writer) = (self.state.store(), self.writer.lock()) else { return };
        if writer.may_be_outgrown(store) {
            writer.compact(store, &mut self.lock());
        }
    }

    fn report(&self, fault: &Fault) {
        self.logs.remark(&format!("changes to {PATH} are not being stored: {fault}"));
    }
}

/// Repeats `attempt` until it returns true, or `SETTLE_TIMEOUT` has passed.
pub fn until_settled(mut attempt: impl FnMut() -> Result<bool, Fault>) -> Result<(), Fault> {
    let mut first_failed: Option<Instant> = None;
    loop {
        let is_last = first_failed.is_some_and(|it| it.elapsed() >= SETTLE_TIMEOUT);
        if attempt()? {
            return Ok(());
        } else if is_last {
            return Err(too_busy());
        }
        first_failed.get_or_insert_with(Instant::now);
        std::thread::sleep(SETTLE_TIMEOUT / 100);
    }
}

/// For advice: where `/data` is a file system, and has none of this folder's limits.
fn platforms_with_volume() -> String {
    Platform::names_with(|it| it.starts_programs)
}

fn too_busy() -> Fault {
    Fault::failed(format!(
        "files in {PATH} keep changing by the workload's own system calls, so they cannot be read \
         at one moment; let its writers pause, raise `--memory`, or use `--platform {}`",
        platforms_with_volume()
    ))
}

/// Goes through the journal, until `visit` fails.
pub fn each_change<C: Cbor>(
    store: &Store,
    mut visit: impl FnMut(C) -> io::Result<()>,
) -> Result<(), Fault> {
    store.read(JOURNAL).try_for_each(|record| {
        let changes: Vec<C> = decode(&record?).map_err(Fault::state)?;
        changes.into_iter().try_for_each(&mut visit).map_err(unrestorable)
    })
}

fn unrestorable(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::OutOfMemory => outgrown(),
        _ => Fault::state(format!("the data folder cannot be restored: {error}")),
    }
}

pub fn outgrown() -> Fault {
    Fault::limit(
        "the data folder does not fit the memory limit; `donjon upgrade --memory` raises it",
    )
}
