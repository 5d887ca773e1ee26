//! Turns the owner's options into a bundle, and the measurement to expect of it.

mod erlang;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_client::exposure;
use donjon_client::record::Packed;
use donjon_client::workload::{CodeKind, Workload};
use donjon_home::At;
use donjon_host::bundle::{self, Contents, Label, Tree, Trees, pinned};
use donjon_host::gramine::{self, Gramine};
use donjon_host::launcher::Quota;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{
    DEFAULT_STOP_TIMEOUT, Identity, Kind, Limits, Name, Pin, Platform, Unlock,
};
use donjon_protocol::receipt::command_line_digest;

pub use self::erlang::check_release;
use crate::context::Context;
use crate::options::Launch;
use crate::{Usage, images, loading};

pub const DEFAULT_MEMORY: u64 = 1 << 30;

pub struct Bundle {
    pub packed: Packed,
    pub label: Label,
    pub tree: Tree,
}

/// Whether the workload runs apart from the core, in a small Linux of its own.
fn is_split(identity: &Identity) -> bool {
    identity.platform == Platform::Process && identity.kind.runs_code()
}

/// Fails unless the enclave is one for which `option` means something.
fn require_split(identity: &Identity, option: &str, off: &str) -> Result<()> {
    let what = match identity.kind {
        _ if is_split(identity) => return Ok(()),
        kind if kind.runs_code() => format!("on {}", identity.platform),
        kind => format!("in a {kind} enclave"),
    };
    bail!(Usage(format!(
        "{option} is not available {what}, only for beam, lua and native on process; \
         `{option} {off}` takes it away"
    )))
}

/// Where the programs that `--with` names lie on this machine.
pub fn added_programs(
    launch: &Launch,
    earlier: Option<&Packed>,
    identity: &Identity,
) -> Result<Option<Vec<PathBuf>>> {
    let kept = earlier.and_then(|earlier| earlier.with.as_ref()).filter(|_| launch.with.is_empty());
    let named = kept.unwrap_or(&launch.with).iter().filter(|it| it.as_os_str() != "none");
    let paths = named.map(|program| {
        require_split(identity, "--with", "none")?;
        Ok(bundle::find_program(program)?)
    });
    let paths: BTreeSet<_> = paths.collect::<Result<_>>()?;
    Ok((!paths.is_empty()).then(|| paths.into_iter().collect()))
}

impl Bundle {
    /// Options that are not given stay as in `earlier`. `program` is that of a `run`.
    pub fn make(
        context: &Context,
        kind: Kind,
        name: Option<&Name>,
        launch: &Launch,
        earlier: Option<&Packed>,
        program: Option<&Workload>,
    ) -> Result<Self> {
        let (mut identity, hardware) = choices(context, kind, name, launch, earlier)?;
        if let (true, Some(name)) = (hardware, name) {
            exposure::check_never(&context.home, name)?;
        }
        let with = added_programs(launch, earlier, &identity)?;
        let gramine = (identity.platform == Platform::Sgx).then(Gramine::find).transpose()?;
        let mut contents = Contents::new(is_split(&identity));
        contents.libraries.preferred.extend(gramine.as_ref().and_then(Gramine::patched_libc));

        let pinned_release = launch.pin.clone().filter(|pin| is_release(pin));
        let chosen = launch.runtime.clone().or(pinned_release.filter(|_| program.is_none()));
        let chosen =
            chosen.map(|path| path.canonicalize().at("find the runtime", path)).transpose()?;
        let chosen = chosen.or(earlier.and_then(|earlier| earlier.runtime.clone()));
        let runtime = match kind {
            Kind::Beam => erlang::add_runtime(&mut contents, chosen.as_deref(), program)?,
            _ if chosen.is_some() => bail!(Usage("--runtime is for Erlang".into())),
            _ => format!("donjon-{}", env!("CARGO_PKG_VERSION")),
        };
        images::libraries(kind)
            .try_for_each(|name| contents.libraries.add(name, &[], "the image"))?;
        contents.add_programs(with.as_deref().unwrap_or_default())?;

        let mut sources = contents.into_sources();
        let parts = images::parts(kind, is_split(&identity));
        sources.extend(parts.into_iter().map(|(place, source)| (place.into(), source)));
        if let Some(gramine) = gramine {
            gramine.put_into(&mut sources);
            sources.insert(bundle::MANIFEST_TEMPLATE.into(), images::manifest(kind));
        }
        let tree = Trees::new(&context.home).build(&sources)?;
        (identity.tree, identity.runtime) = (tree.digest, runtime);

        let (label, measurement) = measure(context, identity.clone(), &tree, hardware)?;
        let now = jiff::Timestamp::now().as_millisecond() as u64;
        let serial = now.max(earlier.map_or(0, |earlier| earlier.serial + 1));
        let (measurement, stored) = (measurement.into(), label.to_stored().into());
        let packed = Packed {
            identity,
            measurement,
            hardware,
            label: stored,
            runtime: chosen,
            serial,
            with,
        };
        Ok(Self { packed, label, tree })
    }

    /// The bundle that was made before, as long as its files are to be had.
    pub fn again(context: &Context, name: &Name, packed: &Packed) -> Result<Self> {
        let (trees, folder) = (Trees::new(&context.home), context.home.enclave(name));
        let tree = match pinned::tree(&trees, &folder, &packed.identity)? {
            Some(tree) => tree,
            None => {
                Self::make(
                    context,
                    packed.identity.kind,
                    Some(name),
                    &Launch::default(),
                    Some(packed),
                    None,
                )?
                .tree
            }
        };
        if tree.digest != packed.identity.tree {
            match packed.identity.pin {
                None => {
                    bail!("the files of `{name}` have left the cache; run `donjon upgrade {name}`")
                }
                Some(_) => bail!(
                    "the state of `{name}` opens only under its own bundle; put that back as {}",
                    pinned::path(&folder, &packed.identity).display()
                ),
            }
        }
        if !packed.label.is_empty() {
            return Ok(Self {
                packed: packed.clone(),
                label: Label::from_stored(&packed.label)?,
                tree,
            });
        }
        let (label, measurement) =
            measure(context, packed.identity.clone(), &tree, packed.hardware)?;
        ensure!(
            measurement == *packed.measurement,
            "the bundle of `{name}` cannot be made again here; run `donjon upgrade {name}`"
        );
        Ok(Self {
            packed: Packed { label: label.to_stored().into(), ..packed.clone() },
            label,
            tree,
        })
    }

    pub fn keep_if_pinned(&self, context: &Context, name: &Name) -> Result<()> {
        let folder = context.home.enclave(name);
        Ok(pinned::keep(&folder, &self.label, &self.tree, &Quota::unlimited())?)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        Ok(bundle::write(&self.label, &self.tree, File::create(path).at("write", path)?)?)
    }

    pub fn to_temporary_file(&self, context: &Context) -> Result<File> {
        let mut file =
            tempfile::tempfile_in(context.home.path()).at("write in", context.home.path())?;
        bundle::write(&self.label, &self.tree, &file)?;
        file.rewind()?;
        Ok(file)
    }
}

pub fn measure(
    context: &Context,
    identity: Identity,
    tree: &Tree,
    hardware: bool,
) -> Result<(Label, Vec<u8>)> {
    let signed = hardware.then(|| gramine::sign(&context.home, &identity, tree)).transpose()?;
    let measurement = signed
        .as_ref()
        .map_or_else(|| Ok(identity.digest().0.into()), |signed| signed.mrenclave())?;
    Ok((Label { identity, signed }, measurement))
}

/// All of an identity but its files, and whether it is for hardware.
pub fn choices(
    context: &Context,
    kind: Kind,
    name: Option<&Name>,
    launch: &Launch,
    earlier: Option<&Packed>,
) -> Result<(Identity, bool)> {
    let limits = Limits { memory: DEFAULT_MEMORY, ..Limits::default() };
    let (platform, unlock, owner) =
        (Platform::Process, Unlock::Platform, context.owner_key()?.public_key());
    let (tree, runtime) = Default::default();
    let fresh = Identity {
        kind,
        platform,
        owner,
        name: name.cloned(),
        tree,
        runtime,
        limits,
        pin: None,
        unlock,
    };
    let mut identity = earlier.map_or(fresh, |earlier| earlier.identity.clone());
    ensure!(
        identity.owner == owner,
        "this enclave belongs to {}, and the owner's key here is {owner}",
        identity.owner
    );

    let limits = &mut identity.limits;
    if !launch.allow_socket.is_empty() {
        limits.sockets = launch.allow_socket.iter().filter(|it| *it != "none").cloned().collect();
    }
    limits.memory = launch.memory.unwrap_or(limits.memory);
    limits.timeout = launch.timeout.or(limits.timeout).filter(|timeout| !timeout.is_zero());
    limits.stop_timeout =
        launch.stop_timeout.or(limits.stop_timeout).filter(|it| *it != DEFAULT_STOP_TIMEOUT);
    limits.cpus = launch.cpus.or(limits.cpus).filter(|cpus| *cpus != 0);
    identity.platform = launch.platform.unwrap_or(identity.platform);
    if identity.limits.cpus.is_some() {
        require_split(&identity, "--cpus", "0")?;
    }
    launch.set_network_rules(&mut identity)?;
    identity.unlock = launch.unlock.unwrap_or(identity.unlock);
    if let Some(path) = &launch.pin {
        loading::check_kind(path, kind)?;
        identity.pin = Some(pin(path, launch, name.is_some(), identity.limits.memory)?);
    }
    if identity.unlock == Unlock::Owner && (identity.pin.is_some() || name.is_none()) {
        bail!(Usage("--unlock owner is for a named enclave that is not pinned".into()));
    }
    if launch.join.is_some() && name.is_none() {
        bail!(Usage("--join is for a named enclave".into()));
    }
    if launch.simulate && identity.platform != Platform::Sgx {
        bail!(Usage("--simulate goes with --platform sgx".into()));
    }
    let hardware = match (launch.platform, earlier) {
        (None, Some(earlier)) => earlier.hardware && !launch.simulate,
        _ => identity.platform == Platform::Sgx && !launch.simulate,
    };
    Ok((identity, hardware))
}

fn pin(path: &Path, launch: &Launch, is_called: bool, memory: u64) -> Result<Pin> {
    let mut workload = Workload::default();
    workload.c_modules = launch.pin_c_modules;
    loading::add(&mut workload, path, memory)?;
    let module = path.file_stem().filter(|_| workload.release.is_none());
    let functions = match &launch.expose[..] {
        [] if is_called && CodeKind::of(path)?.image() != Kind::Beam => vec!["*".into()],
        [] if is_called => {
            let missing = || {
                Usage(
                    "say what may be called in a pinned release, with --expose MODULE:FUNCTION"
                        .into(),
                )
            };
            vec![format!("{}:*", module.with_context(missing)?.display())]
        }
        exposed => exposed.into(),
    };
    // A release's arguments choose what it runs, as in `eval`. Those of other code are only input.
    let has_command = workload.release.is_some() && !launch.pin_arguments.is_empty();
    let arguments = has_command.then(|| command_line_digest(&launch.pin_arguments));
    Ok(Pin { code: workload.contents()?.code_digest(), functions, arguments })
}

fn is_release(path: &Path) -> bool {
    CodeKind::of(path).is_ok_and(|kind| kind == CodeKind::Release)
}
