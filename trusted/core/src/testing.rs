//! What the unit tests give the core in place of a launcher, a platform and an image.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use donjon_host::launcher::{Quota, SealedFolder};
use donjon_platforms::{Inside, LauncherLink, SealingKey};
use donjon_protocol::control::{MAX_CONTROL_MESSAGE, Reply};
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::evidence::{CpuSvn, Evidence, ReportData};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use rustix::io::Errno;
use tempfile::TempDir;

use crate::{Core, CoreSetup, Deployment, Image, Lifecycle};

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

    /// A core that has not looked at the sealed folder yet. Its image does no job but to boot.
    pub fn core(&self, identity: Identity) -> &'static Core {
        let setup = CoreSetup {
            identity,
            image: Image::new(&IdleImage),
            platform: Box::new(FakePlatform),
            launcher: self.link.clone(),
            is_core_alone: false,
            stdin: io::pipe().unwrap().1,
            flusher: mpsc::sync_channel(1).0,
        };
        Core::new(setup).unwrap()
    }
}

struct IdleImage;

impl Lifecycle for IdleImage {
    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        Ok(())
    }
}

/// It has a fixed sealing key, and neither evidence nor a network.
struct FakePlatform;

impl Inside for FakePlatform {
    fn confine(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn takes_descriptors(&self) -> bool {
        true
    }

    fn evidence(&self, _: &LauncherLink, _: &ReportData) -> Result<Evidence, Fault> {
        Err(Fault::failed("this platform has no evidence"))
    }

    fn sealing_key(&self, _: &LauncherLink) -> Result<SealingKey, Fault> {
        Ok(SealingKey::lasting(Secret([7; 32]), None))
    }

    fn earlier_sealing_key(&self, _: &LauncherLink, _: CpuSvn) -> Option<SealingKey> {
        None
    }

    fn max_sessions(&self) -> usize {
        4
    }

    fn needs_locked_memory(&self) -> bool {
        false
    }

    fn listen(&self, _: &LauncherLink, _: BorrowedFd, _: SocketAddr, _: i32) -> io::Result<()> {
        Err(Errno::ACCESS.into())
    }

    fn connect(
        &self,
        _: &LauncherLink,
        _: BorrowedFd,
        _: SocketAddr,
        _: bool,
    ) -> Result<(), Errno> {
        Err(Errno::ACCESS)
    }

    fn dial(&self, _: &LauncherLink, _: &str) -> io::Result<OwnedFd> {
        Err(Errno::ACCESS.into())
    }

    fn workload_sandbox(&self, _: &LauncherLink) -> io::Result<OwnedFd> {
        Err(Errno::ACCESS.into())
    }

    fn volume_device(&self, _: &LauncherLink) -> io::Result<OwnedFd> {
        Err(Errno::ACCESS.into())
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
        coordinator: None,
    }
}
