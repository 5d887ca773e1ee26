//! The other ways in which C code changes files. Inside the C library they bypass the stand-ins
//! for `open` and `write`, so each has a stand-in of its own here.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint};
use std::fs::{self, File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use donjon_c_library::stand_in;
use donjon_core::folder;
use libc::{AT_FDCWD, FILE, mode_t, off_t, size_t, ssize_t};

use crate::CStrPtr;
use crate::functions::renamed;
use crate::observer::{is_watched, locate, observe_anyway};

/// A path that means `name` in the open `folder`. `None` if the descriptor is needed to find
/// the file, and is not of a folder within the data folder.
///
/// # Safety
/// `name` is null or a C string.
pub unsafe fn in_folder(folder: c_int, name: CStrPtr) -> Option<CString> {
    thread_local!(static LAST: RefCell<PathBuf> = RefCell::default());
    // SAFETY: `name` is not null here, so the caller vouches that it is a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    if folder == AT_FDCWD || name.to_bytes().starts_with(b"/") {
        return Some(name.into());
    }
    // SAFETY: the literal is a C string. The call tells whether changes are observed at all.
    unsafe { locate(c"/data".as_ptr()) }.filter(|_| folder >= 0 && !name.is_empty())?;
    // SAFETY: the descriptor is not -1. It is only asked for its metadata, and is never closed.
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
    fn mkdirat(folder: c_int, name: CStrPtr, mode: mode_t) -> c_int => |real| {
        // SAFETY: the caller of `mkdirat` passes a C string as `name`.
        match unsafe { in_folder(folder, name) } {
            // SAFETY: `path` is a C string that outlives the call.
            Some(path) => unsafe { libc::mkdir(path.as_ptr(), mode) },
            // SAFETY: `name` is still the caller's C string, and the kernel checks `folder`.
            None => unsafe { real(folder, name, mode) },
        }
    }
}

stand_in! {
    fn unlinkat(folder: c_int, name: CStrPtr, flags: c_int) -> c_int => |real| {
        // SAFETY: the caller of `unlinkat` passes a C string as `name`.
        match (unsafe { in_folder(folder, name) }, flags) {
            // SAFETY: `path` is a C string that outlives the call.
            (Some(path), 0) => unsafe { libc::unlink(path.as_ptr()) },
            // SAFETY: `path` is a C string that outlives the call.
            (Some(path), libc::AT_REMOVEDIR) => unsafe { libc::rmdir(path.as_ptr()) },
            // SAFETY: `name` is still the caller's C string, and the kernel checks the rest.
            _ => unsafe { real(folder, name, flags) },
        }
    }
}

stand_in! {
    fn renameat(from: c_int, old: CStrPtr, to: c_int, new: CStrPtr) -> c_int => |real| {
        // SAFETY: the caller of `renameat` passes C strings as `old` and `new`.
        match unsafe { (in_folder(from, old), in_folder(to, new)) } {
            // SAFETY: both paths are C strings that outlive the call.
            (Some(old), Some(new)) => unsafe { libc::rename(old.as_ptr(), new.as_ptr()) },
            // SAFETY: these are still the caller's C strings, and the kernel checks the folders.
            _ => unsafe { real(from, old, to, new) },
        }
    }
}

stand_in! {
    /// Gramine lacks this call. The stand-in does all but an exchange, which still fails.
    fn renameat2(from: c_int, old: CStrPtr, to: c_int, new: CStrPtr, flags: c_uint) -> c_int => |real| {
        // SAFETY: the caller of `renameat2` passes C strings as `old` and `new`.
        let paths = unsafe { (in_folder(from, old), in_folder(to, new)) };
        let result = match (paths, flags) {
            ((Some(old), Some(new)), 0 | libc::RENAME_NOREPLACE) => {
                // SAFETY: both paths are C strings that outlive the call.
                unsafe { renamed(old.as_ptr(), new.as_ptr(), flags == 0) }
            }
            _ => None,
        };
        // SAFETY: these are still the caller's C strings, and the kernel checks the rest.
        result.unwrap_or_else(|| unsafe { real(from, old, to, new, flags) })
    }
}

stand_in! {
    /// An enclave has no links, so `AT_SYMLINK_NOFOLLOW`, the only flag, changes nothing.
    fn fchmodat(folder: c_int, name: CStrPtr, mode: mode_t, flags: c_int) -> c_int => |real| {
        // SAFETY: the caller of `fchmodat` passes a C string as `name`, and `in_folder` gives one.
        let path =
            unsafe { in_folder(folder, name).filter(|path| locate(path.as_ptr()).is_some()) };
        match path {
            // SAFETY: `path` is a C string that outlives the call.
            Some(path) => unsafe { libc::chmod(path.as_ptr(), mode) },
            // SAFETY: `name` is still the caller's C string, and the kernel checks `folder`.
            None => unsafe { real(folder, name, mode, flags) },
        }
    }
}

stand_in! {
    fn creat | creat64(name: CStrPtr, mode: mode_t) -> c_int => {
        // SAFETY: the caller of `creat` passes a C string, and the mode that `O_CREAT` needs.
        unsafe { libc::open(name, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC, mode) }
    }
}

stand_in! {
    /// `_FORTIFY_SOURCE` turns an `open` without a mode into this.
    fn __open_2 | __open64_2(name: CStrPtr, flags: c_int) -> c_int => {
        // SAFETY: the caller passes a C string, and a mode is given in case the flags need one.
        unsafe { libc::open(name, flags, 0) }
    }
}

stand_in! {
    /// `_FORTIFY_SOURCE` turns an `openat` without a mode into this.
    fn __openat_2 | __openat64_2(folder: c_int, name: CStrPtr, flags: c_int) -> c_int => {
        // SAFETY: the caller passes a C string, and a mode is given in case the flags need one.
        unsafe { libc::openat(folder, name, flags, 0) }
    }
}

stand_in! {
    fn mkostemps | mkostemps64(name: *mut c_char, suffix: c_int, flags: c_int) -> c_int => |real| {
        // SAFETY: the caller passes a template, which is a C string that may be written to.
        let unseen = unsafe { real(name, suffix, flags) };
        // SAFETY: the template has been filled in, and is still a C string.
        if unseen < 0 || unsafe { locate(name) }.is_none() {
            return unseen;
        }
        // SAFETY: the descriptor has just been opened, and the caller has not been given it.
        unsafe { libc::close(unseen) };
        // SAFETY: `name` is a C string. The file exists, so `open` makes no use of a mode.
        unsafe { libc::open(name, flags & !libc::O_ACCMODE | libc::O_RDWR) }
    }
}

stand_in! {
    fn mkstemp | mkstemp64(name: *mut c_char) -> c_int => {
        // SAFETY: `mkstemp` takes the same writable template as `mkostemps` with no suffix.
        unsafe { mkostemps(name, 0, 0) }
    }
}

stand_in! {
    fn mkostemp | mkostemp64(name: *mut c_char, flags: c_int) -> c_int => {
        // SAFETY: `mkostemp` takes the same writable template as `mkostemps` with no suffix.
        unsafe { mkostemps(name, 0, flags) }
    }
}

stand_in! {
    fn mkstemps | mkstemps64(name: *mut c_char, suffix: c_int) -> c_int => {
        // SAFETY: `mkstemps` takes the same writable template and suffix as `mkostemps`.
        unsafe { mkostemps(name, suffix, 0) }
    }
}

stand_in! {
    fn mkdtemp(name: *mut c_char) -> *mut c_char => |real| {
        // SAFETY: the caller passes a template, which is a C string that may be written to.
        let made = unsafe { real(name) };
        // SAFETY: `mkdtemp` returns null, or the template filled in.
        if let Some(path) = unsafe { locate(made) } {
            observe_anyway(|observer| observer.recorder.touch(&path, 0..0));
        }
        made
    }
}

/// For a file whose later writes bypass the stand-ins, like those to a file from `fopen`.
fn compare_at_each_sync(descriptor: c_int) {
    if is_watched(descriptor) {
        observe_anyway(|observer| observer.amend(descriptor, |file| file.has_stream = true));
    }
}

stand_in! {
    fn fdopen(file: c_int, mode: CStrPtr) -> *mut FILE => |real| {
        compare_at_each_sync(file);
        // SAFETY: the caller passes a C string as `mode`, and gives the descriptor to the stream.
        unsafe { real(file, mode) }
    }
}

stand_in! {
    fn sendfile | sendfile64(to: c_int, from: c_int, at: *mut off_t, size: size_t) -> ssize_t
    => |real| {
        compare_at_each_sync(to);
        // SAFETY: the caller of `sendfile` passes null as `at`, or an offset that may be written
        // to.
        unsafe { real(to, from, at, size) }
    }
}
