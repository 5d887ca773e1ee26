//! Knows which descriptors and paths lead into the data folder, and reports changes to the core.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use donjon_core::enclave;
use donjon_core::folder::{self, Unsealed};
use donjon_protocol::fault::{Fault, FaultKind};
use parking_lot::Mutex;

use super::fail;

/// The launcher allows no higher descriptor.
const MAX_DESCRIPTORS: usize = 65536;

static IS_OBSERVED: AtomicBool = AtomicBool::new(false);
/// Counts changes, under the folder's lock.
static CHANGES: AtomicU64 = AtomicU64::new(0);
thread_local!(static UNOBSERVED: Cell<bool> = const { Cell::new(false) });
/// Lets writes to sockets and pipes pass without taking a lock.
static WATCHED: [AtomicBool; MAX_DESCRIPTORS] = [const { AtomicBool::new(false) }; _];
/// Locked only while the folder's own lock is held.
static FILES: Mutex<BTreeMap<c_int, OpenFile>> = Mutex::new(BTreeMap::new());

/// A file in the data folder that is open for writing.
#[derive(Clone)]
pub struct OpenFile {
    pub path: PathBuf,
    pub flags: c_int,
    /// Written through a stream or a mapping, unseen. It is recorded whole at each sync.
    pub opaque: bool,
}

/// For a named enclave, once the folder has been restored and before any workload runs. A core in
/// another process hears of every change from the kernel instead.
pub fn observe_data_folder() {
    IS_OBSERVED.store(donjon_core::started().is_some(), Release);
}

fn is_observed() -> bool {
    IS_OBSERVED.load(Acquire)
}

/// Runs the image's own changes to the folder, which are not the workload's data.
pub fn unobserved<T>(work: impl FnOnce() -> T) -> T {
    UNOBSERVED.set(true);
    let result = work();
    UNOBSERVED.set(false);
    result
}

pub fn is_watched(descriptor: c_int) -> bool {
    WATCHED.get(descriptor as usize).is_some_and(|watched| watched.load(Relaxed))
}

/// The absolute form of `path`, if it lies in the data folder. An enclave has no links.
///
/// # Safety
/// `path` is null or a C string.
pub unsafe fn locate(path: *const c_char) -> Option<PathBuf> {
    if path.is_null() || !is_observed() || UNOBSERVED.get() {
        return None;
    }
    // SAFETY: by the contract above.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()));
    normalize(path).filter(|path| path.starts_with(folder::PATH))
}

/// The absolute form of `path`, without `.` and `..`.
pub fn normalize(path: &Path) -> Option<PathBuf> {
    let mut absolute = PathBuf::new();
    for step in std::path::absolute(path).ok()?.components() {
        match step {
            Component::ParentDir => drop(absolute.pop()),
            step => absolute.push(step),
        }
    }
    Some(absolute)
}

/// One change to the folder. No other is made while this lives.
pub struct Observer<'a> {
    pub unsealed: &'a mut Unsealed,
    files: &'a mut BTreeMap<c_int, OpenFile>,
}

/// Makes a change and records it. `change` returns as a C function does.
pub fn observe<T: From<i8>>(paths: &[&Path], change: impl FnOnce(&mut Observer) -> T) -> T {
    let folder = &enclave().folder;
    // Unsealed changes take memory, so writers go at the pace of the host's disk.
    if folder.unsealed().is_large() && sync() != 0 {
        return T::from(-1);
    }
    let unsealed = &mut *folder.unsealed();
    if paths.iter().any(|path| path.to_str().is_none()) {
        return fail(libc::EILSEQ);
    }
    let is_or_holds = |path: &&Path| unsealed.excluded.iter().any(|file| file.starts_with(path));
    if paths.iter().any(is_or_holds) {
        return fail(libc::EROFS);
    }
    CHANGES.fetch_add(1, Relaxed);
    change(&mut Observer { unsealed, files: &mut FILES.lock() })
}

/// For what must succeed even when the host's disk is full.
pub fn observe_descriptors<T>(change: impl FnOnce(&mut Observer) -> T) -> T {
    let unsealed = &mut *enclave().folder.unsealed();
    CHANGES.fetch_add(1, Relaxed);
    change(&mut Observer { unsealed, files: &mut FILES.lock() })
}

impl Observer<'_> {
    pub fn file(&mut self, descriptor: c_int) -> Option<&mut OpenFile> {
        self.files.get_mut(&descriptor)
    }

    pub fn watch(&mut self, descriptor: c_int, file: OpenFile) {
        WATCHED[descriptor as usize].store(true, Relaxed);
        self.files.insert(descriptor, file);
    }

    pub fn forget(&mut self, descriptor: c_int) {
        if let Some(file) = self.files.remove(&descriptor) {
            WATCHED[descriptor as usize].store(false, Relaxed);
            self.record_if_opaque(&file);
        }
    }

    /// A mapping outlives its descriptor, so it is kept under a number that no descriptor has.
    pub fn mapped(&mut self, descriptor: c_int) {
        let Some(file) = self.files.get(&descriptor).cloned() else { return };
        if !self.files.range(..0).any(|(_, mapped)| mapped.path == file.path) {
            let unused = self.files.keys().next().map_or(0, |lowest| 0.min(*lowest)) - 1;
            self.files.insert(unused, OpenFile { opaque: true, ..file });
        }
    }

    /// What is written to a file that has lost its name can never be read after a restart.
    pub fn removed(&mut self, path: &Path) {
        self.files.retain(|descriptor, file| {
            if let (true, Some(watched)) = (file.path == path, WATCHED.get(*descriptor as usize)) {
                watched.store(false, Relaxed);
            }
            file.path != path
        });
    }

    pub fn renamed(&mut self, from: &Path, to: &Path) {
        self.removed(to);
        for file in self.files.values_mut() {
            if let Ok(rest) = file.path.strip_prefix(from) {
                file.path = to.components().chain(rest.components()).collect();
            }
        }
    }

    fn record_if_opaque(&mut self, file: &OpenFile) {
        if file.opaque {
            // Reading a file in memory fails only if the workload has made it unreadable.
            let _ = self.unsealed.push_whole(&file.path);
        }
    }
}

pub fn record_streams() {
    if !is_observed() {
        return;
    }
    observe_descriptors(|observer| {
        let files: Vec<_> = observer.files.values().filter(|file| file.opaque).cloned().collect();
        files.iter().for_each(|file| observer.record_if_opaque(file));
    });
}

/// Seals what has been seen to change, at no cost if nothing has. What goes through a stream or a
/// mapping is seen when that is closed or synced.
pub fn seal_changes() -> Result<(), Fault> {
    static SEALED: AtomicU64 = AtomicU64::new(0);
    if CHANGES.load(Relaxed) == SEALED.load(Relaxed) {
        return Ok(());
    }
    record_streams();
    let changes = CHANGES.load(Relaxed);
    enclave().folder.sync(enclave().store()?)?;
    SEALED.fetch_max(changes, Relaxed);
    Ok(())
}

/// Seals every change so far, whichever file was named. Returns as `fsync` does.
pub fn sync() -> c_int {
    if !is_observed() {
        return 0;
    }
    record_streams();
    let synced = enclave().store().and_then(|store| enclave().folder.sync(store));
    // The workload gets only a number, so the log says why: once for each spell of failures.
    static FAILING: AtomicBool = AtomicBool::new(false);
    if let (false, Err(fault)) = (FAILING.swap(synced.is_err(), Relaxed), &synced) {
        enclave().remark(&fault.message);
    }
    match synced {
        Ok(()) => 0,
        Err(fault) if fault.kind == FaultKind::Limit => fail(libc::ENOSPC),
        Err(_) => fail(libc::EIO),
    }
}
