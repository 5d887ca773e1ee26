//! Turns the owner's options into a bundle, and the measurement to expect of it.

mod authorities;
mod identity;
pub(crate) mod images;
mod runtime;
mod trees;

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::exposure;
use donjon_admin::workload::{CodeKind, Workload};
use donjon_host::bundle::{self, Label, Tree, Trees, pinned};
use donjon_host::launcher::Quota;
use donjon_host::platforms::BootChoice;
use donjon_local_files::At;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Identity, Kind, Name};
use donjon_session::record::Packed;

pub(crate) use self::identity::{added_programs, choices};
pub(crate) use self::runtime::check_release;
use self::trees::TreesLock;
use crate::bundle_files::{BundleFiles, CA_BUNDLE, find_program};
use crate::options::LaunchOptions;
use crate::platforms::PackRequest;
pub use crate::platforms::Prediction;
use crate::{Owner, UsageError, platforms};

pub const DEFAULT_MEMORY: u64 = 1 << 30;

pub struct Bundle {
    pub packed: Packed,
    pub label: Label,
    pub tree: Tree,
    _lock: Option<TreesLock>,
}

/// The serial of a bundle that replaces those in `earlier`.
pub fn serial_after<'a>(earlier: impl IntoIterator<Item = &'a Packed>) -> u64 {
    let now = jiff::Timestamp::now().as_millisecond() as u64;
    earlier.into_iter().map(|it| it.serial + 1).fold(now, u64::max)
}

/// A named enclave's files are kept. A run's are only cached, and so are those of a pinned enclave,
/// which has its whole bundle in its own folder.
fn trees_for(owner: &Owner, identity: &Identity) -> Result<(Trees, Option<TreesLock>)> {
    Ok(match identity.name.is_some() && identity.pin.is_none() {
        true => (Trees::kept(&owner.home), Some(TreesLock::new(owner)?)),
        false => (Trees::new(&owner.home), None),
    })
}

impl Bundle {
    /// Options that are not given stay as in `earlier`. `program` is that of a `run`.
    ///
    /// Donjon's own files are always this version's. Any other file that no option names is taken
    /// from the bundle of `earlier`, provided that the two bundles have the same layout.
    pub fn make(
        owner: &Owner,
        kind: Kind,
        name: Option<&Name>,
        launch: &LaunchOptions,
        earlier: Option<&Packed>,
        program: Option<&Workload>,
    ) -> Result<Self> {
        let (mut identity, evidence) = choices(owner, kind, name, launch, earlier)?;
        if let (true, Some(name)) = (evidence.is_hardware(), name) {
            exposure::check_never(&owner.home, name)?;
        }
        let (trees, lock) = trees_for(owner, &identity)?;
        let with = added_programs(launch, earlier, &identity)?;
        let packer = platforms::of(identity.platform);
        let mut contents = BundleFiles::new(identity.workload_runs_apart());
        contents.has_own_system = kind == Kind::Container;
        contents.libraries.preferred.extend(packer.library_folders()?);
        let last = earlier.and_then(|it| trees.get(it.identity.tree)).filter(Tree::is_whole);
        // The runtime of the other kinds is only the image's libraries, so none of it is kept.
        let old = last.clone().filter(|_| kind.runs_code() && kind != Kind::Container);
        let certificates =
            authorities::choose(owner, &mut contents, earlier, old.as_ref(), launch)?;
        // A bundle of 0.1.0 has no separate core, and none of what a start script needs.
        let alike = old.filter(|old| {
            !launch.refresh
                && earlier.is_some_and(|it| it.identity.platform == identity.platform)
                && old.root().join("core").exists() == identity.workload_runs_apart()
        });

        let pinned_release = launch.pin.clone().filter(|pin| is_release(pin));
        let named = launch.runtime.clone().or(pinned_release.filter(|_| program.is_none()));
        let named =
            named.map(|path| path.canonicalize().at("find the runtime", path)).transpose()?;
        ensure!(
            kind == Kind::Beam || named.is_none(),
            UsageError("--runtime is for Erlang".into())
        );
        let chosen = named.clone().or(earlier.and_then(|earlier| earlier.runtime.clone()));
        let keeps_all = named.is_none() && (kind == Kind::Beam || launch.with.is_none());
        let kept = alike.as_ref().filter(|_| keeps_all);
        kept.map_or(Ok(()), |kept| contents.keep_all(kept))?;
        let runtime = match (kind, earlier.filter(|_| named.is_none())) {
            (Kind::Beam, Some(_)) if kept.is_some() => identity.runtime.clone(),
            (Kind::Beam, Some(earlier)) => {
                runtime::add_again(owner, &mut contents, earlier, launch)?
            }
            (Kind::Beam, None) => runtime::add_runtime(&mut contents, chosen.as_deref(), program)?,
            _ => format!("donjon-{}", env!("CARGO_PKG_VERSION")),
        };
        images::libraries(kind)
            .try_for_each(|name| contents.libraries.add(name, &[], "the image"))?;
        let programs = with.as_deref().unwrap_or_default();
        match (&alike, keeps_all, launch.with.is_none()) {
            (Some(_), true, true) => {}
            (Some(_), true, false) => {
                let before = earlier.and_then(|it| it.with.as_deref()).unwrap_or_default();
                contents.replace_programs(before, programs)?
            }
            (Some(old), false, true) => contents.keep_programs(old, programs)?,
            _ => {
                programs.iter().try_for_each(|path| find_program(path).map(drop))?;
                contents.add_programs(programs)?
            }
        }

        let parts = images::parts(kind, identity.workload_runs_apart());
        for (_, part) in parts.iter().filter(|_| kept.is_some()) {
            contents.check_libraries_for(Path::new("this Donjon"), part)?;
        }
        let mut sources = contents.into_sources();
        ensure!(
            launch.certificates.is_none() || sources.contains_key(CA_BUNDLE),
            UsageError(
                "--certificates is for an enclave that has some: beam, or one with OpenSSL".into()
            )
        );
        sources.extend(parts.into_iter().map(|(place, source)| (place.into(), source)));
        let boot = BootChoice { evidence, from_disk: launch.from_disk };
        let request =
            PackRequest { owner, identity: &identity, launch, boot, earlier: last.as_ref() };
        packer.add_own_files(&mut sources, &request)?;
        let certificates = certificates.filter(|_| sources.contains_key(CA_BUNDLE));
        let tree = trees.build(&sources)?;
        (identity.tree, identity.runtime) = (tree.digest, runtime);

        let (label, Prediction { measurement, mrtd }) =
            packer.measure(&owner.home, identity.clone(), &tree, boot)?;
        let packed = Packed {
            identity,
            measurement: measurement.to_bytes().into(),
            evidence,
            label: label.to_stored().into(),
            runtime: chosen,
            serial: serial_after(earlier),
            with,
            certificates,
            mrtd,
        };
        Ok(Self { packed, label, tree, _lock: lock })
    }

    /// Reads `file`, which must be the bundle that `packed` describes.
    pub fn read(owner: &Owner, packed: &Packed, file: impl Read) -> Result<Self> {
        let (trees, lock) = trees_for(owner, &packed.identity)?;
        let (label, tree) = bundle::read(&trees, file)?;
        ensure!(
            label.identity == packed.identity && tree.digest == packed.identity.tree,
            "the bundle's files are not those that were packed"
        );
        let packed = Packed { label: label.to_stored().into(), ..packed.clone() };
        Ok(Self { packed, label, tree, _lock: lock })
    }

    /// The bundle that was made before, as long as its files are to be had.
    pub fn again(owner: &Owner, name: &Name, packed: &Packed) -> Result<Self> {
        let (trees, _lock) = trees_for(owner, &packed.identity)?;
        let folder = owner.home.enclave(name);
        let tree = match pinned::tree(&trees, &folder, &packed.identity)? {
            Some(tree) => tree,
            None => {
                Self::make(
                    owner,
                    packed.identity.kind,
                    Some(name),
                    &LaunchOptions::default(),
                    Some(packed),
                    None,
                )?
                .tree
            }
        };
        if tree.digest != packed.identity.tree {
            match packed.identity.pin {
                None => {
                    bail!(
                        "the files of `{name}` are no longer on this machine; run `donjon upgrade {name}`"
                    )
                }
                Some(_) => bail!(
                    "the state of `{name}` opens only under its own bundle; put that back as {}, or \
                     start it once with the Donjon that made it",
                    pinned::path(&folder, &packed.identity).display()
                ),
            }
        }
        if !packed.label.is_empty() {
            return Ok(Self {
                packed: packed.clone(),
                label: Label::from_stored(&packed.label)?,
                tree,
                _lock,
            });
        }
        let packer = platforms::of(packed.identity.platform);
        let boot = BootChoice { evidence: packed.evidence, from_disk: false };
        let (label, Prediction { measurement, .. }) =
            packer.measure(&owner.home, packed.identity.clone(), &tree, boot)?;
        ensure!(
            measurement == packed.expected_measurement()?,
            "the bundle of `{name}` cannot be made again here; run `donjon upgrade {name}`"
        );
        Ok(Self {
            packed: Packed { label: label.to_stored().into(), ..packed.clone() },
            label,
            tree,
            _lock,
        })
    }

    pub fn check_files(&self) -> Result<()> {
        let folder = self.tree.root();
        ensure!(
            self.tree.is_whole(),
            "the bundle's files in {} have been changed",
            folder.display()
        );
        Ok(())
    }

    pub fn write(&self, out: impl Write) -> Result<()> {
        Ok(bundle::write(&self.label, &self.tree, out)?)
    }

    pub fn keep_if_pinned(&self, owner: &Owner, name: &Name) -> Result<()> {
        let folder = owner.home.enclave(name);
        Ok(pinned::keep(&folder, &self.label, &self.tree, &Quota::unlimited())?)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        self.write(File::create(path).at("write", path)?)
    }

    pub fn save_disk(&self, path: &Path) -> Result<()> {
        platforms::save_disk(&self.packed.identity, &self.tree, path)
    }

    pub fn to_temporary_file(&self, owner: &Owner) -> Result<File> {
        let mut file =
            tempfile::tempfile_in(owner.home.path()).at("write in", owner.home.path())?;
        self.write(&file)?;
        file.rewind()?;
        Ok(file)
    }
}

/// Computed from the bundle's bytes. Nothing that the bundle says of its own hashes is believed.
pub fn measure(owner: &Owner, path: &Path) -> Result<(Identity, Prediction)> {
    let read = bundle::read(&Trees::new(&owner.home), File::open(path).at("read", path)?);
    let (label, tree) = read.with_context(|| path.display().to_string())?;
    let (boot, identity) =
        (BootChoice::of(&label), Identity { tree: tree.digest, ..label.identity });
    let packer = platforms::of(identity.platform);
    let (label, prediction) = packer.measure(&owner.home, identity, &tree, boot)?;
    Ok((label.identity, prediction))
}

/// Whether it was packed with `--disk-image`.
pub(crate) fn boots_from_disk(packed: &Packed) -> bool {
    Label::from_stored(&packed.label).is_ok_and(|label| BootChoice::of(&label).from_disk)
}

pub fn is_release(path: &Path) -> bool {
    CodeKind::of(path).is_ok_and(|kind| kind == CodeKind::Release)
}
