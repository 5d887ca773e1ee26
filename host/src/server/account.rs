//! What one user has on a server.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use donjon_launcher::Instance;
use donjon_local_files::{At, names_in};
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::text::Size;
use parking_lot::Mutex;

use super::ServerRules;
use crate::Result;
use crate::bundle::Label;
use crate::launcher::{Quota, SupervisedBundle};
use crate::standalone::LABEL;

/// The most named enclaves that a user may have, including those that are stopped.
const MAX_NAMES: usize = 256;

pub struct Account {
    folder: PathBuf,
    pub disk: Arc<Quota>,
    /// Held while enclaves are started or stopped. Visitors do not need it.
    pub changing: Mutex<()>,
    pub running: Mutex<Running>,
    /// Whether its enclaves are still being brought back after the server's start.
    pub resuming: AtomicBool,
}

#[derive(Default)]
pub struct Running {
    pub named: BTreeMap<Name, Arc<SupervisedBundle>>,
    /// The named enclaves that count as stopped, since only their cores run.
    pub cores_alone: BTreeSet<Name>,
    pub runs: Vec<NamelessEnclave>,
    /// An enclave that was started ahead of the user's next run. It is ended when the user starts
    /// anything else.
    pub spare: Option<NamelessEnclave>,
}

#[derive(Clone)]
pub struct NamelessEnclave {
    pub label: Digest,
    pub identity: Identity,
    pub memory_charged: u64,
    pub instance: Arc<Instance>,
}

impl Running {
    pub fn with_workload(&self, name: &Name) -> Option<Arc<SupervisedBundle>> {
        self.named.get(name).filter(|_| !self.cores_alone.contains(name)).cloned()
    }

    /// The enclaves that count against the quota, which the spare does not, with their memory.
    fn charges(&self) -> impl Iterator<Item = (&Identity, u64)> {
        let runs = self.runs.iter().filter(|run| !run.instance.has_exited());
        let named = self.named.values().map(|it| (&it.label.identity, it.memory_charged));
        named.chain(runs.map(|run| (&run.identity, run.memory_charged)))
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.charges().map(|(identity, _)| identity)
    }

    /// Whether `wanted` fits beside the others, in place of any of its name.
    pub fn check_room(
        &self,
        rules: &ServerRules,
        wanted: &Identity,
        memory: u64,
    ) -> std::result::Result<(), Fault> {
        let others: Vec<_> =
            self.charges().filter(|(it, _)| it.name.is_none() || it.name != wanted.name).collect();
        if others.len() >= rules.enclaves {
            let quota = rules.enclaves;
            return Err(Fault::limit(format!(
                "the server's quota of {quota} enclaves is used up; stop one"
            )));
        }
        let memory = others.into_iter().map(|(_, it)| it).fold(memory, u64::saturating_add);
        if memory > rules.memory {
            return Err(Fault::limit(format!(
                "this would take {} of memory, over the server's quota of {}; lower --memory",
                Size(memory),
                Size(rules.memory)
            )));
        }
        Ok(())
    }
}

impl Account {
    pub fn open(folder: PathBuf, rules: &ServerRules) -> Result<Self> {
        let uploads = Self::uploads_in(&folder)?.values().sum::<u64>();
        let disk = Quota::new(rules.disk, size_of_folder(&folder.join("enclaves")) + uploads);
        Ok(Self {
            folder,
            disk,
            changing: Mutex::default(),
            running: Mutex::default(),
            resuming: false.into(),
        })
    }

    pub fn enclave(&self, name: &Name) -> PathBuf {
        self.folder.join("enclaves").join(name.as_str())
    }

    /// Like [`Account::enclave`], for a folder that may have to be made.
    pub fn folder_for(&self, name: &Name) -> Result<PathBuf> {
        let folder = self.enclave(name);
        if !folder.exists() && self.enclaves()?.len() >= MAX_NAMES {
            let limit = format!("a user may keep {MAX_NAMES} enclaves; remove one");
            return Err(Fault::limit(limit).into());
        }
        Ok(folder)
    }

    pub fn enclaves(&self) -> Result<Vec<Name>> {
        Ok(names_in(&self.folder.join("enclaves"))?.iter().flat_map(|name| name.parse()).collect())
    }

    /// The label is there for as long as the enclave should run.
    pub fn label(&self, name: &Name) -> Result<Option<Label>> {
        Ok(donjon_local_files::load(&self.enclave(name).join(LABEL))?)
    }

    pub fn remove_label(&self, name: &Name) -> Result<()> {
        let label = self.enclave(name).join(LABEL);
        Ok(donjon_local_files::if_present(fs::remove_file(&label)).map(drop).at("remove", label)?)
    }

    pub fn remove(&self, name: &Name) -> Result<()> {
        let size = size_of_folder(&self.enclave(name));
        donjon_local_files::remove_folder(&self.enclave(name))?;
        self.disk.give_back(size);
        Ok(())
    }

    /// The trees that count against the quota, with their sizes.
    pub fn uploads(&self) -> Result<BTreeMap<Digest, u64>> {
        Self::uploads_in(&self.folder)
    }

    pub fn uploads_in(folder: &Path) -> Result<BTreeMap<Digest, u64>> {
        let parse = |name: &String| {
            let (digest, size) = name.split_once('-')?;
            Some((Digest(hex::FromHex::from_hex(digest).ok()?), size.parse().ok()?))
        };
        Ok(names_in(&folder.join("trees"))?.iter().filter_map(parse).collect())
    }

    /// The size has been taken from the quota already.
    pub fn note_upload(&self, tree: Digest, size: u64) -> Result<()> {
        Ok(donjon_local_files::replace(&self.folder.join(format!("trees/{tree}-{size}")), &[])?)
    }

    /// Stops counting the trees that are not `in_use`, and names them.
    pub fn release_uploads(&self, in_use: &BTreeSet<Digest>) -> Result<Vec<Digest>> {
        let unused = self.uploads()?.into_iter().filter(|(tree, _)| !in_use.contains(tree));
        let release = |(tree, size)| {
            let path = self.folder.join(format!("trees/{tree}-{size}"));
            fs::remove_file(&path).at("remove", path)?;
            self.disk.give_back(size);
            Ok(tree)
        };
        unused.map(release).collect()
    }
}

/// The size of the sealed files and the pinned bundles, which are what counts against the quota.
fn size_of_folder(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    let sealed = entries.filter(|entry| entry.file_type().is_file() && entry.file_name() != LABEL);
    sealed.flat_map(|entry| entry.metadata()).map(|file| file.len()).sum()
}
