//! The untrusted side: bundles, the launcher and its sandbox, and the multi-user server.
//!
//! Nothing here sees a workload or an owner's key, and nothing here trusts a bundle.

#![deny(clippy::print_stderr, clippy::print_stdout)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("enclaves run on Linux on x86-64 only");

pub mod bundle;
pub mod dns;
mod frontend;
pub mod jail;
pub mod launcher;
pub mod platforms;
pub mod sandbox;
pub mod server;
pub mod standalone;

use donjon_protocol::fault::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] donjon_local_files::FileError),
    #[error("cannot {step}: {cause}")]
    Step { step: &'static str, cause: std::io::Error },
    /// Something that was asked for cannot be done. The text says why, and what to do.
    #[error("{0}")]
    Unusable(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Names the step that failed.
trait Step<T> {
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Step { step, cause: cause.into() })
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(512 << 10);
    thread.spawn(work).map(drop).step("start a thread")
}

/// Unlike `eprintln!`, this does not panic where the log's disk is full or its reader has gone.
fn log(line: impl std::fmt::Display) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes());
}

/// An `accept` fails at once for as long as descriptors have run out, so without a pause its
/// loop would keep a processor busy.
fn pause_after_failed_accept() {
    std::thread::sleep(std::time::Duration::from_millis(20));
}

/// The program of this name in each folder of `PATH`, with links resolved.
pub fn on_path(program: &str) -> Vec<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).flat_map(|folder| folder.join(program).canonicalize()).collect()
}
