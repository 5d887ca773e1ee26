//! The files that Lua's libraries may open.

use std::ffi::{CStr, OsStr, c_char};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use donjon_core::folder;
use donjon_files::stream::Stream;
use donjon_protocol::session::Stream::{Errors, Output};
use libc::FILE;

use super::console::{Input, Printer};

/// Under SGX, other paths lead to the sealing key and to quotes.
const OWN: [&str; 6] =
    [folder::PATH, "/tmp", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_fopen64(name: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: the caller keeps the contract of `fopen`.
    let (name, mode) = unsafe { (CStr::from_ptr(name), CStr::from_ptr(mode)) };
    let path = donjon_files::normalize(Path::new(OsStr::from_bytes(name.to_bytes())));
    let path = path.unwrap_or_default();
    let has = |letter| mode.to_bytes().contains(&letter);
    let failure = |errno| {
        donjon_files::fail::<i8>(errno);
        null_mut()
    };
    match path.to_str() {
        Some("/dev/stdin") => Input.open(mode),
        Some("/dev/stdout") => Printer(Output).open(mode),
        Some("/dev/stderr") => Printer(Errors).open(mode),
        _ if !OWN.iter().any(|own| path.starts_with(own)) => failure(libc::ENOENT),
        // Through a `File`, each write is seen and sealed as it is made.
        _ if path.starts_with(folder::PATH) && (!has(b'r') || has(b'+')) => {
            let mut options = File::options();
            options.read(has(b'+')).write(true).create(!has(b'r'));
            match options.truncate(has(b'w')).append(has(b'a')).open(&path) {
                Ok(file) => file.open(mode),
                Err(error) => failure(error.raw_os_error().unwrap_or(libc::EIO)),
            }
        }
        // SAFETY: both are C strings.
        _ => unsafe { libc::fopen(name.as_ptr(), mode.as_ptr()) },
    }
}
