//! What the end-to-end tests share: machines that run the built `donjon`, and what they print.
//!
//! `DONJON_BIN` names the command, by default `target/release/donjon`. `DONJON_TEST_PLATFORM` is
//! `process` (the default), `gramine` or `hardware`, and decides how every enclave is launched.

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

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use disk::SmallDisk;
pub use machine::{Daemon, Machine};
pub use namespaces::Namespaces;
pub use networks::{Entered, Networks};
pub use outcome::Outcome;
pub use ports::free_port;
pub use process::{Process, children_of, enclaves_of, is_alive, kill, signal};
pub use random::Random;
pub use sockets::{allow_many_descriptors, is_open};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Platform {
    Process,
    Gramine,
    Hardware,
}

pub fn platform() -> Platform {
    match std::env::var("DONJON_TEST_PLATFORM").as_deref() {
        Err(_) | Ok("process") => Platform::Process,
        Ok("gramine") => Platform::Gramine,
        Ok("hardware") => Platform::Hardware,
        Ok(other) => panic!("DONJON_TEST_PLATFORM is process, gramine or hardware, not {other}"),
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().into()
}

pub fn executable() -> PathBuf {
    std::env::var_os("DONJON_BIN").map_or(checkout().join("target/release/donjon"), Into::into)
}

/// A file that the build leaves beside the command, such as `libdonjon.so`.
pub fn built(name: &str) -> String {
    executable().with_file_name(name).display().to_string()
}

/// Says that a test is skipped, past the harness's capture of output. In CI it fails instead.
pub fn skip(why: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "cannot skip in CI: {why}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("SKIPPED {test}: {why}\n").as_bytes(),
    )
    .unwrap();
}

fn existing(path: PathBuf, why: &str) -> Option<String> {
    if !path.exists() {
        skip(&format!("no {}: {why}", path.display()));
    }
    path.exists().then(|| path.display().to_string())
}

/// A tarball from `scripts/build-releases`, such as `shop-debian-erts`.
pub fn release(name: &str) -> Option<String> {
    existing(
        checkout().join(format!("target/releases/{name}.tar.gz")),
        "run scripts/build-releases",
    )
}

/// The .deb from `make package`.
pub fn package() -> Option<String> {
    let file = concat!("target/donjon_", env!("CARGO_PKG_VERSION"), "_amd64.deb");
    existing(checkout().join(file), "run make package")
}

pub const DEBIAN_OTP: &str = "/usr/lib/erlang";

/// Where `scripts/setup` keeps what it has fetched.
pub fn tools() -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map_or(std::env::home_dir().unwrap().join(".cache"), Into::into);
    std::env::var_os("DONJON_TOOLS").map_or(cache.join("donjon-tools"), PathBuf::from)
}

fn newest_otp_prefix() -> PathBuf {
    tools().join("otp-newest")
}

/// The prefix of the newest OTP, for `--runtime`.
pub fn newest_otp() -> Option<String> {
    existing(newest_otp_prefix(), "run scripts/setup test")
}

/// Waits for something that must come. The deadline is only there to end a test that has failed.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// For a command that is to succeed under a short `--timeout`, which a busy machine may pass.
#[track_caller]
pub fn in_time(mut command: impl FnMut() -> Outcome) -> Outcome {
    eventually("it ends in time", || Some(command()).filter(|it| !it.stderr.contains("time limit")))
}
