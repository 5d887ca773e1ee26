//! Tells the callers which signal a library died of, and ends the enclave in good order.
//!
//! The thread that crashed may hold any lock, so it only wakes another and stays where it is.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use donjon_core::enclave;
use donjon_protocol::fault::Fault;

/// How long an orderly end may take. It may need a lock that the crashed thread holds.
const PATIENCE: Duration = Duration::from_secs(10);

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
static REPORTER: OnceLock<Thread> = OnceLock::new();

pub fn watch() -> Result<(), Fault> {
    donjon_core::spawn("donjon-crash", report)?;
    REPORTER.wait();
    for (signal, _) in SIGNALS {
        // SAFETY: all zeros are a valid `sigaction`, and the handler takes no lock and no memory.
        // It runs on the spare stack that Rust gives each of its threads, so an overflow reaches it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = crashed as extern "C" fn(c_int) as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    Ok(())
}

extern "C" fn crashed(signal: c_int) {
    let _ = CAUGHT.compare_exchange(0, signal, SeqCst, SeqCst);
    if let Some(reporter) = REPORTER.get() {
        reporter.unpark();
    }
    thread::sleep(PATIENCE);
    crate::process::terminate(128 + signal)
}

fn report() {
    REPORTER.get_or_init(thread::current);
    let (signal, name) = loop {
        match SIGNALS.into_iter().find(|(signal, _)| *signal == CAUGHT.load(SeqCst)) {
            Some(caught) => break caught,
            None => thread::park(),
        }
    };
    let message = format!("the library crashed with {name}");
    if enclave().identity.name.is_none() {
        let _ = std::io::stderr().write_all(format!("donjon: {message}\n").as_bytes());
        enclave().exited(128 + signal as u8, None, None)
    }
    enclave().exited(128 + signal as u8, None, Some(Fault::interrupted(message)))
}
