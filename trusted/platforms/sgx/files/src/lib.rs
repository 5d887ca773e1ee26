//! Stand-ins for the C library's file functions, which seal the data folder.
//!
//! They tell the core where files change. For what goes past them, the core compares the files:
//! those that have a stream, or all of them while code is loaded that makes its own system calls.
//!
//! None of this is a guard: native code can go around it, and meets the launcher's sandbox then.
//! Each stand-in has the safety contract of the function that it replaces.

#![allow(unsafe_code)]
#![allow(clippy::macro_metavars_in_unsafe, reason = "the body of a stand-in is unsafe code")]

#[macro_use]
mod macros;

mod descriptors;
mod functions;
mod listen;
mod mappings;
mod observer;
mod raw;
mod sealing;
pub mod stream;
mod variants;

use std::ffi::{c_int, c_void};

pub use observer::normalize;
pub use sealing::{observe_data_folder, seal_changes};

/// Fails as a C function does.
pub fn fail<T: From<i8>>(errno: c_int) -> T {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    T::from(-1)
}

/// # Safety
/// Unless `length` is zero, `start` points to that many bytes, which outlive the result.
pub unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: by the contract above.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), length) } }
}

/// Takes up `errno` at once, before a lock can change it.
fn checked<T: From<i8> + PartialEq>(result: T) -> std::io::Result<T> {
    if result == T::from(-1) { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}

fn errno<T>(number: c_int) -> std::io::Result<T> {
    Err(std::io::Error::from_raw_os_error(number))
}

/// Returns as a C function does.
fn returned<T: From<i8>>(result: std::io::Result<T>) -> T {
    result.unwrap_or_else(|error| fail(error.raw_os_error().unwrap_or(libc::EIO)))
}
