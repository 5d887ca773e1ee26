//! C streams over Rust values. The C library's own streams read and write past the stand-ins.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use libc::{FILE, off_t, size_t, ssize_t};

use crate::{bytes, fail};

pub trait Stream: Send + Sized + 'static {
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
        let functions = Functions {
            read: read::<Self>,
            write: write::<Self>,
            seek: seek::<Self>,
            close: close::<Self>,
        };
        // SAFETY: the functions get this box back, under the stream's lock, until `close`.
        unsafe { fopencookie(Box::into_raw(Box::new(self)).cast(), mode.as_ptr(), functions) }
    }
}

impl Stream for File {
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
struct Functions {
    read: unsafe extern "C" fn(*mut c_void, *mut u8, size_t) -> ssize_t,
    write: unsafe extern "C" fn(*mut c_void, *const c_void, size_t) -> ssize_t,
    seek: unsafe extern "C" fn(*mut c_void, *mut off_t, c_int) -> c_int,
    close: unsafe extern "C" fn(*mut c_void) -> c_int,
}

unsafe extern "C" {
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut FILE;
}

fn failure<T: From<i8>>(error: io::Error) -> T {
    fail(error.raw_os_error().unwrap_or(libc::EIO))
}

unsafe extern "C" fn read<S: Stream>(stream: *mut c_void, to: *mut u8, size: size_t) -> ssize_t {
    // SAFETY: see `open`; the C library lends `size` bytes, which are set before they are viewed.
    let (stream, buffer) = unsafe {
        to.write_bytes(0, size);
        (&mut *stream.cast::<S>(), std::slice::from_raw_parts_mut(to, size))
    };
    stream.read(buffer).map_or_else(failure, |length| length as ssize_t)
}

unsafe extern "C" fn write<S: Stream>(
    stream: *mut c_void,
    from: *const c_void,
    size: size_t,
) -> ssize_t {
    // SAFETY: see `open`; the C library lends `size` bytes.
    let written = unsafe { (*stream.cast::<S>()).write(bytes(from, size)) };
    // Here a failure is zero.
    written.map_or_else(failure, |()| size as ssize_t).max(0)
}

unsafe extern "C" fn seek<S: Stream>(stream: *mut c_void, at: *mut off_t, whence: c_int) -> c_int {
    // SAFETY: see `open`; the C library lends the position.
    let (stream, at) = unsafe { (&mut *stream.cast::<S>(), &mut *at) };
    let to = match whence {
        libc::SEEK_SET => SeekFrom::Start(*at as u64),
        libc::SEEK_CUR => SeekFrom::Current(*at),
        _ => SeekFrom::End(*at),
    };
    stream.seek(to).map(|position| *at = position as off_t).map_or_else(failure, |()| 0)
}

unsafe extern "C" fn close<S: Stream>(stream: *mut c_void) -> c_int {
    // SAFETY: see `open`; this is the last call.
    drop(unsafe { Box::from_raw(stream.cast::<S>()) });
    0
}
