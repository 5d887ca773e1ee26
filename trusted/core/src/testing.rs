//! What the unit tests give the core in place of a launcher.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use donjon_host::launcher::{Quota, SealedFolder};
use donjon_platforms::LauncherLink;
use donjon_protocol::control::{MAX_CONTROL_MESSAGE, Reply};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use tempfile::TempDir;

/// Serves a sealed folder on a thread of the test's own process.
pub struct FakeLauncher {
    pub folder: TempDir,
    pub link: Arc<LauncherLink>,
}

impl FakeLauncher {
    pub fn start() -> Self {
        let (folder, (ours, mut theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        let mut sealed_folder = SealedFolder::open(folder.path(), Quota::unlimited()).unwrap();
        std::thread::spawn(move || {
            while let Ok(ask) = read_frame(&theirs, MAX_CONTROL_MESSAGE) {
                let reply = sealed_folder.serve(ask).unwrap_or_else(|error| Reply::Failed {
                    errno: error.raw_os_error().unwrap_or(1),
                });
                theirs.write_all(&frame(&reply)).unwrap();
            }
        });
        Self { folder, link: Arc::new(LauncherLink::over(ours.into())) }
    }
}

pub fn identity(kind: Kind) -> Identity {
    Identity {
        kind,
        platform: Platform::default(),
        owner: Secret::random().public_key(),
        name: "app".parse().ok(),
        tree: Default::default(),
        runtime: String::new(),
        limits: Limits::default(),
        pin: None,
        unlock: Unlock::Owner,
    }
}
