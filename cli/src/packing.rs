//! Turns the owner's options into a bundle, and the measurement to expect of it.

mod erlang;
mod trees;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::exposure;
use donjon_admin::workload::{CodeKind, Workload};
use donjon_host::bundle::{self, Contents, Label, Tree, Trees, pinned};
use donjon_host::gramine::{self, Gramine};
use donjon_host::launcher::Quota;
use donjon_local_files::At;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::{
    DEFAULT_STOP_TIMEOUT, Identity, Kind, Limits, Name, Pin, Platform, Unlock,
};
use donjon_protocol::receipt::command_line_digest;
use donjon_session::record::Packed;

pub use self::erlang::check_release;
use self::trees::Claim;
pub use self::trees::sweep;
use crate::context::Context;
use crate::options::Launch;
use crate::terminal::notice;
use crate::{Usage, images, loading};

pub const DEFAULT_MEMORY: u64 = 1 << 30;

pub struct Bundle {
    pub packed: Packed,
    pub label: Label,
    pub tree: Tree,
    _claim: Option<Claim>,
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

/// Where the programs that `--with` names lie on this machine, or those that it once named did.
pub fn added_programs(
    launch: &Launch,
    earlier: Option<&Packed>,
    identity: &Identity,
) -> Result<Option<Vec<PathBuf>>> {
    let kept = earlier.and_then(|earlier| earlier.with.as_ref()).filter(|_| launch.with.is_empty());
    let named = kept.unwrap_or(&launch.with).iter().filter(|it| it.as_os_str() != "none");
    let paths = named.map(|program| {
        require_split(identity, "--with", "none")?;
        Ok(if kept.is_some() { program.clone() } else { bundle::find_program(program)? })
    });
    let paths: BTreeSet<_> = paths.collect::<Result<_>>()?;
    Ok((!paths.is_empty()).then(|| paths.into_iter().collect()))
}

/// What an upgrade takes anew from this machine, beside what its options name.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Files that an upgrade otherwise keeps")]
pub struct Renewal {
    /// Take the runtime, programs, system libraries and CA certificates anew, from where they came
    #[arg(long)]
    pub refresh: bool,
    /// Take the workload's CA certificates from this file
    #[arg(long, value_name = "FILE")]
    pub certificates: Option<PathBuf>,
}

/// For a bundle that replaces these.
pub fn serial_after<'a>(earlier: impl IntoIterator<Item = &'a Packed>) -> u64 {
    let now = jiff::Timestamp::now().as_millisecond() as u64;
    earlier.into_iter().map(|it| it.serial + 1).fold(now, u64::max)
}

/// A pinned enclave has its whole bundle in its own folder instead.
fn trees_for(context: &Context, identity: &Identity) -> Result<(Trees, Option<Claim>)> {
    Ok(match identity.name.is_some() && identity.pin.is_none() {
        true => (Trees::kept(&context.home), Some(Claim::new(context)?)),
        false => (Trees::new(&context.home), None),
    })
}

/// Sets the CA certificates to pack. Gives the file that they come from, unless it is the system's.
fn choose_authorities(
    contents: &mut Contents,
    earlier: Option<&Packed>,
    old: Option<&Tree>,
    renewal: &Renewal,
) -> Result<Option<PathBuf>> {
    let whole = |path: PathBuf| std::path::absolute(path).ok();
    let ambient = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).and_then(whole);
    let recorded = earlier.and_then(|earlier| earlier.certificates.clone());
    let kept = old.and_then(Tree::certificate_authorities);
    let named = match (&renewal.certificates, kept) {
        (Some(path), _) => {
            let text = donjon_local_files::read(path, 16 << 20)?;
            ensure!(
                String::from_utf8_lossy(&text).contains("CERTIFICATE-----"),
                "{} has no certificate in PEM",
                path.display()
            );
            whole(path.clone())
        }
        (None, Some(kept)) if !renewal.refresh => {
            if ambient.is_some() && ambient != recorded {
                notice(
                    "the CA certificates stay, whatever SSL_CERT_FILE says; --certificates replaces them",
                );
            }
            contents.authorities = Some(kept);
            return Ok(recorded);
        }
        (None, Some(_)) if recorded.as_ref().is_some_and(|it| !it.exists()) => bail!(
            "the CA certificates {} are gone; name a file of them with --certificates",
            recorded.unwrap_or_default().display()
        ),
        (None, _) => recorded.or(ambient),
    };
    contents.authorities = named.clone();
    Ok(named.filter(|path| path.to_str().is_some()))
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
        Self::renew(context, kind, name, (launch, &Renewal::default()), earlier, program)
    }

    /// Donjon's own files are always this version's. All others that are not named come from the
    /// bundle of `earlier`, as far as that is laid out alike.
    pub fn renew(
        context: &Context,
        kind: Kind,
        name: Option<&Name>,
        (launch, renewal): (&Launch, &Renewal),
        earlier: Option<&Packed>,
        program: Option<&Workload>,
    ) -> Result<Self> {
        let (mut identity, hardware) = choices(context, kind, name, launch, earlier)?;
        if let (true, Some(name)) = (hardware, name) {
            exposure::check_never(&context.home, name)?;
        }
        let (trees, claim) = trees_for(context, &identity)?;
        let with = added_programs(launch, earlier, &identity)?;
        let gramine = (identity.platform == Platform::Sgx).then(Gramine::find).transpose()?;
        let mut contents = Contents::new(is_split(&identity));
        contents.libraries.preferred.extend(gramine.as_ref().and_then(Gramine::patched_libc));
        // The others hold nothing but the image and its libraries.
        let old = earlier.filter(|_| kind.runs_code()).and_then(|it| trees.get(it.identity.tree));
        let old = old.filter(Tree::is_whole);
        let certificates = choose_authorities(&mut contents, earlier, old.as_ref(), renewal)?;
        // On `process`, 0.1.0 had no core apart, and none of what a start script needs.
        let alike = old.filter(|old| {
            !renewal.refresh
                && earlier.is_some_and(|it| it.identity.platform == identity.platform)
                && old.root().join("core").exists() == is_split(&identity)
        });

        let pinned_release = launch.pin.clone().filter(|pin| is_release(pin));
        let named = launch.runtime.clone().or(pinned_release.filter(|_| program.is_none()));
        let named =
            named.map(|path| path.canonicalize().at("find the runtime", path)).transpose()?;
        ensure!(kind == Kind::Beam || named.is_none(), Usage("--runtime is for Erlang".into()));
        let chosen = named.clone().or(earlier.and_then(|earlier| earlier.runtime.clone()));
        let keeps_all = named.is_none() && (kind == Kind::Beam || launch.with.is_empty());
        let kept = alike.as_ref().filter(|_| keeps_all);
        kept.map_or(Ok(()), |kept| contents.keep_all(kept))?;
        let runtime = match (kind, earlier.filter(|_| named.is_none())) {
            (Kind::Beam, Some(_)) if kept.is_some() => identity.runtime.clone(),
            (Kind::Beam, Some(earlier)) => erlang::add_again(&mut contents, earlier, renewal)?,
            (Kind::Beam, None) => erlang::add_runtime(&mut contents, chosen.as_deref(), program)?,
            _ => format!("donjon-{}", env!("CARGO_PKG_VERSION")),
        };
        images::libraries(kind)
            .try_for_each(|name| contents.libraries.add(name, &[], "the image"))?;
        let programs = with.as_deref().unwrap_or_default();
        match (&alike, keeps_all, launch.with.is_empty()) {
            (Some(_), true, true) => {}
            (Some(_), true, false) => {
                let before = earlier.and_then(|it| it.with.as_deref()).unwrap_or_default();
                contents.replace_programs(before, programs)?
            }
            (Some(old), false, true) => contents.keep_programs(old, programs)?,
            _ => {
                programs.iter().try_for_each(|path| bundle::find_program(path).map(drop))?;
                contents.add_programs(programs)?
            }
        }

        let parts = images::parts(kind, is_split(&identity));
        for (_, part) in parts.iter().filter(|_| kept.is_some()) {
            contents.check_libraries_for(Path::new("this Donjon"), part)?;
        }
        let mut sources = contents.into_sources();
        ensure!(
            renewal.certificates.is_none() || sources.contains_key(bundle::CA_BUNDLE),
            Usage(
                "--certificates is for an enclave that has some: beam, or one with OpenSSL".into()
            )
        );
        sources.extend(parts.into_iter().map(|(place, source)| (place.into(), source)));
        if let Some(gramine) = gramine {
            gramine.put_into(&mut sources);
            sources.insert(bundle::MANIFEST_TEMPLATE.into(), images::manifest(kind));
        }
        let certificates = certificates.filter(|_| sources.contains_key(bundle::CA_BUNDLE));
        let tree = trees.build(&sources)?;
        (identity.tree, identity.runtime) = (tree.digest, runtime);

        let (label, measurement) = measure(context, identity.clone(), &tree, hardware)?;
        let packed = Packed {
            identity,
            measurement: measurement.into(),
            evidence: if hardware {
                donjon_protocol::evidence::EvidenceKind::Hardware(donjon_verifier::Tee::Sgx)
            } else {
                donjon_protocol::evidence::EvidenceKind::Simulated
            },
            label: label.to_stored().into(),
            runtime: chosen,
            serial: serial_after(earlier),
            with,
            certificates,
        };
        Ok(Self { packed, label, tree, _claim: claim })
    }

    /// From the file of the bundle that was made as `packed`.
    pub fn read(context: &Context, packed: &Packed, file: impl Read) -> Result<Self> {
        let (trees, claim) = trees_for(context, &packed.identity)?;
        let (label, tree) = bundle::read(&trees, file)?;
        ensure!(
            label.identity == packed.identity && tree.digest == packed.identity.tree,
            "the bundle's files are not those that were packed"
        );
        let packed = Packed { label: label.to_stored().into(), ..packed.clone() };
        Ok(Self { packed, label, tree, _claim: claim })
    }

    /// The bundle that was made before, as long as its files are to be had.
    pub fn again(context: &Context, name: &Name, packed: &Packed) -> Result<Self> {
        let (trees, _claim) = trees_for(context, &packed.identity)?;
        let folder = context.home.enclave(name);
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
                    bail!(
                        "the files of `{name}` are no longer on this machine; run `donjon upgrade {name}`"
                    )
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
                _claim,
            });
        }
        let (label, measurement) =
            measure(context, packed.identity.clone(), &tree, packed.evidence.is_hardware())?;
        ensure!(
            measurement == *packed.measurement,
            "the bundle of `{name}` cannot be made again here; run `donjon upgrade {name}`"
        );
        Ok(Self {
            packed: Packed { label: label.to_stored().into(), ..packed.clone() },
            label,
            tree,
            _claim,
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

    pub fn keep_if_pinned(&self, context: &Context, name: &Name) -> Result<()> {
        let folder = context.home.enclave(name);
        Ok(pinned::keep(&folder, &self.label, &self.tree, &Quota::unlimited())?)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        self.write(File::create(path).at("write", path)?)
    }

    pub fn to_temporary_file(&self, context: &Context) -> Result<File> {
        let mut file =
            tempfile::tempfile_in(context.home.path()).at("write in", context.home.path())?;
        self.write(&file)?;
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
        (None, Some(earlier)) => earlier.evidence.is_hardware() && !launch.simulate,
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

pub fn is_release(path: &Path) -> bool {
    CodeKind::of(path).is_ok_and(|kind| kind == CodeKind::Release)
}
