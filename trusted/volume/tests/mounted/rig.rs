//! A host whose disk the tests can stall or fill, and a mount that they can crash.

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use donjon_core::folder::JOURNAL;
use donjon_core::store::{Encoded, Sealed, Store};
use donjon_host::launcher::{Quota, Vault};
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Reply};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_protocol::state::StoreKey;
use donjon_tree::Change;
use donjon_volume::Volume;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};
use tempfile::TempDir;

pub const MB: usize = 1 << 20;

/// Sees each ask first, and may fail it or keep it waiting.
type Hook = Box<dyn FnMut(&Ask) -> Result<(), Errno> + Send>;

pub struct Disk {
    _folder: TempDir,
    pub quota: Arc<Quota>,
    vault: Arc<Mutex<(Vault, Hook)>>,
    identity: Identity,
    key: StoreKey,
}

impl Disk {
    /// Skips the test where it cannot mount.
    pub fn new() -> Option<Self> {
        Self::with_quota(u64::MAX)
    }

    pub fn with_quota(limit: u64) -> Option<Self> {
        if let Err(error) = mount() {
            donjon_tests::skip(&format!("mounting FUSE takes root and /dev/fuse: {error}"));
            return None;
        }
        let (folder, quota) = (tempfile::tempdir_in("/dev/shm").unwrap(), Quota::new(limit, 0));
        let vault = Vault::open(folder.path(), quota.clone()).unwrap();
        let vault = Arc::new(Mutex::new((vault, Box::new(|_: &Ask| Ok(())) as Hook)));
        let key = StoreKey { salt: Nonce::random(), key: Secret::random() };
        let disk = Self { _folder: folder, quota, vault, identity: identity(), key };
        Store::create(&disk.connect().0, &disk.identity, &disk.key, None).unwrap();
        Some(disk)
    }

    pub fn intercept(&self, hook: impl FnMut(&Ask) -> Result<(), Errno> + Send + 'static) {
        self.vault.lock().1 = Box::new(hook);
    }

    fn connect(&self) -> (Arc<donjon_platform::Host>, Link) {
        let ((ours, mut theirs), vault) = (UnixStream::pair().unwrap(), self.vault.clone());
        let socket = theirs.try_clone().unwrap();
        let server = std::thread::spawn(move || {
            while let Ok(ask) = read_frame(&theirs, MAX_CONTROL_MESSAGE) {
                let (vault, hook) = &mut *vault.lock();
                let reply = hook(&ask).map_err(io::Error::from).and_then(|()| vault.serve(ask));
                let failed =
                    |error: io::Error| Reply::Failed { errno: errno(error).raw_os_error() };
                let _ = theirs.write_all(&frame(&reply.unwrap_or_else(failed)));
            }
        });
        (Arc::new(donjon_platform::Host::over(ours.into())), Link { socket, server: Some(server) })
    }

    fn open_over(&self, host: &Arc<donjon_platform::Host>) -> Store {
        Sealed::find(host, &self.identity).unwrap().unwrap().open(self.key.key.clone()).unwrap()
    }

    pub fn with_store<T>(&self, work: impl FnOnce(&Store) -> T) -> T {
        work(&self.open_over(&self.connect().0))
    }

    pub fn append(&self, changes: &[Change]) {
        self.with_store(|store| store.append(JOURNAL, Encoded(changes)).unwrap());
    }

    pub fn boot(&self) -> Mounted {
        self.boot_with(256 * MB).unwrap()
    }

    pub fn boot_with(&self, capacity: usize) -> Result<Mounted, Fault> {
        let ((host, link), (device, mount)) = (self.connect(), mount().unwrap());
        let (store, log) = (&*Box::leak(Box::new(self.open_over(&host))), Arc::default());
        let volume = Volume::serve(device, store, capacity as u64, Host(host, Arc::clone(&log)))?;
        let root = format!("/proc/self/fd/{}/.", mount.as_raw_fd()).into();
        Ok(Mounted { volume, store, log, root, _link: link, _mount: mount })
    }
}

struct Link {
    socket: UnixStream,
    server: Option<std::thread::JoinHandle<()>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.socket.shutdown(Shutdown::Both).unwrap();
        let _ = self.server.take().filter(|_| !std::thread::panicking()).map(|it| it.join());
    }
}

/// Dropping it is a crash: nothing more reaches the disk.
pub struct Mounted {
    pub volume: Volume,
    pub store: &'static Store,
    pub log: Arc<Mutex<Vec<String>>>,
    pub root: PathBuf,
    _link: Link,
    _mount: OwnedFd,
}

impl Mounted {
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    pub fn free(&self) -> usize {
        let status = rustix::fs::statvfs(&self.root).unwrap();
        (status.f_bavail * status.f_frsize) as usize
    }

    pub fn restart(self, disk: &Disk) -> Self {
        self.volume.sync().unwrap();
        drop(self);
        disk.boot()
    }

    /// Returns once the journal has been rewritten.
    pub fn churn(&self) {
        let (file, mut largest) = (File::create(self.path("churn")).unwrap(), 0);
        for _ in 0..200 {
            rustix::io::pwrite(&file, &vec![1; MB], 0).unwrap();
            file.sync_all().unwrap();
            match self.store.size(JOURNAL) {
                size if size < largest => return std::fs::remove_file(self.path("churn")).unwrap(),
                size => largest = size,
            }
        }
        panic!("the journal was never rewritten");
    }
}

struct Host(Arc<donjon_platform::Host>, Arc<Mutex<Vec<String>>>);

impl donjon_volume::Host for Host {
    fn space(&self) -> Option<u64> {
        let Ok(Reply::Space(space)) = self.0.ask(&Ask::Space) else { return None };
        Some(space)
    }

    fn remark(&self, line: &str) {
        self.1.lock().push(line.into());
    }
}

/// The mount is attached nowhere, so it ends with its descriptor.
fn mount() -> io::Result<(OwnedFd, OwnedFd)> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let number = device.as_raw_fd().to_string();
    for (key, value) in
        [("fd", &*number), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")]
    {
        fsconfig_set_string(&context, key, value)?;
    }
    fsconfig_set_flag(&context, "default_permissions")?;
    fsconfig_create(&context)?;
    Ok((device.into(), fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
}

fn identity() -> Identity {
    Identity {
        kind: Kind::Beam,
        platform: Platform::Process,
        owner: Secret::random().public_key(),
        name: "app".parse().ok(),
        tree: Default::default(),
        runtime: String::new(),
        limits: Limits::default(),
        pin: None,
        unlock: Unlock::Owner,
    }
}

pub fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

#[track_caller]
pub fn fails<T>(result: Result<T, impl Into<io::Error>>, expected: Errno) {
    assert_eq!(result.err().map(|error| errno(error.into())), Some(expected));
}
