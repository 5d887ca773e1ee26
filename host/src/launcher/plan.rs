//! Measures a bundle, and works out the sandbox that it runs in.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use donjon_local_files::At;
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity, Kind, Platform};

use super::{Launcher, Reach};
use crate::bundle::{IMAGE, LOADER, Label, Libraries, PROGRAM, SignedManifest, Tree};
use crate::gramine::{self, Gramine};
use crate::jail::{self, Plan, WEAK_SANDBOX_VARIABLE};
use crate::sandbox::CORE;
use crate::{Error, Result, sandbox};

/// What of a tree is mounted. Naming them keeps a bundle from covering `/dev` or `/proc`.
const TOP_LEVEL: [&str; 5] = [PROGRAM, "lib", "otp", "etc", "gramine"];
/// For a core's own code, sessions and log.
const CORE_ALLOWANCE: u64 = 64 << 20;
/// Gramine's own memory, and its copies of the bundle's files. Hardware does not count those either.
const GRAMINE_ALLOWANCE: u64 = 24 << 20;
const MANIFEST_ROOM: u64 = 16 << 20;
const SGX_DEVICE: &str = "/dev/sgx_enclave";
const QUOTING_SERVICE: &str = "/var/run/aesmd";

/// One launch, ready to start.
pub struct Setup {
    /// As measured: with the hash that the files have now.
    pub identity: Identity,
    pub plan: Plan,
    /// For a workload that runs apart from its core. `plan` is then the core's.
    pub sandbox: Option<sandbox::Plan>,
    /// Whether evidence and sealing keys come from the processor, and never from the launcher.
    pub hardware: bool,
    /// Gramine's manifest, for as long as the enclave needs it.
    _scratch: Option<tempfile::TempDir>,
}

impl Setup {
    pub fn new(launcher: &Launcher, label: &Label, tree: &Tree) -> Result<Self> {
        let files = tree.files()?;
        let identity = Identity { tree: Tree::digest_of(&files), ..label.identity.clone() };
        if identity.tree != tree.digest {
            let folder = tree.root();
            crate::log(format_args!(
                "donjon: the cached files in {} were changed; delete their folder",
                folder.display()
            ));
        }
        let mut setup = Self::process(identity, tree);
        if setup.identity.platform == Platform::Sgx {
            setup.put_under_gramine(launcher, label.signed.as_ref(), tree, &files)?;
        } else if files.contains_key(CORE) {
            setup.split(launcher, tree);
        } else if !setup.identity.kind.runs_code()
            && !launcher.is_shared
            && jail::landlock_version() >= 3
        {
            setup.do_without_namespaces(tree);
        }
        let connects = !setup.plan.connect.is_empty();
        setup.keep_within(&launcher.reach)?;
        match jail::missing_protection(jail::landlock_version(), connects, setup.plan.gramine) {
            None => {}
            Some(missing) if std::env::var(WEAK_SANDBOX_VARIABLE).is_ok_and(|it| it == "1") => {
                crate::log(format_args!("donjon: warning: {missing}"));
            }
            Some(missing) => {
                let consent = format!("{WEAK_SANDBOX_VARIABLE}=1 runs without that");
                return Err(Error::Unusable(format!("{missing} or newer; {consent}")));
            }
        }
        Ok(setup)
    }

    /// The tree's program on the kernel itself. The BEAM has its image preloaded.
    pub fn process(identity: Identity, tree: &Tree) -> Self {
        let mounts = TOP_LEVEL.map(|name| (tree.root().join(name), Path::new("/").join(name)));
        let mut plan = Plan {
            mounts: mounts.into_iter().filter(|(source, _)| source.exists()).collect(),
            file_space: identity.limits.memory,
            listen: identity.limits.listen.clone(),
            connect: identity.limits.connect.clone(),
            gramine: false,
            arguments: vec![format!("/lib/{LOADER}"), format!("/{PROGRAM}")],
            variables: vec![
                // The libraries that travel with a workload are put into the second.
                ("LD_LIBRARY_PATH".into(), "/lib:/work".into()),
                (IDENTITY_VARIABLE.into(), identity.to_hex()),
            ],
            only_folder: None,
        };
        if identity.kind == Kind::Beam {
            plan.variables.push(("LD_PRELOAD".into(), format!("/{IMAGE}")));
        }
        Self { identity, plan, sandbox: None, hardware: false, _scratch: None }
    }

    /// The jail holds only the core, which has no ports. The workload gets a sandbox of its own.
    fn split(&mut self, launcher: &Launcher, tree: &Tree) {
        let mounts = [CORE, "lib"].map(|name| (tree.root().join(name), Path::new("/").join(name)));
        self.plan = Plan {
            mounts: mounts.into_iter().filter(|(source, _)| source.exists()).collect(),
            // A core keeps no files.
            file_space: 1 << 20,
            arguments: vec![format!("/lib/{LOADER}"), format!("/{CORE}")],
            variables: vec![
                ("LD_LIBRARY_PATH".into(), "/lib".into()),
                (IDENTITY_VARIABLE.into(), self.identity.to_hex()),
            ],
            ..Plan::default()
        };
        let network = sandbox::network::Policy::new(&self.identity, launcher);
        self.sandbox = Some(sandbox::Plan::new(self.identity.clone(), tree.root(), network));
    }

    /// A `tls` enclave on `process` asks the launcher for the connections that it may not make.
    fn keep_within(&mut self, reach: &Reach) -> Result<()> {
        let checked = self.plan.connect.iter().find(|port| !reach.leaves_unchecked(**port));
        if let Some(port) = checked.filter(|_| self.plan.gramine || self.identity.kind.runs_code())
        {
            return Err(Error::Unusable(format!(
                "the server cannot keep an enclave of one process from its own addresses at port \
                 {port}; its operator can give `donjon serve` --allow-connect-unchecked {port}"
            )));
        }
        self.plan.connect.retain(|port| reach.leaves_unchecked(*port));
        Ok(())
    }

    /// How much the process in the jail may have resident. A core holds a deployment's files, caches
    /// and requests.
    pub(super) fn resident_limit(&self) -> u64 {
        let memory = self.identity.limits.memory;
        match self.sandbox {
            Some(_) => memory.saturating_mul(2).saturating_add(CORE_ALLOWANCE),
            None if self.plan.gramine => memory.saturating_add(GRAMINE_ALLOWANCE),
            None => memory,
        }
    }

    /// Many machines forbid user namespaces, and a store of keys has no files to need one for.
    fn do_without_namespaces(&mut self, tree: &Tree) {
        self.plan.only_folder = Some(tree.root());
        self.plan.mounts.clear();
        self.plan.arguments =
            [&format!("lib/{LOADER}"), "--library-path", "lib", &format!("./{PROGRAM}")]
                .map(Into::into)
                .into();
    }

    fn put_under_gramine(
        &mut self,
        launcher: &Launcher,
        signed: Option<&SignedManifest>,
        tree: &Tree,
        files: &BTreeMap<String, Digest>,
    ) -> Result<()> {
        self.hardware = signed.is_some();
        signed.map_or(Ok(()), |signed| signed.check_size(&self.identity))?;
        if self.hardware && !Path::new(SGX_DEVICE).exists() {
            return Err(Error::Unusable(format!(
                "this machine has no SGX ({SGX_DEVICE} is missing); see `donjon doctor`, \
                 or try the bundle with --simulate"
            )));
        }
        let loader = Gramine::find()?.loader(self.hardware)?;
        let mut folder = launcher.home.cache("launch");
        donjon_local_files::make_folder(&folder)?;
        // A full disk must not keep an enclave from coming back.
        let disk = rustix::fs::statvfs(&folder).at("read", &folder)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < MANIFEST_ROOM {
            folder = "/dev/shm".into();
        }
        let scratch = tempfile::tempdir_in(&folder).at("write in", &folder)?;
        let plan = &mut self.plan;
        let mut provide = |name: &str, bytes: &[u8]| {
            let path = scratch.path().join(name);
            plan.mounts.push((path.clone(), Path::new("/").join(name)));
            fs::write(&path, bytes).at("write", path)
        };

        let start = if let Some(signed) = signed {
            provide("enclave.manifest.sgx", &signed.manifest)?;
            provide("enclave.sig", &signed.sigstruct)?;
            let same = |path: &str| (PathBuf::from(path), PathBuf::from(path));
            plan.mounts.push(same(SGX_DEVICE));
            plan.mounts.extend(Path::new(QUOTING_SERVICE).exists().then(|| same(QUOTING_SERVICE)));
            // This loader is an ordinary program, which runs on the host's libraries.
            let mut libraries = Libraries::default();
            libraries.add_needs_of(&loader)?;
            plan.mounts.extend(
                libraries.paths().map(|(name, it)| (it.clone(), Path::new("/host").join(name))),
            );
            format!("/host/{LOADER} --library-path /host /host/loader /{}", gramine::SGX_PAL)
        } else {
            provide(
                "enclave.manifest",
                gramine::manifest(&self.identity, tree, files)?.as_bytes(),
            )?;
            "/host/loader /host/loader".into()
        };
        plan.mounts.push((loader, "/host/loader".into()));
        plan.arguments = start.split(' ').chain(["init", "/enclave"]).map(Into::into).collect();
        plan.variables.clear();
        plan.gramine = true;
        // Gramine keeps files in the process's own memory.
        plan.file_space = 1 << 20;
        self._scratch = Some(scratch);
        Ok(())
    }
}
