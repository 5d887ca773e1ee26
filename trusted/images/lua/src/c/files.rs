//! The files that Lua's libraries may reach.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use donjon_c_library::CookieStream;
use donjon_core::folder;
use donjon_protocol::session::Stream::{Errors, Output};
use libc::FILE;

use super::console::{ScriptInput, ScriptOutput};

/// Under SGX, other paths lead to the sealing key and to quotes.
const FOLDERS: [&str; 2] = [folder::PATH, "/tmp"];
const DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];

fn as_path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

fn absolute(name: &CStr) -> PathBuf {
    donjon_file_observer::normalize(as_path(name)).unwrap_or_default()
}

fn is_own(path: &Path) -> bool {
    FOLDERS.iter().any(|folder| path.starts_with(folder))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_fopen64(name: *const c_char, mode: *const c_char) -> *mut FILE {
    // SAFETY: the caller keeps the contract of `fopen`.
    let (name, mode) = unsafe { (CStr::from_ptr(name), CStr::from_ptr(mode)) };
    let path = absolute(name);
    let has = |letter| mode.to_bytes().contains(&letter);
    let failure = |errno| {
        donjon_c_library::fail::<i8>(errno);
        null_mut()
    };
    match path.to_str() {
        Some("/dev/stdin") => ScriptInput.open(mode),
        Some("/dev/stdout") => ScriptOutput(Output).open(mode),
        Some("/dev/stderr") => ScriptOutput(Errors).open(mode),
        other if !is_own(&path) && !DEVICES.contains(&other.unwrap_or_default()) => {
            failure(libc::ENOENT)
        }
        // Through a `File`, each write is seen and sealed as it is made.
        _ if path.starts_with(folder::PATH) && (!has(b'r') || has(b'+')) => {
            let mut options = File::options();
            options.read(has(b'+')).write(true).create(!has(b'r'));
            match options.truncate(has(b'w')).append(has(b'a')).open(as_path(name)) {
                Ok(file) => file.open(mode),
                Err(error) => failure(error.raw_os_error().unwrap_or(libc::EIO)),
            }
        }
        // SAFETY: both are C strings.
        _ => unsafe { libc::fopen(name.as_ptr(), mode.as_ptr()) },
    }
}

/// `loadfile` reopens a file whose first byte is that of bytecode, and the C library cannot reopen
/// a stream of ours. Pushing that byte back is enough: Lua reads it again, and the chunk is then
/// refused.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_freopen64(
    _: *const c_char,
    _: *const c_char,
    stream: *mut FILE,
) -> *mut FILE {
    const SIGNATURE: c_int = 0x1b;
    // SAFETY: the caller keeps the contract of `freopen`, so the stream is open.
    unsafe { libc::ungetc(SIGNATURE, stream) };
    stream
}

/// What `os.remove` calls.
#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_lua_remove(name: *const c_char) -> c_int {
    // SAFETY: the caller keeps the contract of `remove`.
    unsafe {
        match is_own(&absolute(CStr::from_ptr(name))) {
            true => libc::remove(name),
            false => donjon_c_library::fail(libc::ENOENT),
        }
    }
}

/// What `os.rename` calls. A script must not move a file to or from where C modules lie.
#[unsafe(no_mangle)]
unsafe extern "C" fn donjon_lua_rename(from: *const c_char, to: *const c_char) -> c_int {
    // SAFETY: the caller keeps the contract of `rename`.
    unsafe {
        match [from, to].into_iter().all(|name| is_own(&absolute(CStr::from_ptr(name)))) {
            true => libc::rename(from, to),
            false => donjon_c_library::fail(libc::ENOENT),
        }
    }
}
