//! The functions that change files. Outside the data folder each is the C library's own.

use std::ffi::{CStr, c_int, c_void};
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::path::Path;

use donjon_c_library::{fail, stand_in};
use donjon_core::folder::{ALL, BLOCK, despite_mode, footprint};
use libc::{FILE, iovec, mode_t, off_t, size_t, ssize_t};

use crate::observer::{
    Observer, OpenFile, is_observed, is_watched, locate, observe, observe_anyway,
};
use crate::variants::in_folder;
use crate::{CStrPtr, checked, errno, returned, sealing};

fn size_of_file(descriptor: c_int) -> u64 {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: all zeros are a valid `stat`, and `fstat` writes no more than one.
    unsafe {
        libc::fstat(descriptor, status.as_mut_ptr());
        status.assume_init().st_size as u64
    }
}

fn position_in(descriptor: c_int) -> u64 {
    // SAFETY: `lseek` takes no pointer, and a move by zero changes nothing.
    unsafe { libc::lseek(descriptor, 0, libc::SEEK_CUR) as u64 }
}

fn opened(file: OpenFile, mut open: impl FnMut() -> c_int) -> c_int {
    let OpenFile { path, flags, .. } = &file;
    let is_emptied = flags & libc::O_TRUNC != 0;
    let is_new = match fs::metadata(path) {
        // Opening or writing a FIFO may block, and a FIFO has no contents to seal.
        Ok(metadata) if !metadata.is_file() => return open(),
        found => flags & libc::O_CREAT != 0 && found.is_err(),
    };
    let mut open = |observer: &mut Observer| {
        observer.check_writable(path)?;
        if is_new {
            observer.reserve(0)?;
        }
        let descriptor = checked(open())?;
        if is_emptied {
            observer.mappings.reload(path, ALL);
        }
        observer.recorder.touch(path, if is_emptied { ALL } else { 0..0 });
        observer.watch(descriptor, file.clone());
        Ok(descriptor)
    };
    // A database must open on a full disk, even if only to be read.
    if is_new || is_emptied { observe(open) } else { returned(observe_anyway(&mut open)) }
}

/// `O_TMPFILE` includes `O_DIRECTORY`. It names a folder, and the file that it makes has no name.
fn can_change(flags: c_int) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
        && flags & (libc::O_DIRECTORY | libc::O_PATH) == 0
}

// These two are variadic. On x86-64 the optional argument travels as a fixed one would.
stand_in! {
    fn open | open64(name: CStrPtr, flags: c_int, mode: mode_t) -> c_int => |real| {
        // SAFETY: the caller of `open` passes a C string as `name`.
        let open = || unsafe { real(name, flags, mode) };
        // SAFETY: `name` is the caller's C string, and lives until this returns.
        let path = can_change(flags).then(|| unsafe { locate(name) }).flatten();
        match path {
            Some(path) => opened(OpenFile { path, flags, has_stream: false }, open),
            None => open(),
        }
    }
}

stand_in! {
    fn openat | openat64(folder: c_int, name: CStrPtr, flags: c_int, mode: mode_t) -> c_int => |real| {
        // SAFETY: the caller of `openat` passes a C string as `name`.
        let path = can_change(flags).then(|| unsafe { in_folder(folder, name) }).flatten();
        match path {
            // SAFETY: `path` is a C string that outlives the call.
            Some(path) => unsafe { open(path.as_ptr(), flags, mode) },
            // SAFETY: `name` is still the caller's C string, and the kernel checks `folder`.
            None => unsafe { real(folder, name, flags, mode) },
        }
    }
}

/// # Safety
/// `name` is null or a C string, and `mode` is a C string.
unsafe fn opened_stream(name: CStrPtr, mode: CStrPtr, open: impl Fn() -> *mut FILE) -> *mut FILE {
    // SAFETY: the caller vouches for both strings, and `locate` takes null.
    let (path, mode) = unsafe { (locate(name), CStr::from_ptr(mode).to_bytes()) };
    let access = if mode.contains(&b'+') { libc::O_RDWR } else { libc::O_WRONLY };
    let (path, flags) = match (path, mode.first()) {
        (Some(path), Some(b'w')) => (path, access | libc::O_CREAT | libc::O_TRUNC),
        (Some(path), Some(b'a')) => (path, access | libc::O_CREAT | libc::O_APPEND),
        (Some(path), _) if access == libc::O_RDWR => (path, access),
        _ => return open(),
    };
    let mut stream = std::ptr::null_mut();
    opened(OpenFile { path, flags, has_stream: true }, || {
        stream = open();
        // SAFETY: the stream has just been opened.
        if stream.is_null() { -1 } else { unsafe { libc::fileno(stream) } }
    });
    stream
}

stand_in! {
    fn fopen | fopen64(name: CStrPtr, mode: CStrPtr) -> *mut FILE => |real| {
        // SAFETY: the caller of `fopen` passes two C strings, which is all that either call needs.
        unsafe { opened_stream(name, mode, || real(name, mode)) }
    }
}

stand_in! {
    fn freopen | freopen64(name: CStrPtr, mode: CStrPtr, stream: *mut FILE) -> *mut FILE => |real| {
        // SAFETY: the caller of `freopen` passes an open stream.
        let before = unsafe { libc::fileno(stream) };
        if is_watched(before) {
            // SAFETY: the stream is still open.
            unsafe { libc::fflush(stream) };
            observe_anyway(|observer| observer.forget(before));
            if name.is_null() {
                crate::raw::expect_unseen_changes();
            }
        }
        // SAFETY: `mode` is a C string, and `name` is one or null. Nothing above has closed
        // the stream.
        unsafe { opened_stream(name, mode, || real(name, mode, stream)) }
    }
}

/// Call this before a file of this `length` grows to `end`, with a hole up to `start`.
fn prepare_growth(
    observer: &mut Observer,
    descriptor: c_int,
    length: u64,
    (start, end): (u64, u64),
) -> io::Result<()> {
    if end > length && footprint(end) > footprint(length) {
        observer.reserve(end)?;
    }
    // Gramine leaves what was cut off a file in its buffer, and would show that in the hole.
    let stale = length..start.min(length.max(16).next_power_of_two());
    for offset in stale.clone().step_by(BLOCK) {
        let size = BLOCK.min((stale.end - offset) as usize);
        // SAFETY: `size` is at most `BLOCK`, the length of the array.
        checked(unsafe {
            libc::pwrite(descriptor, [0u8; BLOCK].as_ptr().cast(), size, offset as _)
        })?;
    }
    Ok(())
}

fn written(
    descriptor: c_int,
    offset: Option<off_t>,
    size: impl Fn() -> usize,
    write: impl Fn() -> ssize_t,
) -> ssize_t {
    if !is_watched(descriptor) || offset.is_some_and(|it| it < 0) || size() == 0 {
        return write();
    }
    let mut must_sync = false;
    let result = observe(|observer| {
        let Some(OpenFile { path, flags, .. }) = observer.file(descriptor) else {
            return checked(write());
        };
        let length = size_of_file(descriptor);
        let start = match offset {
            _ if flags & libc::O_APPEND != 0 => length,
            Some(offset) => offset as u64,
            None => position_in(descriptor),
        };
        prepare_growth(observer, descriptor, length, (start, start.saturating_add(size() as u64)))?;
        let done = checked(write())?;
        let range = start..start.saturating_add(done as u64);
        observer.recorder.touch(&path, range.clone());
        observer.mappings.reload(&path, range);
        must_sync = flags & libc::O_DSYNC != 0;
        Ok(done)
    });
    if must_sync { returned(sealing::sync().map(|()| result)) } else { result }
}

/// # Safety
/// `vector` points to `count` pieces.
unsafe fn size_of_pieces(vector: *const iovec, count: c_int) -> usize {
    // SAFETY: each index is below `count`, and the caller vouches for that many pieces.
    let sizes = (0..count.max(0) as usize).map(|index| unsafe { (*vector.add(index)).iov_len });
    sizes.fold(0, usize::saturating_add)
}

stand_in! {
    fn write(file: c_int, data: *const c_void, size: size_t) -> ssize_t => |real| {
        // SAFETY: the caller of `write` lends `size` bytes at `data`.
        written(file, None, || size, || unsafe { real(file, data, size) })
    }
}

stand_in! {
    fn pwrite | pwrite64(file: c_int, data: *const c_void, size: size_t, at: off_t) -> ssize_t
    => |real| {
        // SAFETY: the caller of `pwrite` lends `size` bytes at `data`.
        written(file, Some(at), || size, || unsafe { real(file, data, size, at) })
    }
}

stand_in! {
    fn writev(file: c_int, vector: *const iovec, count: c_int) -> ssize_t => |real| {
        // SAFETY: the caller of `writev` lends `count` pieces at `vector`.
        let size = || unsafe { size_of_pieces(vector, count) };
        // SAFETY: the caller also lends the bytes that each piece points to.
        written(file, None, size, || unsafe { real(file, vector, count) })
    }
}

stand_in! {
    fn pwritev | pwritev64(file: c_int, vector: *const iovec, count: c_int, at: off_t) -> ssize_t
    => |real| {
        // SAFETY: the caller of `pwritev` lends `count` pieces at `vector`.
        let size = || unsafe { size_of_pieces(vector, count) };
        // SAFETY: the caller also lends the bytes that each piece points to.
        written(file, Some(at), size, || unsafe { real(file, vector, count, at) })
    }
}

/// `wanted` gives the new length from the old.
fn resized(descriptor: c_int, wanted: impl Fn(u64) -> u64, resize: impl Fn() -> c_int) -> c_int {
    if !is_watched(descriptor) {
        return resize();
    }
    observe(|observer| {
        let Some(OpenFile { path, .. }) = observer.file(descriptor) else {
            return checked(resize());
        };
        let before = size_of_file(descriptor);
        let after = wanted(before);
        prepare_growth(observer, descriptor, before, (after, after))?;
        let result = checked(resize())?;
        observer.recorder.touch(&path, after..before.max(after));
        observer.mappings.reload(&path, after..before);
        Ok(result)
    })
}

stand_in! {
    fn ftruncate | ftruncate64(file: c_int, size: off_t) -> c_int => |real| {
        // SAFETY: `ftruncate` takes no pointer, and the caller asked for this file to be resized.
        resized(file, |old| size.try_into().unwrap_or(old), || unsafe { real(file, size) })
    }
}

stand_in! {
    fn truncate | truncate64(name: CStrPtr, size: off_t) -> c_int => |real| {
        // SAFETY: the caller of `truncate` passes a C string as `name`.
        if unsafe { locate(name) }.is_none() {
            // SAFETY: `name` is still the caller's C string.
            return unsafe { real(name, size) };
        }
        // SAFETY: `name` is a C string, and without `O_CREAT` no mode is read.
        let opened = checked(unsafe { libc::open(name, libc::O_WRONLY) });
        // SAFETY: the descriptor has just been opened, so nobody else uses or closes it.
        returned(opened.and_then(|file| unsafe {
            let result = checked(libc::ftruncate(file, size));
            libc::close(file);
            result
        }))
    }
}

stand_in! {
    fn fallocate | fallocate64(file: c_int, mode: c_int, at: off_t, size: off_t) -> c_int => |real| {
        let end = if at < 0 || size <= 0 { 0 } else { at as u64 + size as u64 };
        if is_watched(file) && mode != 0 {
            return fail(libc::EOPNOTSUPP);
        }
        // SAFETY: `fallocate` takes no pointer, and the kernel checks the range.
        resized(file, |old| old.max(end), || unsafe { real(file, mode, at, size) })
    }
}

stand_in! {
    fn posix_fallocate | posix_fallocate64(file: c_int, at: off_t, size: off_t) -> c_int => |real| {
        if !is_watched(file) {
            // SAFETY: `posix_fallocate` takes no pointer, and checks the range itself.
            return unsafe { real(file, at, size) };
        }
        // SAFETY: this is the stand-in for `fallocate`, which takes no pointer either.
        let allocated = checked(unsafe { libc::fallocate(file, 0, at, size) });
        // Unlike the others, this function returns the error's number.
        allocated.unwrap_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO))
    }
}

stand_in! {
    fn fsync(file: c_int) -> c_int => |real| {
        // SAFETY: `fsync` takes no pointer, and fails if the descriptor is not open.
        synced(file, || unsafe { real(file) })
    }
}

stand_in! {
    fn fdatasync(file: c_int) -> c_int => |real| {
        // SAFETY: `fdatasync` takes no pointer, and fails if the descriptor is not open.
        synced(file, || unsafe { real(file) })
    }
}

stand_in! {
    fn syncfs(file: c_int) -> c_int => |real| {
        // SAFETY: `syncfs` takes no pointer, and fails if the descriptor is not open.
        synced(file, || unsafe { real(file) })
    }
}

stand_in! {
    fn sync() -> () => |real| {
        // SAFETY: `sync` takes no arguments, and has no preconditions.
        if is_observed() { drop(sealing::sync()) } else { unsafe { real() } }
    }
}

fn synced(descriptor: c_int, by_the_kernel: impl FnOnce() -> c_int) -> c_int {
    if donjon_core::started().is_some() { sealing::sync_file(descriptor) } else { by_the_kernel() }
}

/// # Safety
/// `name` is a C string.
unsafe fn removed(name: CStrPtr, remove: impl Fn() -> c_int) -> c_int {
    // SAFETY: the caller vouches that `name` is a C string.
    let Some(path) = (unsafe { locate(name) }) else { return remove() };
    returned(observe_anyway(|observer| {
        if observer.recorder.is_or_holds_provided(&path) {
            return errno(libc::EROFS);
        }
        let result = checked(remove())?;
        observer.removed(&path);
        observer.recorder.touch(&path, ALL);
        Ok(result)
    }))
}

stand_in! {
    fn unlink(name: CStrPtr) -> c_int => |real| {
        // SAFETY: the caller of `unlink` passes a C string, which is all that either call needs.
        unsafe { removed(name, || real(name)) }
    }
}

stand_in! {
    fn rmdir(name: CStrPtr) -> c_int => |real| {
        // SAFETY: the caller of `rmdir` passes a C string, which is all that either call needs.
        unsafe { removed(name, || real(name)) }
    }
}

stand_in! {
    fn remove(name: CStrPtr) -> c_int => |real| {
        // SAFETY: the caller of `remove` passes a C string, which is all that either call needs.
        unsafe { removed(name, || real(name)) }
    }
}

/// # Safety
/// `name` is a C string.
unsafe fn changed(name: CStrPtr, act: impl Fn() -> c_int) -> c_int {
    // SAFETY: the caller vouches that `name` is a C string.
    let Some(path) = (unsafe { locate(name) }) else { return act() };
    observe(|observer| {
        // An existing folder may hold a deployment's file. `mkdir` must then give EEXIST, not
        // EROFS.
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(_) => observer.check_writable(&path)?,
            Err(_) => observer.check_writable(&path).and_then(|()| observer.reserve(0))?,
        }
        checked(act()).inspect(|_| observer.recorder.touch(&path, 0..0))
    })
}

stand_in! {
    fn mkdir(name: CStrPtr, mode: mode_t) -> c_int => |real| {
        // SAFETY: the caller of `mkdir` passes a C string, which is all that either call needs.
        unsafe { changed(name, || real(name, mode)) }
    }
}

stand_in! {
    fn chmod(name: CStrPtr, mode: mode_t) -> c_int => |real| {
        // SAFETY: the caller of `chmod` passes a C string, which is all that either call needs.
        unsafe { changed(name, || real(name, mode)) }
    }
}

stand_in! {
    fn fchmod(file: c_int, mode: mode_t) -> c_int => |real| {
        // SAFETY: `fchmod` takes no pointer, and fails if the descriptor is not open.
        let change_mode = || unsafe { real(file, mode) };
        if !is_observed() {
            return change_mode();
        }
        returned(observe_anyway(|observer| {
            match observer.file(file) {
                Some(file) => observer.recorder.touch(&file.path, 0..0),
                // The file may have been opened only for reading.
                None => observer.recorder.survey_next(),
            }
            checked(change_mode())
        }))
    }
}

stand_in! {
    fn rename(old: CStrPtr, new: CStrPtr) -> c_int => |real| {
        // SAFETY: the caller of `rename` passes two C strings, which is all that either call needs.
        unsafe { renamed(old, new, true).unwrap_or_else(|| real(old, new)) }
    }
}

/// `None` if neither name is in the data folder.
///
/// # Safety
/// Both are C strings.
pub unsafe fn renamed(old: CStrPtr, new: CStrPtr, may_replace: bool) -> Option<c_int> {
    // SAFETY: the caller vouches that both are C strings.
    let (from, to) = match unsafe { (locate(old), locate(new)) } {
        (Some(from), Some(to)) => (from, to),
        (None, None) => return None,
        _ => return Some(fail(libc::EXDEV)),
    };
    Some(observe(|observer| {
        if !may_replace && to.exists() {
            return errno(libc::EEXIST);
        } else if from == to {
            return fs::metadata(&from).map(|_| 0);
        }
        observer.check_writable(&from).and(observer.check_writable(&to))?;
        // SAFETY: both are C strings. While the recorder is held, the stand-in passes them straight
        // on.
        match checked(unsafe { libc::rename(old, new) }) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => move_folder(&from, &to)?,
            result => _ = result?,
        }
        observer.renamed(&from, &to);
        Ok(0)
    }))
}

/// Gramine cannot rename a folder, so this moves its contents one by one.
fn move_folder(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return errno(libc::EISDIR);
    } else if to.starts_with(from) {
        return errno(libc::EINVAL);
    } else if to.exists() {
        fs::remove_dir(to)?;
    }
    let mut folders = vec![(from.to_owned(), to.to_owned())];
    let mut next = 0;
    while let Some((from, to)) = folders.get(next).cloned() {
        fs::create_dir(&to)?;
        for entry in Vec::from_iter(despite_mode(&from, |it| fs::read_dir(it))?) {
            let entry = entry?;
            let (from, to) = (entry.path(), to.join(entry.file_name()));
            if from.is_dir() { folders.push((from, to)) } else { fs::rename(from, to)? }
        }
        next += 1;
    }
    folders.iter().rev().try_for_each(|(from, to)| {
        fs::File::open(to)?.set_permissions(fs::metadata(from)?.permissions())?;
        fs::remove_dir(from)
    })
}
