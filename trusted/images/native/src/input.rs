//! A run's standard input. Under SGX the host can fake its end, so each end is checked.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_c_library::{CookieStream, stand_in};
use libc::{FILE, size_t, ssize_t};

static IS_CHECKED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static mut stdin: *mut FILE;
}

/// Call this before any library runs.
pub fn check_its_end() {
    IS_CHECKED.store(true, Relaxed);
    // SAFETY: no library has run yet, so nothing else reads `stdin` or holds the old stream.
    unsafe { stdin = CheckedStdin.open(c"r") };
}

/// Replaces the C library's `stdin`, whose reads would bypass the stand-in for `read`.
struct CheckedStdin;

impl CookieStream for CheckedStdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the pointer and the length are those of `buffer`, which may be written to.
        let length = unsafe { read(0, buffer.as_mut_ptr().cast(), buffer.len()) };
        length.try_into().map_err(|_| io::Error::last_os_error())
    }
}

stand_in! {
    fn read(file: c_int, buffer: *mut c_void, size: size_t) -> ssize_t => |real| {
        // SAFETY: the caller of `read` lends `size` writable bytes at `buffer`.
        let result = unsafe { real(file, buffer, size) };
        if let (0, 1.., Ok(length)) = (file, size, result.try_into())
            && IS_CHECKED.load(Relaxed)
        {
            donjon_workload::count_input(length);
        }
        result
    }
}

stand_in! {
    /// A stream of ours has no descriptor, but programs expect that of `stdin` to be 0.
    fn fileno(stream: *mut FILE) -> c_int => |real| {
        // SAFETY: this copies the pointer, which the image sets only before any library runs.
        if IS_CHECKED.load(Relaxed) && stream == unsafe { stdin } {
            return 0;
        }
        // SAFETY: the caller of `fileno` passes an open stream.
        unsafe { real(stream) }
    }
}
