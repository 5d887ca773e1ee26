//! The untrusted side: bundles, how each platform is launched, and the multi-user server.
//!
//! Nothing here sees a workload or an owner's key, and nothing here trusts a bundle.

#![deny(clippy::print_stderr, clippy::print_stdout)]

pub mod bundle;
pub mod launcher;
pub mod metrics;
pub mod platforms;
pub mod server;
pub mod standalone;
pub mod users;

use donjon_launcher::{Step, log};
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

impl From<donjon_launcher::Error> for Error {
    fn from(error: donjon_launcher::Error) -> Self {
        match error {
            donjon_launcher::Error::Step { step, cause } => Self::Step { step, cause },
            donjon_launcher::Error::Unusable(why) => Self::Unusable(why),
            donjon_launcher::Error::Fault(fault) => Self::Fault(fault),
        }
    }
}

impl Error {
    /// What a host tells a client of it.
    fn into_fault(self) -> Fault {
        match self {
            Self::Fault(fault) => fault,
            other => Fault::host(other),
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    Ok(donjon_launcher::spawn(name, work)?)
}

/// The program of this name in each folder of `PATH`, with links resolved.
pub fn on_path(program: &str) -> Vec<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).flat_map(|folder| folder.join(program).canonicalize()).collect()
}
