//! Stand-ins for the C library's file functions, which seal the data folder.
//!
//! They tell the core where files change. Some writes bypass them, and the core finds those by
//! comparing files. It compares the files that have a C stream, or all files while code is loaded
//! that makes its own system calls.
//!
//! An image is one program on every platform, so it always links this crate. Unless the core is in
//! the image's own process, as under Gramine, nothing is observed and the calls here do nothing.

#![allow(unsafe_code)]

mod descriptors;
mod functions;
mod listen;
mod mappings;
mod observer;
mod raw;
mod sealing;
mod variants;

use std::ffi::{c_char, c_int};

use donjon_c_library::fail;

pub use observer::normalize;
pub use sealing::{observe_data_folder, seal_changes};

type CStrPtr = *const c_char;

/// Reads `errno` at once, before taking a lock can change it.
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
