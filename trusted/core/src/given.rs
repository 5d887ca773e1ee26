//! The files that deployments put into `/data`. None of them ever covers one of the workload's.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::text::Escaped;
use parking_lot::Mutex;

use crate::Enclave;
use crate::folder::PATH;

#[derive(Default)]
pub struct Given {
    /// Those that are in place.
    names: Mutex<BTreeSet<String>>,
    /// Whether deployments that were accepted earlier are being brought up.
    is_resuming: AtomicBool,
}

impl Given {
    /// A boot begins with none in place.
    pub fn during_boot<T>(&self, is_resuming: bool, boot: impl FnOnce() -> T) -> T {
        self.names.lock().clear();
        self.is_resuming.store(is_resuming, Relaxed);
        let booted = boot();
        self.is_resuming.store(false, Relaxed);
        booted
    }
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

impl Enclave {
    /// Fails before anything has changed if the workload has used one of these names.
    pub(crate) fn check_names_are_free(&self, names: &BTreeSet<String>) -> Result<(), Fault> {
        let given = self.given.names.lock();
        let exists = |name: &str| {
            let path = format!("{PATH}/{name}");
            self.image.sandbox().map_or_else(|| Path::new(&path).exists(), |it| it.exists(&path))
        };
        let mut folders = BTreeSet::new();
        for name in names.difference(&given) {
            let mut above = name.match_indices('/').map(|(end, _)| &name[..end]);
            let is_file =
                |it: &str| !given.contains(it) && exists(it) && !exists(&format!("{it}/"));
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
        let mut given = self.given.names.lock();
        let provided = match self.image.sandbox() {
            Some(sandbox) => sandbox.provide(name, bytes, is_executable),
            None => self.provide_here(name, &bytes, if is_executable { 0o755 } else { 0o644 }),
        };
        match provided {
            Ok(()) => _ = given.insert(name.into()),
            // There is no deploy left to fail, and only a running workload can remove its file.
            Err(fault)
                if fault.kind == FaultKind::Taken && self.given.is_resuming.load(Relaxed) =>
            {
                self.remark(&format!("a file is left out: {fault}"));
            }
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    pub(crate) fn withdraw(&self, name: &str) {
        if self.given.names.lock().remove(name) {
            match self.image.sandbox() {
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
            OutOfMemory => self.identity.limits.memory_fault(),
            _ => Fault::failed(format!("`{}` cannot be put into {PATH}: {error}", Escaped(name))),
        })
    }
}
