//! Knows which descriptors and paths lead into the data folder, and reports changes to the core.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use donjon_core::folder::{self, Recorder, moved_path};
use parking_lot::Mutex;

use crate::mappings::Mappings;
use crate::{errno, returned, sealing};

/// The launcher allows no higher descriptor.
const MAX_DESCRIPTORS: usize = 65536;

pub static IS_OBSERVED: AtomicBool = AtomicBool::new(false);
/// Lets writes to sockets and pipes pass without taking a lock.
static WATCHED: [AtomicBool; MAX_DESCRIPTORS] = [const { AtomicBool::new(false) }; _];
static STREAMS: AtomicUsize = AtomicUsize::new(0);
/// Locked only while the recorder is held.
static OPEN: Mutex<(BTreeMap<c_int, OpenFile>, Mappings)> =
    Mutex::new((BTreeMap::new(), Mappings::new()));

/// A file in the data folder that is open for writing.
#[derive(Clone)]
pub struct OpenFile {
    pub path: PathBuf,
    pub flags: c_int,
    /// The C library's writes to this file bypass the stand-ins, so it is compared at each sync.
    pub has_stream: bool,
}

/// Whether what this thread does to files is the workload's doing, and is to be sealed.
pub fn is_observed() -> bool {
    IS_OBSERVED.load(Acquire) && !folder::is_recording()
}

pub fn is_watched(descriptor: c_int) -> bool {
    WATCHED.get(descriptor as usize).is_some_and(|watched| watched.load(Relaxed)) && is_observed()
}

pub fn has_streams() -> bool {
    STREAMS.load(Relaxed) > 0
}

/// The absolute form of `path`, if it lies in the data folder. An enclave has no links.
///
/// # Safety
/// `path` is null or a C string.
pub unsafe fn locate(path: *const c_char) -> Option<PathBuf> {
    if path.is_null() || !is_observed() {
        return None;
    }
    // SAFETY: `path` is not null here, so the caller vouches that it is a C string.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()));
    let absolute = normalize(path);
    if absolute.is_none() && !path.as_os_str().is_empty() {
        // The working directory is too deep to be named.
        crate::raw::expect_unseen_changes();
    }
    absolute.filter(|path| path.starts_with(folder::PATH))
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

/// Held while one change is made to the folder. No other change is made meanwhile.
pub struct Observer<'a> {
    pub recorder: &'a mut Recorder,
    pub mappings: &'a mut Mappings,
    files: &'a mut BTreeMap<c_int, OpenFile>,
}

/// Makes a change, unless the last ones could not be stored. Returns as a C function does.
pub fn observe<T: From<i8>>(mut change: impl FnMut(&mut Observer) -> io::Result<T>) -> T {
    let caught_up =
        if donjon_core::global().data.folder.has_failed() { sealing::catch_up() } else { Ok(()) };
    returned(caught_up.and_then(|()| match observe_anyway(&mut change) {
        // Deleted files count against the limit until the next sync, so sync and try again.
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            sealing::catch_up()?;
            observe_anyway(change).inspect_err(report_if_full)
        }
        result => result,
    }))
}

fn report_if_full(error: &io::Error) {
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    if error.kind() == io::ErrorKind::StorageFull && !IS_REPORTED.swap(true, Relaxed) {
        donjon_core::global().logs.remark(&format!("a write was refused: {}", folder::outgrown()));
    }
}

/// Like [`observe`], for a change that must succeed even when the host's disk is full.
pub fn observe_anyway<T>(change: impl FnOnce(&mut Observer) -> T) -> T {
    let recorder = &mut *donjon_core::global().data.folder.lock();
    sealing::count_change();
    with_recorder(recorder, change)
}

pub fn with_recorder<T>(recorder: &mut Recorder, work: impl FnOnce(&mut Observer) -> T) -> T {
    let (files, mappings) = &mut *OPEN.lock();
    work(&mut Observer { recorder, mappings, files })
}

impl Observer<'_> {
    /// Fails unless the workload may change the file or folder at `path`.
    pub fn check_writable(&self, path: &Path) -> io::Result<()> {
        match path.as_os_str().len() {
            length if length > folder::MAX_PATH => errno(libc::ENAMETOOLONG),
            _ if self.recorder.is_or_holds_provided(path) => errno(libc::EROFS),
            _ => Ok(()),
        }
    }

    pub fn reserve(&mut self, length: u64) -> io::Result<()> {
        if self.recorder.reserve(length) { Ok(()) } else { errno(libc::ENOSPC) }
    }

    pub fn file(&self, descriptor: c_int) -> Option<OpenFile> {
        self.files.get(&descriptor).cloned()
    }

    pub fn watch(&mut self, descriptor: c_int, mut file: OpenFile) {
        self.forget(descriptor);
        file.has_stream |= descriptor <= libc::STDERR_FILENO;
        STREAMS.fetch_add(file.has_stream.into(), Relaxed);
        WATCHED[descriptor as usize].store(true, Relaxed);
        self.files.insert(descriptor, file);
    }

    pub fn amend(&mut self, descriptor: c_int, amend: impl FnOnce(&mut OpenFile)) {
        if let Some(mut file) = self.file(descriptor) {
            amend(&mut file);
            self.watch(descriptor, file);
        }
    }

    pub fn forget(&mut self, descriptor: c_int) {
        if let Some(file) = self.files.remove(&descriptor) {
            WATCHED[descriptor as usize].store(false, Relaxed);
            STREAMS.fetch_sub(file.has_stream.into(), Relaxed);
            report_stream(self.recorder, &file);
        }
    }

    pub fn report_streams(&mut self) {
        self.files.values().for_each(|file| report_stream(self.recorder, file));
    }

    /// What is written to a file that has lost its name can never be read after a restart.
    pub fn removed(&mut self, path: &Path) {
        let nameless = self.files.iter().filter(|(_, file)| file.path == path);
        for descriptor in Vec::from_iter(nameless.map(|(descriptor, _)| *descriptor)) {
            self.forget(descriptor);
        }
        self.mappings.removed(path);
    }

    pub fn renamed(&mut self, from: &Path, to: &Path) {
        self.removed(to);
        self.files.values_mut().for_each(|file| file.path = moved_path(&file.path, from, to));
        self.mappings.renamed(from, to);
        self.recorder.rename(from, to);
    }
}

fn report_stream(recorder: &mut Recorder, file: &OpenFile) {
    match (file.has_stream, file.flags & libc::O_APPEND) {
        (false, _) => {}
        (true, 0) => recorder.suspect(&file.path),
        // A stream that only appends changes the file's length with every write.
        (true, _) => recorder.touch(&file.path, 0..0),
    }
}
