//! The process as a library finds it: its variables, its streams, `main` and `exit`.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use donjon_core::folder;

use crate::loader::{self, LibraryMain};

type Destructors = Box<dyn FnOnce() + Send>;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    static environ: *mut *mut c_char;
    static stdout: *mut libc::FILE;
}

/// Clears the environment and registers the exit handler. Call it before any library runs.
pub fn take_over() {
    let destructors: Destructors = Box::new(loader::destructors_after_now());
    // SAFETY: the core's threads read no variables by now.
    unsafe { libc::clearenv() };
    // SAFETY: the handler is never unloaded, and takes a box of this type.
    unsafe { on_exit(exited, Box::into_raw(Box::new(destructors)).cast()) };
    let defaults = [("HOME", folder::PATH), ("TMPDIR", "/tmp")];
    set_variables(&defaults.map(|(name, value)| (name.into(), value.into())));
}

/// Only before any library runs.
pub fn set_variables(variables: &[(String, String)]) {
    for (name, value) in variables {
        // SAFETY: no thread reads variables until a library runs.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Buffers output by line, so that `printf` reaches the log of an enclave that never exits.
pub fn write_output_by_line() {
    // SAFETY: nothing has used the stream yet.
    unsafe { libc::setvbuf(stdout, null_mut(), libc::_IOLBF, 0) };
}

pub fn run(main: LibraryMain, arguments: &[String]) -> ! {
    let text = |word: &String| CString::new(word.as_str()).unwrap_or_default().into_raw();
    let words = arguments.iter().map(text).chain([null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: the arguments live for good. The rest is up to the owner's code.
    unsafe { libc::exit(main(arguments.len() as c_int, words.as_mut_ptr(), environ)) }
}

/// Runs after the handlers that libraries have registered.
extern "C" fn exited(status: c_int, destructors: *mut c_void) {
    // SAFETY: it is the box that this handler was registered with, and a handler runs once.
    unsafe { Box::from_raw(destructors.cast::<Destructors>())() };
    // SAFETY: a null stream stands for all of them. `exit` would flush them only after this.
    unsafe { libc::fflush(null_mut()) };
    exited_at_once(status)
}

/// Replaces the C library's `_exit`, which would leave before the output and the status are sent.
#[unsafe(export_name = "_exit")]
extern "C" fn exited_at_once(status: c_int) -> ! {
    donjon_workload::exited(status as u8, None)
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) -> ! {
    exited_at_once(status)
}

pub fn terminate(status: i32) -> ! {
    loop {
        // SAFETY: it has no preconditions.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}
