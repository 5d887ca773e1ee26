//! Tells the callers which signal a library died of, and ends the enclave in good order.
//!
//! The thread that crashed may hold any lock, so it only wakes others and stays where it is.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use donjon_protocol::fault::Fault;
use donjon_workload::identity;

/// How long each way of ending has before a blunter one is tried. It may be waiting for a lock that
/// the crashed thread holds.
const PATIENCE: Duration = Duration::from_secs(4);

const SIGNALS: [(c_int, &str); 7] = [
    (libc::SIGSEGV, "SIGSEGV (a bad address, or a stack overflow)"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGTRAP, "SIGTRAP"),
    (libc::SIGSYS, "SIGSYS"),
];

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static WATCHERS: [OnceLock<Thread>; 2] = [const { OnceLock::new() }; 2];

unsafe extern "C" {
    safe fn __getauxval(kind: c_ulong) -> c_ulong;
}

/// Rust sizes each thread's signal stack by `AT_MINSIGSTKSZ`. Gramine reports no size, and Rust
/// then takes 8K, which is less than a processor with AMX saves for a signal.
#[unsafe(no_mangle)]
extern "C" fn getauxval(kind: c_ulong) -> c_ulong {
    match kind {
        libc::AT_MINSIGSTKSZ => __getauxval(kind).max(32 << 10),
        _ => __getauxval(kind),
    }
}

pub fn watch() -> Result<(), Fault> {
    donjon_core::spawn("donjon-crash", end_in_order)?;
    donjon_core::spawn("donjon-crash", end_without_output)?;
    WATCHERS.iter().for_each(|watcher| _ = watcher.wait());
    for (signal, _) in SIGNALS {
        // SAFETY: all zeros are a valid `sigaction`.
        let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
        action.sa_sigaction = crashed as extern "C" fn(c_int) as usize;
        // On the signal stack that Rust gives each of its threads, it can run after an overflow.
        action.sa_flags = libc::SA_ONSTACK;
        // SAFETY: the handler takes no lock and allocates nothing.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    Ok(())
}

extern "C" fn crashed(signal: c_int) {
    crate::heap::abandon();
    let _ = CAUGHT.compare_exchange(0, signal, SeqCst, SeqCst);
    WATCHERS.iter().flat_map(OnceLock::get).for_each(Thread::unpark);
    thread::sleep(2 * PATIENCE);
    crate::process::terminate(128 + signal)
}

/// Returns after a crash, with its exit status and its description.
fn wait_for_crash(watcher: &OnceLock<Thread>) -> (u8, String) {
    watcher.get_or_init(thread::current);
    loop {
        match SIGNALS.into_iter().find(|(signal, _)| *signal == CAUGHT.load(SeqCst)) {
            Some((signal, name)) => {
                return (128 + signal as u8, format!("the library crashed with {name}"));
            }
            None => thread::park(),
        }
    }
}

/// Passes on the library's last output first.
fn end_in_order() {
    let (status, message) = wait_for_crash(&WATCHERS[0]);
    if identity().name.is_none() {
        let _ = std::io::stderr().write_all(format!("donjon: {message}\n").as_bytes());
        donjon_workload::exited(status, None)
    }
    donjon_workload::exited(status, Some(Fault::interrupted(message)))
}

fn end_without_output() {
    let (_, message) = wait_for_crash(&WATCHERS[1]);
    thread::sleep(PATIENCE);
    donjon_workload::abort(Fault::interrupted(message))
}
