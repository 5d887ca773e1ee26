//! What the end-to-end tests share: machines that run the built `donjon`, and what they print.
//!
//! `DONJON_BIN` names the command, by default `target/release/donjon`. `DONJON_TEST_PLATFORM` is
//! `process` (the default), `vm`, `gramine` or `hardware`, and decides how every enclave is launched.

mod capture;
mod coordinator;
mod disk;
mod machine;
pub mod manual;
mod namespaces;
mod networks;
mod outcome;
mod ports;
mod process;
mod random;
mod sockets;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use capture::{holds, record, recorded};
pub use coordinator::CoordinatorHost;
pub use disk::SmallDisk;
pub use donjon_test_needs::{
    Platform, checkout, container_image, is_root, newest_otp, package, platform, release, tools,
};
pub use machine::{Daemon, Machine};
pub use namespaces::Namespaces;
pub use networks::{NetworkGuard, Networks};
pub use outcome::Outcome;
pub use ports::free_port;
pub use process::{Process, children_of, enclaves_of, is_alive, kill, signal, variables_of};
pub use random::Random;
pub use sockets::{allow_many_descriptors, is_open};

pub fn executable() -> PathBuf {
    std::env::var_os("DONJON_BIN").map_or(checkout().join("target/release/donjon"), Into::into)
}

/// A file that the build leaves beside the command, such as `libdonjon.so`.
pub fn built(name: &str) -> String {
    executable().with_file_name(name).display().to_string()
}

pub const DEBIAN_OTP: &str = "/usr/lib/erlang";

/// How often to repeat what restarts an enclave. Each boot of an emulated VM takes many seconds.
pub fn rounds(usual: usize, in_a_vm: usize) -> usize {
    if platform() == Platform::Vm { in_a_vm } else { usual }
}

/// The value of `--allow-connect` for a port at any address, the host's loopback included. A VM
/// reaches that only where a rule names it.
pub fn with_loopback(port: impl std::fmt::Display) -> String {
    match platform() {
        Platform::Vm => format!("{port},127.0.0.1:{port}"),
        _ => port.to_string(),
    }
}

/// Waits for a state that must come. The deadline is only there to end a test that has failed.
///
/// `look` must only observe. To repeat an action until it succeeds would hide that it had failed.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(240), "it never happened: {what}");
        // Looking often would take the processor from what is slow already.
        let pause = started.elapsed() / 20;
        std::thread::sleep(pause.clamp(Duration::from_millis(25), Duration::from_secs(1)));
    }
}
