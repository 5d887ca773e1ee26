//! C streams over Rust values. The C library's own streams bypass the stand-ins.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use libc::{FILE, off_t, size_t, ssize_t};

use crate::{bytes, fail};

/// A value that `fopencookie` can make a `FILE` of.
pub trait CookieStream: Send + Sized + 'static {
    fn read(&mut self, _buffer: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::from_raw_os_error(libc::EBADF))
    }

    fn write(&mut self, _bytes: &[u8]) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::EBADF))
    }

    fn seek(&mut self, _to: SeekFrom) -> io::Result<u64> {
        Err(io::Error::from_raw_os_error(libc::ESPIPE))
    }

    /// As `fopen` with this `mode`. The stream has no descriptor, and `fclose` drops the value.
    fn open(self, mode: &CStr) -> *mut FILE {
        let functions = CookieFunctions {
            read: read::<Self>,
            write: write::<Self>,
            seek: seek::<Self>,
            close: close::<Self>,
        };
        // SAFETY: `mode` is a C string, and the functions are those for this box's type. The C
        // library passes the box only to them, under the stream's lock, and `close` comes last.
        unsafe { fopencookie(Box::into_raw(Box::new(self)).cast(), mode.as_ptr(), functions) }
    }
}

impl CookieStream for File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Read::read(self, buffer)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)
    }

    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        Seek::seek(self, to)
    }
}

#[repr(C)]
struct CookieFunctions {
    read: unsafe extern "C" fn(*mut c_void, *mut u8, size_t) -> ssize_t,
    write: unsafe extern "C" fn(*mut c_void, *const c_void, size_t) -> ssize_t,
    seek: unsafe extern "C" fn(*mut c_void, *mut off_t, c_int) -> c_int,
    close: unsafe extern "C" fn(*mut c_void) -> c_int,
}

unsafe extern "C" {
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        functions: CookieFunctions,
    ) -> *mut FILE;
}

fn failure<T: From<i8>>(error: io::Error) -> T {
    fail(error.raw_os_error().unwrap_or(libc::EIO))
}

unsafe extern "C" fn read<S: CookieStream>(
    stream: *mut c_void,
    to: *mut u8,
    size: size_t,
) -> ssize_t {
    // SAFETY: `stream` is the box from `open`, and the stream's lock is held. The C library lends
    // `size` bytes at `to`, which are initialised before a slice is made of them.
    let (stream, buffer) = unsafe {
        to.write_bytes(0, size);
        (&mut *stream.cast::<S>(), std::slice::from_raw_parts_mut(to, size))
    };
    stream.read(buffer).map_or_else(failure, |length| length as ssize_t)
}

unsafe extern "C" fn write<S: CookieStream>(
    stream: *mut c_void,
    from: *const c_void,
    size: size_t,
) -> ssize_t {
    // SAFETY: `stream` is the box from `open`, and the stream's lock is held. The C library lends
    // `size` bytes at `from`.
    let written = unsafe { (*stream.cast::<S>()).write(bytes(from, size)) };
    // A stream's `write` reports a failure as zero, never as -1.
    written.map_or_else(failure, |()| size as ssize_t).max(0)
}

unsafe extern "C" fn seek<S: CookieStream>(
    stream: *mut c_void,
    at: *mut off_t,
    whence: c_int,
) -> c_int {
    // SAFETY: `stream` is the box from `open`, and the stream's lock is held. The C library lends
    // the position at `at`.
    let (stream, at) = unsafe { (&mut *stream.cast::<S>(), &mut *at) };
    let to = match whence {
        libc::SEEK_SET => SeekFrom::Start(*at as u64),
        libc::SEEK_CUR => SeekFrom::Current(*at),
        _ => SeekFrom::End(*at),
    };
    stream.seek(to).map(|position| *at = position as off_t).map_or_else(failure, |()| 0)
}

unsafe extern "C" fn close<S: CookieStream>(stream: *mut c_void) -> c_int {
    // SAFETY: `stream` is the box from `open`, and the C library does not use it after this call.
    drop(unsafe { Box::from_raw(stream.cast::<S>()) });
    0
}
