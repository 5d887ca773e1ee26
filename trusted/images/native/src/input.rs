//! A run's standard input. Under SGX the host can fake its end, so each end is checked.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_sgx_files::stand_in;
use donjon_sgx_files::stream::Stream;
use libc::{FILE, size_t, ssize_t};

static IS_CHECKED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static mut stdin: *mut FILE;
}

/// Before any library runs.
pub fn check_its_end() {
    IS_CHECKED.store(true, Relaxed);
    // SAFETY: nothing has used the stream yet.
    unsafe { stdin = Input.open(c"r") };
}

/// The C library's own stream would read past the stand-in.
struct Input;

impl Stream for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the buffer is as long as is said.
        let length = unsafe { read(0, buffer.as_mut_ptr().cast(), buffer.len()) };
        length.try_into().map_err(|_| io::Error::last_os_error())
    }
}

stand_in! {
    fn read(file: c_int, buffer: *mut c_void, size: size_t) -> ssize_t => |real| {
        let result = real(file, buffer, size);
        if let (0, 1.., Ok(length)) = (file, size, result.try_into())
            && IS_CHECKED.load(Relaxed)
        {
            donjon_workload::count_input(length);
        }
        result
    }
}

stand_in! {
    fn fileno(stream: *mut FILE) -> c_int
    => |real| if IS_CHECKED.load(Relaxed) && stream == stdin { 0 } else { real(stream) }
}
