//! The workload's `/data`, whether a sandbox serves it or it lies in the core's own process.
//!
//! Deployments put files there too. None of those ever covers a file of the workload's.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::text::Escaped;
use donjon_store::Store;
use parking_lot::Mutex;

use crate::common::CommonParts;
use crate::folder::{Folder, PATH};
use crate::sandbox::WorkloadSandbox;

pub struct DataFolder {
    common: CommonParts,
    sandbox: Option<&'static dyn WorkloadSandbox>,
    /// In use only where there is no sandbox.
    pub folder: Folder,
    /// The names of the deployments' files that are in place.
    provided: Mutex<BTreeSet<String>>,
    /// Whether deployments that were accepted earlier are being brought up.
    is_resuming: AtomicBool,
}

/// A workload's parts carry no modes, so a file's first bytes decide whether it is executable.
pub fn is_program(start: &[u8]) -> bool {
    start.starts_with(b"\x7fELF") || start.starts_with(b"#!")
}

fn clash(name: &str, own: &str) -> Fault {
    Fault::taken(format!(
        "the deployment's file `{}` clashes with the workload's own `{PATH}/{}`; \
         rename the file, or have the workload remove its own",
        Escaped(name),
        Escaped(own)
    ))
}

impl DataFolder {
    pub(crate) fn new(common: CommonParts) -> Self {
        let folder = Folder::new(common.identity.limits.memory, common.state, common.logs);
        let (provided, is_resuming) = Default::default();
        Self { common, sandbox: common.image.sandbox, folder, provided, is_resuming }
    }

    /// Makes the sealed files available, before the first boot.
    pub(crate) fn open(&self, store: &'static Store) -> Result<(), Fault> {
        match self.sandbox {
            Some(sandbox) => sandbox.mount(store),
            None if self.common.identity.kind.runs_code() => self.folder.restore(store),
            None => Ok(()),
        }
    }

    /// Seals all that has been written so far.
    pub(crate) fn sync(&self) -> Result<(), Fault> {
        self.sandbox.map_or_else(|| self.folder.sync_all(), |it| it.sync())
    }

    /// The last sync, before the enclave ends.
    pub(crate) fn finish(&self, store: &Store) -> Result<(), Fault> {
        match self.sandbox {
            Some(sandbox) => sandbox.sync().and_then(|()| sandbox.failure().map_or(Ok(()), Err)),
            None => self.folder.finish(store),
        }
    }

    /// Why changes are not being stored, for as long as that lasts.
    pub(crate) fn failure(&self) -> Option<Fault> {
        self.sandbox.map_or_else(|| self.folder.failure(), |it| it.failure())
    }

    pub(crate) fn read(&self, name: &str) -> Option<Box<dyn Read>> {
        let path = format!("{PATH}/{name}");
        match self.sandbox {
            Some(sandbox) => sandbox.open(path),
            None => Some(Box::new(std::fs::File::open(path).ok()?)),
        }
    }

    /// Runs `boot`, which begins with none of the deployments' files in place.
    pub(crate) fn during_boot<T>(&self, is_resuming: bool, boot: impl FnOnce() -> T) -> T {
        self.provided.lock().clear();
        self.is_resuming.store(is_resuming, Relaxed);
        let booted = boot();
        self.is_resuming.store(false, Relaxed);
        booted
    }

    /// Fails if the workload has used one of these names. It changes nothing.
    pub(crate) fn check_names_are_free(&self, names: &BTreeSet<String>) -> Result<(), Fault> {
        let provided = self.provided.lock();
        let exists = |name: &str| {
            let path = format!("{PATH}/{name}");
            self.sandbox.map_or_else(|| Path::new(&path).exists(), |it| it.exists(&path))
        };
        let mut folders = BTreeSet::new();
        for name in names.difference(&provided) {
            let mut above = name.match_indices('/').map(|(end, _)| &name[..end]);
            let is_file =
                |it: &str| !provided.contains(it) && exists(it) && !exists(&format!("{it}/"));
            let obstacle = above.find(|folder| folders.insert(*folder) && is_file(folder));
            if let Some(own) = obstacle.or(exists(name).then_some(name)) {
                return Err(clash(name, own));
            }
        }
        Ok(())
    }

    /// Puts a deployment's file into `/data`, where the workload cannot change it.
    pub fn provide(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let is_executable = is_program(&bytes) || name.ends_with(".so");
        let mut provided = self.provided.lock();
        let placed = match self.sandbox {
            Some(sandbox) => sandbox.provide(name, bytes, is_executable),
            None => self.provide_here(name, &bytes, if is_executable { 0o755 } else { 0o644 }),
        };
        match placed {
            Ok(()) => _ = provided.insert(name.into()),
            // The deploy was accepted long ago, and the workload must run to remove its own file.
            Err(fault) if fault.kind == FaultKind::Taken && self.is_resuming.load(Relaxed) => {
                self.common.logs.remark(&format!("a file is left out: {fault}"));
            }
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    /// Removes a deployment's file.
    pub(crate) fn withdraw(&self, name: &str) {
        if self.provided.lock().remove(name) {
            match self.sandbox {
                Some(sandbox) => sandbox.withdraw(name),
                None => self.folder.lock().withdraw(&Path::new(PATH).join(name)),
            }
        }
    }

    fn provide_here(&self, name: &str, bytes: &[u8], mode: u32) -> Result<(), Fault> {
        use std::io::ErrorKind::{AlreadyExists, NotADirectory, OutOfMemory, PermissionDenied};
        let mut recorder = self.folder.lock();
        let provided = recorder.provide(&Path::new(PATH).join(name), bytes, mode);
        let provided = provided.inspect_err(|_| recorder.remove_unused_folders());
        provided.map_err(|error| match error.kind() {
            AlreadyExists | NotADirectory => clash(name, name),
            PermissionDenied => Fault::taken(format!(
                "the workload has made the folder of `{PATH}/{}` read-only; have it allow writing",
                Escaped(name)
            )),
            OutOfMemory => self.common.identity.limits.memory_fault(),
            _ => Fault::failed(format!("`{}` cannot be put into {PATH}: {error}", Escaped(name))),
        })
    }
}
