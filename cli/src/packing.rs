//! Turns the owner's options into a bundle, and the measurement to expect of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_client::record::Packed;
use donjon_client::workload::{CodeKind, Release, Workload};
use donjon_home::At;
use donjon_host::bundle::{
    self, Label, Libraries, Otp, ReleaseNeeds, Runtime, Sources, Tree, Trees,
};
use donjon_host::gramine::{self, Gramine};
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{Identity, Kind, Limits, Name, Pin, Platform, Unlock};

use crate::context::Context;
use crate::options::{Launch, Port};
use crate::terminal::notice;
use crate::{Usage, images, loading};

pub const DEFAULT_MEMORY: u64 = 1 << 30;

pub struct Bundle {
    pub packed: Packed,
    pub label: Label,
    pub tree: Tree,
}

fn needs(release: &Release) -> ReleaseNeeds<'_> {
    let Release { erts, emulator, borrowed, objects, .. } = release;
    ReleaseNeeds { erts, emulator: emulator.as_deref(), applications: borrowed, objects }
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
        let gramine = (identity.platform == Platform::Sgx).then(Gramine::find).transpose()?;
        let mut libraries = Libraries::default();
        libraries.preferred.extend(gramine.as_ref().and_then(Gramine::patched_libc));

        let pinned_release = launch.pin.clone().filter(|pin| is_release(pin));
        let chosen = launch.runtime.clone().or(pinned_release.filter(|_| program.is_none()));
        let chosen =
            chosen.map(|path| path.canonicalize().at("find the runtime", path)).transpose()?;
        let chosen = chosen.or(earlier.and_then(|earlier| earlier.runtime.clone()));
        let mut runtime = match kind {
            Kind::Beam => erlang_runtime(chosen.as_deref(), program, libraries)?,
            _ if chosen.is_some() => bail!(Usage("--runtime is for Erlang".into())),
            _ => Runtime {
                name: format!("donjon-{}", env!("CARGO_PKG_VERSION")),
                sources: Sources::new(),
                libraries,
            },
        };
        images::libraries(kind)
            .try_for_each(|name| runtime.libraries.add(name, &[], "the image"))?;

        let Runtime { name, mut sources, libraries } = runtime;
        bundle::put_libraries(&libraries, &mut sources);
        let place = if kind == Kind::Beam { bundle::IMAGE } else { bundle::PROGRAM };
        sources.insert(place.into(), images::image(kind));
        if let Some(gramine) = gramine {
            gramine.put_into(&mut sources);
            sources.insert(bundle::MANIFEST_TEMPLATE.into(), images::manifest(kind));
        }
        let tree = Trees::new(&context.home).build(&sources)?;
        (identity.tree, identity.runtime) = (tree.digest, name);

        let (label, measurement) = measure(context, identity.clone(), &tree, hardware)?;
        let now = jiff::Timestamp::now().as_millisecond() as u64;
        let serial = now.max(earlier.map_or(0, |earlier| earlier.serial + 1));
        let (measurement, stored) = (measurement.into(), label.to_stored().into());
        let packed =
            Packed { identity, measurement, hardware, label: stored, runtime: chosen, serial };
        Ok(Self { packed, label, tree })
    }

    /// The bundle that was made before, as long as its files are to be had.
    pub fn again(context: &Context, name: &Name, packed: &Packed) -> Result<Self> {
        let tree = match Trees::new(&context.home).get(packed.identity.tree) {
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
        ensure!(
            tree.digest == packed.identity.tree,
            "the files of `{name}` have left the cache; run `donjon upgrade {name}`"
        );
        Ok(Self { packed: packed.clone(), label: Label::from_stored(&packed.label)?, tree })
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

fn erlang_runtime(
    chosen: Option<&Path>,
    program: Option<&Workload>,
    libraries: Libraries,
) -> Result<Runtime> {
    let release = program.and_then(|program| program.release.as_ref());
    let mut runtime = match (chosen, release) {
        (Some(path), _) if !path.exists() => {
            bail!("the runtime {} is gone; name one with --runtime", path.display())
        }
        (Some(folder), _) if folder.is_dir() => Runtime::of_otp(&Otp::at(folder)?, libraries)?,
        (Some(tarball), _) => {
            Runtime::for_release(&needs(&Release::scan(tarball, 16 << 30)?), libraries)?
        }
        (None, Some(release)) => Runtime::for_release(&needs(release), libraries)?,
        (None, None) => Runtime::of_otp(&Otp::usual()?, libraries)?,
    };
    release.iter().try_for_each(|release| runtime.add_needs_of_objects(&needs(release)))?;
    let mut objects = program.into_iter().flat_map(Workload::objects);
    objects.try_for_each(|(name, it)| runtime.add_needs_of_bytes(name, it))?;
    Ok(runtime)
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

    let ports = |given: &[Port], kept: &mut BTreeSet<u16>| {
        if !given.is_empty() {
            *kept = given.iter().flat_map(|port| port.0).collect();
        }
    };
    let limits = &mut identity.limits;
    ports(&launch.allow_listen, &mut limits.listen);
    ports(&launch.allow_connect, &mut limits.connect);
    if !launch.allow_socket.is_empty() {
        limits.sockets = launch.allow_socket.iter().filter(|it| *it != "none").cloned().collect();
    }
    limits.memory = launch.memory.unwrap_or(limits.memory);
    limits.timeout = launch.timeout.or(limits.timeout).filter(|timeout| !timeout.is_zero());
    identity.platform = launch.platform.unwrap_or(identity.platform);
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
    Ok(Pin { code: workload.contents()?.code_digest(), functions })
}

/// Fails, naming the runtime to use, if `workload` has a release that this one cannot run.
pub fn check_release(
    context: &Context,
    identity: &Identity,
    workload: &Workload,
    code: &[PathBuf],
) -> Result<()> {
    let tarball = code.iter().find(|path| is_release(path));
    let Some((release, tarball)) = workload.release.as_ref().zip(tarball) else { return Ok(()) };
    if release.has_shell_hook {
        notice(
            "the release's env.sh is not run, for an enclave has no shell; set its variables with --env",
        );
    }
    let tree = Trees::new(&context.home).get(identity.tree);
    let Some(lack) = needs(release).objection(&identity.runtime, tree.as_ref()) else {
        return Ok(());
    };
    let command = identity.name.as_ref().map_or("run".into(), |name| format!("upgrade {name}"));
    bail!("the release needs {lack}; use `donjon {command} --runtime {}`", tarball.display())
}

fn is_release(path: &Path) -> bool {
    CodeKind::of(path).is_ok_and(|kind| kind == CodeKind::Release)
}
