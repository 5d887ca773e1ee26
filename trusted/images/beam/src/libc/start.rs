//! The start and the end of the process.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use donjon_core::folder;

use super::{real, stand_in};
use crate::emulator::{BEAM, EMULATOR};
use crate::exit::exited;

type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;
type Pointer = *mut c_void;

static EMULATOR_MAIN: OnceLock<Main> = OnceLock::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, Pointer), argument: Pointer) -> c_int;
    static environ: *mut *mut c_char;
}

stand_in! {
    fn __libc_start_main(
        main: Main, count: c_int, arguments: Pointer, init: Pointer, fini: Pointer,
        loader_fini: Pointer, stack: Pointer
    ) -> c_int => |real| {
        EMULATOR_MAIN.get_or_init(|| main);
        real(enclave_main, count, arguments, init, fini, loader_fini, stack)
    }
}

extern "C" fn enclave_main(_: c_int, _: *mut *mut c_char, _: *mut *mut c_char) -> c_int {
    if let Err(error) = std::env::set_current_dir(folder::PATH) {
        eprintln!("{error}");
        return 1;
    }
    with_signals_blocked(|| donjon_core::main(&BEAM));
    let (line, variables) = EMULATOR.launch.wait();
    let text = |word: &String| CString::new(word.as_str()).unwrap_or_default().into_raw();
    let arguments = line.iter().map(text).chain([ptr::null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: the core's threads read no variables by now. The arguments live for good.
    unsafe {
        libc::clearenv();
        for (name, value) in variables {
            libc::setenv(text(name), text(value), 1);
        }
        on_exit(emulator_exited, ptr::null_mut());
        EMULATOR_MAIN.wait()(line.len() as c_int, arguments.as_mut_ptr(), environ)
    }
}

/// Threads inherit the mask, and the emulator expects its signals on threads of its own.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}

extern "C" fn emulator_exited(status: c_int, _: Pointer) {
    // SAFETY: a null stream stands for all of them. `exit` would flush them only after this.
    unsafe { libc::fflush(ptr::null_mut()) };
    exited(status as u8)
}

// After a crash dump the emulator leaves by one of these, past its exit handlers.

stand_in!(fn _exit(status: c_int) -> () => |_real| exited(status as u8));

stand_in! {
    fn abort() -> () => |real| match donjon_core::started() {
        // A panic of the core's own may hold the locks that an orderly end needs.
        Some(_) if !std::thread::panicking() => exited(128 + libc::SIGABRT as u8),
        _ => real(),
    }
}

pub fn terminate(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { real!(_exit: fn(c_int) -> !)(status) }
}
