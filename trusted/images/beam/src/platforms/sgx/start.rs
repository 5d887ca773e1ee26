//! The start and the end of the process.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use donjon_c_library::{real, stand_in};
use donjon_core::folder;
use donjon_sgx_beam_launch::EmulatorCommand;

use super::emulator::{BEAM, COMMAND};
use super::exit::exited;

type EmulatorMain = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;
type VoidPtr = *mut c_void;

static EMULATOR_MAIN: OnceLock<EmulatorMain> = OnceLock::new();

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, VoidPtr), argument: VoidPtr) -> c_int;
    static environ: *mut *mut c_char;
}

stand_in! {
    fn __libc_start_main(
        main: EmulatorMain, count: c_int, arguments: VoidPtr, init: VoidPtr, fini: VoidPtr,
        loader_fini: VoidPtr, stack: VoidPtr
    ) -> c_int => |real| {
        EMULATOR_MAIN.get_or_init(|| main);
        // SAFETY: `enclave_main` has the signature of `main`, and the rest is as `_start` gave it.
        unsafe { real(enclave_main, count, arguments, init, fini, loader_fini, stack) }
    }
}

extern "C" fn enclave_main(_: c_int, _: *mut *mut c_char, _: *mut *mut c_char) -> c_int {
    if let Err(error) = std::env::set_current_dir(folder::PATH) {
        eprintln!("{error}");
        return 1;
    }
    with_signals_blocked(|| donjon_core::main(&BEAM.image()));
    let EmulatorCommand { line, variables, .. } = COMMAND.wait();
    let text = |word: &String| CString::new(word.as_str()).unwrap_or_default().into_raw();
    let arguments = line.iter().map(text).chain([ptr::null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: the core's threads have finished reading variables, and each name and value is a C
    // string.
    unsafe {
        libc::clearenv();
        for (name, value) in variables {
            libc::setenv(text(name), text(value), 1);
        }
    }
    // SAFETY: the handler ignores its argument, and this library is never unloaded.
    unsafe { on_exit(emulator_exited, ptr::null_mut()) };
    // SAFETY: `arguments` holds that many C strings and then null, and none of it is ever freed.
    unsafe { EMULATOR_MAIN.wait()(line.len() as c_int, arguments.as_mut_ptr(), environ) }
}

/// Threads inherit the mask, and the emulator expects its signals on threads of its own.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: ignoring a signal installs no handler, and `sigfillset` fills `all` before it is
    // read.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: the call above has written the old mask into `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

extern "C" fn emulator_exited(status: c_int, _: VoidPtr) {
    // SAFETY: a null stream stands for all of them. `exit` would flush them only after this.
    unsafe { libc::fflush(ptr::null_mut()) };
    exited(status as u8)
}

// After a crash dump the emulator calls `_exit` or `abort`, which skip its exit handlers.

stand_in!(fn _exit(status: c_int) -> () => { exited(status as u8) });

stand_in! {
    fn abort() -> () => |real| {
        match donjon_core::started() {
            // A thread of the core that panics may hold the locks that an orderly end needs.
            Some(_) if !std::thread::panicking() => exited(128 + libc::SIGABRT as u8),
            // SAFETY: `abort` takes no arguments, and has no preconditions.
            _ => unsafe { real() },
        }
    }
}

/// Ends the process by the C library's own `_exit`, and not by the stand-in.
pub fn terminate(status: i32) -> ! {
    let exit = real!(_exit: fn(c_int) -> !);
    // SAFETY: this is the signature of `_exit`, which has no preconditions.
    unsafe { exit(status) }
}
