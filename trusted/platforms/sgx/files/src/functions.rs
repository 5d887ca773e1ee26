//! The functions that change files. Outside the data folder each is the C library's own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::path::Path;

use donjon_core::folder::{ALL, BLOCK, despite_mode, footprint};
use libc::{FILE, iovec, mode_t, off_t, size_t, ssize_t};

use crate::observer::{
    Observer, OpenFile, is_observed, is_watched, locate, observe, observe_anyway,
};
use crate::{checked, errno, fail, returned, sealing};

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

fn opened(file: OpenFile, mut open: impl FnMut() -> c_int) -> c_int {
    let OpenFile { path, flags, .. } = &file;
    let is_emptied = flags & libc::O_TRUNC != 0;
    let is_new = match fs::metadata(path) {
        // To open or to write a FIFO may be to wait, and it has nothing to keep.
        Ok(metadata) if !metadata.is_file() => return open(),
        found => flags & libc::O_CREAT != 0 && found.is_err(),
    };
    let mut open = |observer: &mut Observer| {
        observer.admit(path)?;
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

/// `O_TMPFILE` includes `O_DIRECTORY`. It names a folder, and its file is never in one.
fn can_change(flags: c_int) -> bool {
    flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0
        && flags & (libc::O_DIRECTORY | libc::O_PATH) == 0
}

// These two are variadic. On x86-64 the optional argument travels as a fixed one would.
stand_in! {
    fn open | open64(name: Name, flags: c_int, mode: mode_t) -> c_int => |real| {
        let open = || real(name, flags, mode);
        match can_change(flags).then(|| locate(name)).flatten() {
            Some(path) => opened(OpenFile { path, flags, has_stream: false }, open),
            None => open(),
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

/// # Safety
/// `name` is null or a C string, and `mode` is a C string.
unsafe fn opened_stream(name: Name, mode: Name, open: impl Fn() -> *mut FILE) -> *mut FILE {
    // SAFETY: by the contract above.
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
    fn fopen | fopen64(name: Name, mode: Name) -> *mut FILE
    => |real| opened_stream(name, mode, || real(name, mode))
}

stand_in! {
    fn freopen | freopen64(name: Name, mode: Name, stream: *mut FILE) -> *mut FILE => |real| {
        let before = libc::fileno(stream);
        if !is_watched(before) {
            return opened_stream(name, mode, || real(name, mode, stream));
        }
        libc::fflush(stream);
        observe_anyway(|observer| observer.forget(before));
        if name.is_null() {
            crate::raw::expect_unseen_changes();
        }
        opened_stream(name, mode, || real(name, mode, stream))
    }
}

/// Before a file of this `length` grows to `end`, with a hole up to `start`.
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
        // SAFETY: the zeros are at least that many.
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
    // SAFETY: by the contract above.
    let sizes = (0..count.max(0) as usize).map(|index| unsafe { (*vector.add(index)).iov_len });
    sizes.fold(0, usize::saturating_add)
}

stand_in! {
    fn write(file: c_int, data: *const c_void, size: size_t) -> ssize_t
    => |real| written(file, None, || size, || real(file, data, size))
}

stand_in! {
    fn pwrite | pwrite64(file: c_int, data: *const c_void, size: size_t, at: off_t) -> ssize_t
    => |real| written(file, Some(at), || size, || real(file, data, size, at))
}

stand_in! {
    fn writev(file: c_int, vector: *const iovec, count: c_int) -> ssize_t => |real| {
        written(file, None, || size_of_pieces(vector, count), || real(file, vector, count))
    }
}

stand_in! {
    fn pwritev | pwritev64(file: c_int, vector: *const iovec, count: c_int, at: off_t) -> ssize_t
    => |real| {
        written(file, Some(at), || size_of_pieces(vector, count), || real(file, vector, count, at))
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
    fn ftruncate | ftruncate64(file: c_int, size: off_t) -> c_int
    => |real| resized(file, |old| size.try_into().unwrap_or(old), || real(file, size))
}

stand_in! {
    fn truncate | truncate64(name: Name, size: off_t) -> c_int => |real| {
        if locate(name).is_none() {
            return real(name, size);
        }
        returned(checked(libc::open(name, libc::O_WRONLY)).and_then(|file| {
            let result = checked(libc::ftruncate(file, size));
            libc::close(file);
            result
        }))
    }
}

stand_in! {
    fn fallocate | fallocate64(file: c_int, mode: c_int, at: off_t, size: off_t) -> c_int => |real| {
        let end = if at < 0 || size <= 0 { 0 } else { at as u64 + size as u64 };
        match is_watched(file) && mode != 0 {
            true => fail(libc::EOPNOTSUPP),
            false => resized(file, |old| old.max(end), || real(file, mode, at, size)),
        }
    }
}

stand_in! {
    fn posix_fallocate | posix_fallocate64(file: c_int, at: off_t, size: off_t) -> c_int => |real| {
        if !is_watched(file) {
            return real(file, at, size);
        }
        // This one returns the error's number.
        let allocated = checked(libc::fallocate(file, 0, at, size));
        allocated.unwrap_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO))
    }
}

stand_in!(fn fsync(file: c_int) -> c_int => |real| synced(file, || real(file)));
stand_in!(fn fdatasync(file: c_int) -> c_int => |real| synced(file, || real(file)));
stand_in!(fn syncfs(file: c_int) -> c_int => |real| synced(file, || real(file)));
stand_in!(fn sync() -> () => |real| if is_observed() { drop(sealing::sync()) } else { real() });

fn synced(descriptor: c_int, by_the_kernel: impl FnOnce() -> c_int) -> c_int {
    if donjon_core::started().is_some() { sealing::sync_file(descriptor) } else { by_the_kernel() }
}

/// # Safety
/// `name` is a C string.
unsafe fn removed(name: Name, remove: impl Fn() -> c_int) -> c_int {
    // SAFETY: by the contract above.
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

stand_in!(fn unlink(name: Name) -> c_int => |real| removed(name, || real(name)));
stand_in!(fn rmdir(name: Name) -> c_int => |real| removed(name, || real(name)));
stand_in!(fn remove(name: Name) -> c_int => |real| removed(name, || real(name)));

/// # Safety
/// `name` is a C string.
unsafe fn changed(name: Name, act: impl Fn() -> c_int) -> c_int {
    // SAFETY: by the contract above.
    let Some(path) = (unsafe { locate(name) }) else { return act() };
    observe(|observer| {
        // A folder that holds a deployment's file exists, and saying so is `mkdir`'s own business.
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(_) => observer.admit(&path)?,
            Err(_) => observer.admit(&path).and_then(|()| observer.reserve(0))?,
        }
        checked(act()).inspect(|_| observer.recorder.touch(&path, 0..0))
    })
}

stand_in!(fn mkdir(name: Name, mode: mode_t) -> c_int => |real| changed(name, || real(name, mode)));
stand_in!(fn chmod(name: Name, mode: mode_t) -> c_int => |real| changed(name, || real(name, mode)));

stand_in! {
    fn fchmod(file: c_int, mode: mode_t) -> c_int => |real| {
        if !is_observed() {
            return real(file, mode);
        }
        returned(observe_anyway(|observer| {
            match observer.file(file) {
                Some(file) => observer.recorder.touch(&file.path, 0..0),
                // It may have been opened only for reading.
                None => observer.recorder.survey_next(),
            }
            checked(real(file, mode))
        }))
    }
}

stand_in! {
    fn rename(old: Name, new: Name) -> c_int
    => |real| renamed(old, new, true).unwrap_or_else(|| real(old, new))
}

/// `None` if the data folder has no part in it.
///
/// # Safety
/// Both are C strings.
pub unsafe fn renamed(old: Name, new: Name, may_replace: bool) -> Option<c_int> {
    // SAFETY: by the contract above.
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
        observer.admit(&from).and(observer.admit(&to))?;
        // SAFETY: by the contract above. While the recorder is held, this is the library's own.
        match checked(unsafe { libc::rename(old, new) }) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => move_folder(&from, &to)?,
            result => _ = result?,
        }
        observer.renamed(&from, &to);
        Ok(0)
    }))
}

/// Gramine cannot rename a folder, so what is in it is moved.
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
