//! The sealed data folder, where there is no FUSE to serve it through.
//!
//! Its files live in the enclave's memory. The image reports each change to them, and the changes
//! go into a journal in their order, so what survives a crash is the folder as it stood at some
//! moment since the last sync. A write costs the same however large the folder is.

mod change;
pub mod convert;

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;

use donjon_protocol::encoding::{Cbor, decode};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::CHUNK;
use parking_lot::{Mutex, MutexGuard};

pub use self::change::Change;
use crate::store::{Encoded, Store};

/// Where the workload finds the folder.
pub const PATH: &str = "/data";
pub const JOURNAL: &str = "data";
/// About how much goes into one record. Unsynced changes past this are sealed without delay.
const RECORD: usize = 3 << 19;
/// The journal is rewritten when it is this much larger than twice the folder.
pub const SLACK: u64 = 16 << 20;

/// Changes that are not sealed yet. Hold it while making a change, so that the order is true.
#[derive(Default)]
pub struct Unsealed {
    changes: VecDeque<Change>,
    size: usize,
    /// Files that lie in the folder but belong to a deployment, which brings them at each boot.
    pub excluded: BTreeSet<PathBuf>,
}

impl Unsealed {
    pub fn push(&mut self, change: Change) {
        self.size += change.size();
        self.changes.push_back(change);
    }

    pub fn push_write(&mut self, path: &Path, offset: u64, bytes: &[u8]) {
        for (offset, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            self.push(Change::Write(path.into(), offset, chunk.to_vec().into()));
        }
    }

    /// Records a file as it is now, where its changes could not be followed. It is written over
    /// and not emptied first, so a crash half-way spares what was synced and has not changed.
    pub fn push_whole(&mut self, path: &Path) -> io::Result<()> {
        let contents = fs::read(path)?;
        self.push_write(path, 0, &contents);
        self.push(Change::Resize(path.into(), contents.len() as u64));
        Ok(())
    }

    pub fn is_large(&self) -> bool {
        self.size > RECORD
    }

    fn take_record(&mut self) -> Vec<Change> {
        let mut record = Vec::new();
        let goal = self.size.saturating_sub(RECORD);
        while self.size > goal
            && let Some(change) = self.changes.pop_front()
        {
            self.size -= change.size();
            record.push(change);
        }
        record
    }
}

pub struct Folder {
    unsealed: Mutex<Unsealed>,
    /// Held while sealing, so that records keep their order while writers carry on.
    sealing: Mutex<()>,
    rewrite_at: AtomicU64,
    sealer: mpsc::SyncSender<()>,
}

impl Folder {
    pub(crate) fn new(sealer: mpsc::SyncSender<()>) -> Self {
        let rewrite_at = AtomicU64::new(u64::MAX);
        Self { unsealed: Mutex::default(), sealing: Mutex::default(), rewrite_at, sealer }
    }

    pub fn unsealed(&self) -> MutexGuard<'_, Unsealed> {
        let _ = self.sealer.try_send(());
        self.unsealed.lock()
    }

    /// Returns once every change made before the call is on the host's disk.
    pub fn sync(&self, store: &Store) -> Result<(), Fault> {
        let _in_order = self.sealing.lock();
        let mut owed = self.unsealed.lock().changes.len();
        while owed > 0 {
            let record = self.unsealed.lock().take_record();
            owed = owed.saturating_sub(record.len());
            if let Err(fault) = store.append(JOURNAL, Encoded(&record)) {
                let mut unsealed = self.unsealed.lock();
                unsealed.size += record.iter().map(Change::size).sum::<usize>();
                record.into_iter().rev().for_each(|change| unsealed.changes.push_front(change));
                return Err(fault);
            }
        }
        Ok(())
    }

    pub(crate) fn restore(&self, store: &Store) -> Result<(), Fault> {
        restore(store, crate::enclave().identity.limits.memory)?;
        self.plan_rewrite(tree_size(Path::new(PATH)).map_err(unrestorable)?);
        Ok(())
    }

    /// Rewrites a journal that is mostly history. Writers wait meanwhile.
    pub(crate) fn compact(&self, store: &Store) {
        if store.size(JOURNAL) < self.rewrite_at.load(Ordering::Relaxed) {
            return;
        }
        let live = tree_size(Path::new(PATH)).unwrap_or(0);
        if store.size(JOURNAL) < 2 * live + SLACK {
            return self.plan_rewrite(live);
        }
        let _in_order = self.sealing.lock();
        let mut unsealed = self.unsealed.lock();
        match snapshot(store, &unsealed.excluded) {
            Ok(()) => {
                (unsealed.changes, unsealed.size) = (VecDeque::new(), 0);
                self.plan_rewrite(live);
            }
            Err(_) => self.rewrite_at.store(store.size(JOURNAL) + SLACK, Ordering::Relaxed),
        }
    }

    fn plan_rewrite(&self, live: u64) {
        self.rewrite_at.store(2 * live + SLACK, Ordering::Relaxed);
    }
}

fn restore(store: &Store, capacity: u64) -> Result<(), Fault> {
    let (mut replay, mut has_edits) = (Replay::default(), false);
    let replayed = each_change(store, |change| {
        has_edits = matches!(change, Change::Edit(..));
        replay.apply(change)
    });
    drop(replay);
    if has_edits { convert::restore(store, Path::new(PATH), capacity) } else { replayed }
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
        io::ErrorKind::StorageFull => Fault::limit(
            "the data folder does not fit the memory limit; `donjon upgrade --memory` raises it",
        ),
        _ => Fault::state(format!("the data folder cannot be restored: {error}")),
    }
}

fn snapshot(store: &Store, excluded: &BTreeSet<PathBuf>) -> Result<(), Fault> {
    let mut draft = store.draft()?;
    let mut batch = Unsealed::default();
    let described = describe(Path::new(PATH), excluded, &mut |change| {
        batch.push(change);
        match batch.is_large() {
            true => draft.push(Encoded(batch.take_record())).map_err(io::Error::other),
            false => Ok(()),
        }
    });
    described.map_err(Fault::host)?;
    draft.push(Encoded(batch.take_record()))?;
    store.commit(|change| change.install(JOURNAL, draft))
}

/// Emits the changes that make `path` what it is.
fn describe(
    path: &Path,
    excluded: &BTreeSet<PathBuf>,
    emit: &mut dyn FnMut(Change) -> io::Result<()>,
) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if excluded.contains(path) || path.to_str().is_none() {
        return Ok(());
    } else if metadata.is_dir() {
        emit(Change::Directory(path.into()))?;
        fs::read_dir(path)?.try_for_each(|entry| describe(&entry?.path(), excluded, emit))?;
    } else if metadata.is_file() {
        emit(Change::Resize(path.into(), 0))?;
        let file = File::open(path)?;
        for offset in (0..metadata.len()).step_by(CHUNK) {
            let mut chunk = Vec::with_capacity(CHUNK);
            (&file).take(CHUNK as u64).read_to_end(&mut chunk)?;
            if chunk.iter().any(|byte| *byte != 0) {
                emit(Change::Write(path.into(), offset, chunk.into()))?;
            }
        }
        emit(Change::Resize(path.into(), metadata.len()))?;
    } else {
        return Ok(());
    }
    emit(Change::Mode(path.into(), metadata.permissions().mode() & 0o777))
}

/// Gramine cannot rename a folder. If that is the `error`, this moves what is in it instead.
pub fn move_folder(error: io::Error, from: &Path, to: &Path) -> io::Result<()> {
    if error.kind() != io::ErrorKind::Unsupported {
        return Err(error);
    }
    if to.starts_with(from) {
        return Err(rustix::io::Errno::INVAL.into());
    }
    if to.exists() {
        fs::remove_dir(to)?;
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        fs::rename(&from, &to).or_else(|error| move_folder(error, &from, &to))?;
    }
    fs::remove_dir(from)
}

fn tree_size(path: &Path) -> io::Result<u64> {
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_dir() {
        return Ok(metadata.len() + 128);
    }
    fs::read_dir(path)?.map(|entry| tree_size(&entry?.path())).sum()
}

#[derive(Default)]
struct Replay {
    /// Most writes go to the same file as the one before.
    last: Option<(PathBuf, File)>,
}

impl Replay {
    fn apply(&mut self, change: Change) -> io::Result<()> {
        if matches!(change, Change::Rename(..) | Change::Remove(_)) {
            self.last = None;
        }
        let applied = match change {
            Change::Resize(path, length) => self.file(path).and_then(|it| it.set_len(length)),
            Change::Write(path, offset, bytes) => {
                self.file(path).and_then(|it| it.write_all_at(&bytes, offset))
            }
            Change::Directory(path) => fs::create_dir_all(path),
            Change::Rename(from, to) => {
                fs::rename(&from, &to).or_else(|error| move_folder(error, &from, &to))
            }
            Change::Remove(path) if path.is_dir() => fs::remove_dir_all(path),
            Change::Remove(path) => fs::remove_file(path),
            // The owner's bits stay set, or a later change could not be made.
            Change::Mode(path, mode) => {
                let own = if path.is_dir() { 0o700 } else { 0o600 };
                fs::set_permissions(path, fs::Permissions::from_mode(mode | own))
            }
            Change::Edit(..) => Err(io::ErrorKind::Unsupported.into()),
        };
        // A change may concern a file that a deployment brings, which is not here yet, or a folder
        // that was made unseen. Neither must cost all the rest.
        applied.or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
    }

    fn file(&mut self, path: PathBuf) -> io::Result<&File> {
        let last = match self.last.take() {
            Some(last) if last.0 == path => last,
            _ => {
                let file = File::options().write(true).create(true).truncate(false).open(&path)?;
                (path, file)
            }
        };
        Ok(&self.last.insert(last).1)
    }
}
