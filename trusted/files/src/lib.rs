//! Stand-ins for the C library's file functions, which seal the data folder.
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
mod observer;
pub mod stream;
mod variants;

use std::ffi::{c_int, c_void};

pub use observer::{normalize, observe_data_folder, record_streams, seal_changes, unobserved};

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
