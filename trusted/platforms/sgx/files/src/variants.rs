//! The other ways in which C code changes files. The C library takes them past its own `open` and
//! `write`, so each is led to a stand-in here.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint};
use std::fs::{self, File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use donjon_core::folder;
use libc::{AT_FDCWD, FILE, mode_t, off_t, size_t, ssize_t};

use crate::observer::{is_watched, locate, observe_anyway};

type Name = *const c_char;

/// A name for `name` in the open `folder`, unless that lies outside the data folder.
///
/// # Safety
/// `name` is null or a C string.
pub unsafe fn in_folder(folder: c_int, name: Name) -> Option<CString> {
    thread_local!(static LAST: RefCell<PathBuf> = RefCell::default());
    // SAFETY: by the contract above.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    if folder == AT_FDCWD || name.to_bytes().starts_with(b"/") {
        return Some(name.into());
    }
    // SAFETY: it is a C string. This asks whether changes are observed at all.
    unsafe { locate(c"/data".as_ptr()) }.filter(|_| folder >= 0 && !name.is_empty())?;
    // SAFETY: the descriptor is only asked about, and is not closed.
    let wanted = ManuallyDrop::new(unsafe { File::from_raw_fd(folder) }).metadata().ok()?;
    // An enclave has no `/proc` to give a descriptor's path.
    let last = LAST.try_with(RefCell::take).ok().filter(|last| is_same(last, &wanted));
    let found = last.or_else(|| search(folder::PATH.into(), &wanted))?;
    let path = found.join(OsStr::from_bytes(name.to_bytes()));
    let _ = LAST.try_with(|last| last.replace(found));
    CString::new(path.into_os_string().into_vec()).ok()
}

fn is_same(path: &Path, wanted: &Metadata) -> bool {
    fs::metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (wanted.dev(), wanted.ino()))
}

fn search(folder: PathBuf, wanted: &Metadata) -> Option<PathBuf> {
    if is_same(&folder, wanted) {
        return Some(folder);
    }
    let entries = fs::read_dir(folder).ok()?.flatten();
    let mut folders = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
    folders.find_map(|entry| search(entry.path(), wanted))
}

stand_in! {
    fn mkdirat(folder: c_int, name: Name, mode: mode_t) -> c_int => |real| {
        match in_folder(folder, name) {
            Some(path) => libc::mkdir(path.as_ptr(), mode),
            None => real(folder, name, mode),
        }
    }
}

stand_in! {
    fn unlinkat(folder: c_int, name: Name, flags: c_int) -> c_int => |real| {
        match (in_folder(folder, name), flags) {
            (Some(path), 0) => libc::unlink(path.as_ptr()),
            (Some(path), libc::AT_REMOVEDIR) => libc::rmdir(path.as_ptr()),
            _ => real(folder, name, flags),
        }
    }
}

stand_in! {
    fn renameat(from: c_int, old: Name, to: c_int, new: Name) -> c_int => |real| {
        match (in_folder(from, old), in_folder(to, new)) {
            (Some(old), Some(new)) => libc::rename(old.as_ptr(), new.as_ptr()),
            _ => real(from, old, to, new),
        }
    }
}

stand_in! {
    /// Gramine lacks this. Only an exchange is left to fail there.
    fn renameat2(from: c_int, old: Name, to: c_int, new: Name, flags: c_uint) -> c_int => |real| {
        let renamed = match (in_folder(from, old), in_folder(to, new), flags) {
            (Some(old), Some(new), 0 | libc::RENAME_NOREPLACE) => {
                crate::functions::renamed(old.as_ptr(), new.as_ptr(), flags == 0)
            }
            _ => None,
        };
        renamed.unwrap_or_else(|| real(from, old, to, new, flags))
    }
}

stand_in! {
    /// There are no links, so the one flag changes nothing.
    fn fchmodat(folder: c_int, name: Name, mode: mode_t, flags: c_int) -> c_int => |real| {
        match in_folder(folder, name).filter(|path| locate(path.as_ptr()).is_some()) {
            Some(path) => libc::chmod(path.as_ptr(), mode),
            None => real(folder, name, mode, flags),
        }
    }
}

stand_in! {
    fn creat | creat64(name: Name, mode: mode_t) -> c_int
    => |_real| libc::open(name, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC, mode)
}

// What `_FORTIFY_SOURCE` makes of these.
stand_in!(fn __open_2 | __open64_2(name: Name, flags: c_int) -> c_int => |_real| libc::open(name, flags, 0));

stand_in! {
    fn __openat_2 | __openat64_2(folder: c_int, name: Name, flags: c_int) -> c_int
    => |_real| libc::openat(folder, name, flags, 0)
}

stand_in! {
    fn mkostemps | mkostemps64(name: *mut c_char, suffix: c_int, flags: c_int) -> c_int => |real| {
        let unseen = real(name, suffix, flags);
        if unseen < 0 || locate(name).is_none() {
            return unseen;
        }
        libc::close(unseen);
        libc::open(name, flags & !libc::O_ACCMODE | libc::O_RDWR)
    }
}

stand_in!(fn mkstemp | mkstemp64(name: *mut c_char) -> c_int => |_real| mkostemps(name, 0, 0));

stand_in! {
    fn mkostemp | mkostemp64(name: *mut c_char, flags: c_int) -> c_int
    => |_real| mkostemps(name, 0, flags)
}

stand_in! {
    fn mkstemps | mkstemps64(name: *mut c_char, suffix: c_int) -> c_int
    => |_real| mkostemps(name, suffix, 0)
}

stand_in! {
    fn mkdtemp(name: *mut c_char) -> *mut c_char => |real| {
        let made = real(name);
        if let Some(path) = locate(made) {
            observe_anyway(|observer| observer.recorder.touch(&path, 0..0));
        }
        made
    }
}

/// From now on the file is compared at each sync, as one that `fopen` opened is.
fn lose_sight_of(descriptor: c_int) {
    if is_watched(descriptor) {
        observe_anyway(|observer| observer.amend(descriptor, |file| file.has_stream = true));
    }
}

stand_in! {
    fn fdopen(file: c_int, mode: Name) -> *mut FILE => |real| {
        lose_sight_of(file);
        real(file, mode)
    }
}

stand_in! {
    fn sendfile | sendfile64(to: c_int, from: c_int, at: *mut off_t, size: size_t) -> ssize_t
    => |real| {
        lose_sight_of(to);
        real(to, from, at, size)
    }
}
