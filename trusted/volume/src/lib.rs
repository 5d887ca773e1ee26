//! The data folder as a file system, which the core serves through FUSE.
//!
//! ```text
//! kernel ─▶ fuse ─▶ files ─▶ backlog ─▶ sealer ─▶ the store's journal
//!                   ├ the tree (`donjon-tree`)
//!                   └ provided
//! ```
//!
//! The kernel caches all that it reads, and holds back no `write`. So a write that has returned is
//! in the core, whatever becomes of the workload.

#![forbid(unsafe_code)]

mod backlog;
mod files;
mod fuse;
mod provided;
mod sealer;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use donjon_core::spawn;
use donjon_core::store::Store;
use donjon_protocol::fault::Fault;
use donjon_tree::Place;
use fuser::{Config, INodeNo, Notifier, Session, SessionACL};
use parking_lot::Mutex;

use backlog::Backlog;
use files::Files;
use fuse::Server;
use sealer::Sealer;

/// What the volume needs of the enclave around it.
pub trait Host {
    /// How many more bytes the sealed folder may take, if the host says.
    fn space(&self) -> Option<u64>;

    /// Adds a line to the log.
    fn remark(&self, line: &str);

    /// There is something to seal again. The change has not returned to the workload yet.
    fn changed(&self) {}
}

#[derive(Clone)]
pub struct Volume {
    shared: Arc<Shared>,
    kernel: Notifier,
}

struct Shared {
    /// Locked before the backlog, and never while waiting for the host or the kernel.
    files: Mutex<Files>,
    backlog: Arc<Backlog>,
    host: Arc<dyn Host + Send + Sync>,
}

impl Volume {
    /// Replays the journal, and serves the kernel on threads of its own. The files may take
    /// `capacity` bytes of memory.
    ///
    /// `device` must be mounted with `default_permissions`, for the kernel checks the modes.
    pub fn serve(
        device: OwnedFd,
        store: &'static Store,
        capacity: u64,
        host: impl Host + Send + Sync + 'static,
    ) -> Result<Self, Fault> {
        let host = Arc::new(host);
        let listener = host.clone();
        let backlog = Arc::new(Backlog::new(capacity, move || listener.changed()));
        let files = Files::new(sealer::replay(store, capacity)?, capacity, backlog.clone());
        let shared = Arc::new(Shared { files: files.into(), backlog, host });

        let failed = |error| Fault::host(format!("the data folder cannot be served: {error}"));
        let server = Server(shared.clone());
        let session = Session::from_fd(server, device, SessionACL::All, Config::default());
        let session = session.map_err(failed)?;
        let volume = Self { shared: shared.clone(), kernel: session.notifier() };
        let sealer = Sealer::new(shared.clone(), store);
        spawn("donjon-journal", move || sealer.run())?;
        spawn("donjon-volume", move || {
            if let Err(error) = session.run() {
                shared.host.remark(&failed(error).message);
            }
        })?;
        Ok(volume)
    }

    /// Returns once every change so far is on the host's disk. Costs one atomic load if it is.
    ///
    /// What was stored into a shared mapping is a change from its `msync` or `munmap` on.
    pub fn sync(&self) -> Result<(), Fault> {
        self.shared.backlog.sync()
    }

    pub fn is_sealed(&self) -> bool {
        self.shared.backlog.is_sealed()
    }

    /// Puts a deployment's file at this path, which is relative to the folder. It is read-only and
    /// is not journalled. A file of the workload's at that path is hidden until it is withdrawn.
    pub fn provide(&self, path: &str, contents: Vec<u8>, executable: bool) -> Result<(), Fault> {
        let (mode, mut changed) = (if executable { 0o755 } else { 0o644 }, Vec::new());
        let result = self.shared.files.lock().provide(path, &contents, mode, &mut changed);
        self.invalidate(&changed);
        result.map_err(|errno| {
            let why = match errno {
                rustix::io::Errno::ISDIR => "a folder has its name".into(),
                rustix::io::Errno::NOTDIR => "a file has the name of a folder above it".into(),
                _ => errno.to_string(),
            };
            Fault::failed(format!("the deployment's file {path:?} cannot be put in /data: {why}"))
        })
    }

    /// Withdraws all provided files.
    pub fn withdraw_all(&self) {
        let changed = self.shared.files.lock().withdraw_all();
        self.invalidate(&changed);
    }

    /// These fail only where the kernel has cached nothing.
    fn invalidate(&self, places: &[Place]) {
        for Place { directory, name } in places {
            let _ = self.kernel.inval_entry(INodeNo(*directory), OsStr::from_bytes(name));
            let _ = self.kernel.inval_inode(INodeNo(*directory), -1, 0);
        }
    }
}
