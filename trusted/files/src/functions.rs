//! The functions that change files. Outside the data folder each is the C library's own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::PathBuf;

use donjon_core::folder::{Change, move_folder};
use libc::{FILE, iovec, mode_t, off_t, size_t, ssize_t};

use super::observer::{
    OpenFile, is_watched, locate, observe, observe_descriptors, sync, unobserved,
};
use super::{bytes, fail};

type Name = *const c_char;

fn size_of_file(descriptor: c_int) -> u64 {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: all zeros are a valid `stat`, and `fstat` writes no more than one.
    unsafe {
        libc::fstat(descriptor, status.as_mut_ptr());
        status.assume_init().st_size as u64
    }
}

fn position_in(descriptor: c_int) -> u64 {
    // SAFETY: it only asks for the position.
    unsafe { libc::lseek(descriptor, 0, libc::SEEK_CUR) as u64 }
}

fn opened(path: PathBuf, flags: c_int, opaque: bool, open: impl FnOnce() -> c_int) -> c_int {
    observe(&[&path], |observer| {
        let descriptor = open();
        if descriptor >= 0 {
            observer.unsealed.push(Change::Resize(path.clone(), size_of_file(descriptor)));
            observer.watch(descriptor, OpenFile { path: path.clone(), flags, opaque });
        }
        descriptor
    })
}

/// `O_TMPFILE` includes `O_DIRECTORY`. It names a folder, and its file is never in one.
fn can_change(flags: c_int) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
        && flags & (libc::O_DIRECTORY | libc::O_PATH) == 0
}

// These two are variadic. On x86-64 the optional argument travels as a fixed one would.
stand_in! {
    fn open | open64(name: Name, flags: c_int, mode: mode_t) -> c_int => |real| {
        match can_change(flags).then(|| locate(name)).flatten() {
            Some(path) => opened(path, flags, false, || real(name, flags, mode)),
            None => real(name, flags, mode),
        }
    }
}

stand_in! {
    fn openat | openat64(folder: c_int, name: Name, flags: c_int, mode: mode_t) -> c_int => |real| {
        match can_change(flags).then(|| crate::variants::in_folder(folder, name)).flatten() {
            Some(path) => open(path.as_ptr(), flags, mode),
            None => real(folder, name, flags, mode),
        }
    }
}

stand_in! {
    fn fopen | fopen64(name: Name, mode: Name) -> *mut FILE => |real| {
        let writes = CStr::from_ptr(mode).to_bytes().iter().any(|letter| b"wa+".contains(letter));
        let Some(path) = writes.then(|| locate(name)).flatten() else { return real(name, mode) };
        let mut stream = std::ptr::null_mut();
        opened(path, 0, true, || {
            stream = real(name, mode);
            if stream.is_null() { -1 } else { libc::fileno(stream) }
        });
        stream
    }
}

/// `pieces` is called only after a write that succeeded, so its pointers are good.
fn written<'a, Pieces: IntoIterator<Item = &'a [u8]>>(
    descriptor: c_int,
    offset: Option<off_t>,
    pieces: impl FnOnce(usize) -> Pieces,
    write: impl FnOnce() -> ssize_t,
) -> ssize_t {
    if !is_watched(descriptor) {
        return write();
    }
    let mut must_sync = false;
    let result = observe(&[], |observer| {
        let result = write();
        let (Ok(mut left @ 1..), Some(file)) = (usize::try_from(result), observer.file(descriptor))
        else {
            return result;
        };
        let (path, flags) = (file.path.clone(), file.flags);
        must_sync = flags & libc::O_DSYNC != 0;
        let mut offset = match offset {
            _ if flags & libc::O_APPEND != 0 => {
                size_of_file(descriptor).saturating_sub(left as u64)
            }
            Some(offset) => offset as u64,
            None => position_in(descriptor).saturating_sub(left as u64),
        };
        for piece in pieces(left) {
            let piece = &piece[..piece.len().min(left)];
            observer.unsealed.push_write(&path, offset, piece);
            offset += piece.len() as u64;
            left -= piece.len();
        }
        result
    });
    if must_sync && sync() != 0 { -1 } else { result }
}

/// # Safety
/// `vector` points to `count` valid pieces.
unsafe fn pieces<'a>(vector: *const iovec, count: c_int) -> impl Iterator<Item = &'a [u8]> {
    // SAFETY: by the contract above.
    (0..count as usize).map(move |index| unsafe {
        let piece = *vector.add(index);
        bytes(piece.iov_base, piece.iov_len)
    })
}

stand_in! {
    fn write(file: c_int, data: *const c_void, size: size_t) -> ssize_t => |real| {
        written(file, None, |done| [bytes(data, done)], || real(file, data, size))
    }
}

stand_in! {
    fn pwrite | pwrite64(file: c_int, data: *const c_void, size: size_t, at: off_t) -> ssize_t
    => |real| written(file, Some(at), |done| [bytes(data, done)], || real(file, data, size, at))
}

stand_in! {
    fn writev(file: c_int, vector: *const iovec, count: c_int) -> ssize_t => |real| {
        written(file, None, |_| pieces(vector, count), || real(file, vector, count))
    }
}

stand_in! {
    fn pwritev | pwritev64(file: c_int, vector: *const iovec, count: c_int, at: off_t) -> ssize_t
    => |real| written(file, Some(at), |_| pieces(vector, count), || real(file, vector, count, at))
}

stand_in! {
    fn mmap | mmap64(
        at: *mut c_void, size: size_t, protection: c_int, flags: c_int, file: c_int, offset: off_t
    ) -> *mut c_void => |real| {
        if is_watched(file) && flags & libc::MAP_SHARED != 0 && protection & libc::PROT_WRITE != 0 {
            observe_descriptors(|it| it.mapped(file));
        }
        real(at, size, protection, flags, file, offset)
    }
}

fn resized(descriptor: c_int, resize: impl FnOnce() -> c_int) -> c_int {
    if !is_watched(descriptor) {
        return resize();
    }
    observe(&[], |observer| {
        let result = resize();
        if let (0, Some(file)) = (result, observer.file(descriptor)) {
            let change = Change::Resize(file.path.clone(), size_of_file(descriptor));
            observer.unsealed.push(change);
        }
        result
    })
}

stand_in! {
    fn ftruncate | ftruncate64(file: c_int, size: off_t) -> c_int
    => |real| resized(file, || real(file, size))
}

stand_in! {
    fn posix_fallocate | posix_fallocate64(file: c_int, at: off_t, size: off_t) -> c_int
    => |real| resized(file, || real(file, at, size))
}

stand_in! {
    fn fallocate | fallocate64(file: c_int, mode: c_int, at: off_t, size: off_t) -> c_int => |real| {
        match is_watched(file) && mode & !libc::FALLOC_FL_KEEP_SIZE != 0 {
            true => fail(libc::EOPNOTSUPP),
            false => resized(file, || real(file, mode, at, size)),
        }
    }
}

stand_in! {
    fn msync(at: *mut c_void, size: size_t, flags: c_int) -> c_int
    => |real| synced(|| real(at, size, flags))
}
stand_in!(fn fsync(file: c_int) -> c_int => |real| synced(|| real(file)));
stand_in!(fn fdatasync(file: c_int) -> c_int => |real| synced(|| real(file)));

fn synced(by_the_kernel: impl FnOnce() -> c_int) -> c_int {
    if donjon_core::started().is_some() { sync() } else { by_the_kernel() }
}

/// # Safety
/// `name` is a C string.
unsafe fn changed(
    name: Name,
    record: impl FnOnce(PathBuf) -> Change,
    act: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: by the contract above.
    let Some(path) = (unsafe { locate(name) }) else { return act() };
    let change = record(path.clone());
    // A folder that holds a deployment's file exists, and saying so is `mkdir`'s own business.
    let guarded = match change {
        Change::Directory(_) | Change::Mode(..) if path.is_dir() => vec![],
        _ => vec![path.as_path()],
    };
    observe(&guarded, |observer| {
        let result = act();
        if result == 0 {
            if let Change::Remove(path) = &change {
                observer.removed(path);
            }
            observer.unsealed.push(change);
        }
        result
    })
}

stand_in!(fn unlink(name: Name) -> c_int => |real| changed(name, Change::Remove, || real(name)));
stand_in!(fn rmdir(name: Name) -> c_int => |real| changed(name, Change::Remove, || real(name)));
stand_in!(fn remove(name: Name) -> c_int => |real| changed(name, Change::Remove, || real(name)));

stand_in! {
    fn mkdir(name: Name, mode: mode_t) -> c_int
    => |real| changed(name, Change::Directory, || real(name, mode))
}

stand_in! {
    fn chmod(name: Name, mode: mode_t) -> c_int => |real| {
        // The enclave must be able to read the file back, to rewrite its journal.
        let mode = if locate(name).is_some() { mode | 0o400 } else { mode };
        changed(name, |path| Change::Mode(path, mode), || real(name, mode))
    }
}

stand_in! {
    fn truncate | truncate64(name: Name, size: off_t) -> c_int
    => |real| changed(name, |path| Change::Resize(path, size as u64), || real(name, size))
}

stand_in! {
    fn rename(old: Name, new: Name) -> c_int => |real| match (locate(old), locate(new)) {
        (Some(from), Some(to)) if from != to => observe(&[&from, &to], |observer| {
            let mut result = real(old, new);
            if result != 0 {
                let error = std::io::Error::last_os_error();
                let moved = unobserved(|| move_folder(error, &from, &to));
                result = moved.map_or_else(|it| fail(it.raw_os_error().unwrap_or(libc::EIO)), |()| 0);
            }
            if result == 0 {
                observer.renamed(&from, &to);
                observer.unsealed.push(Change::Rename(from.clone(), to.clone()));
            }
            result
        }),
        (Some(_), None) | (None, Some(_)) => fail(libc::EXDEV),
        _ => real(old, new),
    }
}
