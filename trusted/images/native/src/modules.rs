//! The libraries that were deployed, and the functions that they declare.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use donjon_core::Deployment;
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::{Area, NEEDED};
use donjon_workload::workspace;
use parking_lot::{Mutex, RwLock};

use crate::clock;
use crate::loader::{EntryPoint, Library};

pub struct DeployedLibrary {
    pub name: String,
    /// Each has a folder of its own, since the loader identifies a library by its path.
    folder: String,
    library: OnceLock<Library>,
    serial_lock: Mutex<()>,
}

impl DeployedLibrary {
    /// Takes a deployment's libraries out of its folder, and runs none of them.
    pub fn all_of(deployment: &Deployment) -> Result<Vec<&'static Self>, Fault> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let take = |name: &String| {
            let folder = format!("/work/.module-{}/", COUNT.fetch_add(1, Relaxed));
            let path = format!("{}/{name}", workspace::area(deployment.id, Area::Code));
            fs::create_dir(&folder)?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
            fs::rename(path, format!("{folder}{name}"))?;
            let (library, serial_lock) = Default::default();
            Ok(&*Box::leak(Box::new(Self { name: name.clone(), folder, library, serial_lock })))
        };
        let names = deployment.contents.code.keys().filter(|name| !name.starts_with(NEEDED));
        names.map(take).collect::<Result<_, _>>().map_err(workspace::fault)
    }

    /// The first use runs its constructors.
    pub fn library(&self) -> Result<&Library, Fault> {
        if let Some(library) = self.library.get() {
            return Ok(library);
        }
        let _timed = clock::time();
        let library = Library::open(&format!("{}{}", self.folder, self.name)).map_err(|why| {
            let why = why.replace(&format!("{}{}: ", self.folder, self.name), "");
            Fault::failed(format!("{} cannot be loaded: {}", Escaped(&self.name), Escaped(&why)))
        })?;
        Ok(self.library.get_or_init(|| library))
    }

    pub fn is_loaded(&self) -> bool {
        self.library.get().is_some()
    }

    /// For a library that was rejected.
    pub fn remove_file(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

#[derive(Clone, Copy)]
pub struct ResolvedFunction {
    pub entry: EntryPoint,
    /// To be held during the call, if the library asked for one at a time.
    pub serial_lock: Option<&'static Mutex<()>>,
}

#[derive(Default)]
pub struct DeployedLibraries {
    /// The newest first.
    list: Vec<&'static DeployedLibrary>,
    found: RwLock<BTreeMap<String, ResolvedFunction>>,
}

impl DeployedLibraries {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn shares_a_name_with(&self, others: &[&DeployedLibrary]) -> bool {
        self.list.iter().any(|module| others.iter().any(|other| other.name == module.name))
    }

    /// The libraries in `new` replace those of the same names.
    pub fn with(&self, new: &[&'static DeployedLibrary]) -> Self {
        let kept = self.list.iter().filter(|old| new.iter().all(|it| it.name != old.name));
        Self { list: new.iter().chain(kept).copied().collect(), found: RwLock::default() }
    }

    pub fn find(&self, name: &str) -> Result<ResolvedFunction, Fault> {
        if let Some(function) = self.found.read().get(name) {
            return Ok(*function);
        }
        for module in &self.list {
            let library = module.library()?;
            if let Some(entry) = library.function(name) {
                let serial_lock = library.takes_one_at_a_time().then_some(&module.serial_lock);
                return Ok(*self
                    .found
                    .write()
                    .entry(name.into())
                    .or_insert(ResolvedFunction { entry, serial_lock }));
            }
        }
        let name: String = name.chars().take(100).collect();
        Err(Fault::failed(match self.is_empty() {
            true => "the enclave has no library yet; `donjon deploy` gives it one".into(),
            false => format!("no function `{}` is declared with DONJON_FUNCTION", Escaped(&name)),
        }))
    }
}
