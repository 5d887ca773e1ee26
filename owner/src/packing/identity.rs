//! Works out an enclave's identity from the owner's options.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::workload::{CodeKind, Workload};
use donjon_protocol::evidence::EvidenceKind;
use donjon_protocol::identity::{
    DEFAULT_STOP_TIMEOUT, Identity, Kind, Limits, Name, Pin, Platform, Unlock,
};
use donjon_protocol::receipt::command_line_digest;
use donjon_session::record::Packed;

use super::DEFAULT_MEMORY;
use crate::bundle_files::find_program;
use crate::options::LaunchOptions;
use crate::{Owner, UsageError, loading};

/// All of an identity but its files, and the evidence that the enclave is to give.
pub fn choices(
    owner: &Owner,
    kind: Kind,
    name: Option<&Name>,
    launch: &LaunchOptions,
    earlier: Option<&Packed>,
) -> Result<(Identity, EvidenceKind)> {
    let limits = Limits { memory: DEFAULT_MEMORY, ..Limits::default() };
    let (platform, unlock, key) =
        (Platform::default(), Unlock::Platform, owner.owner_key()?.public_key());
    let (tree, runtime) = Default::default();
    let fresh = Identity {
        kind,
        platform,
        owner: key,
        name: name.cloned(),
        tree,
        runtime,
        limits,
        pin: None,
        unlock,
        coordinator: None,
    };
    let mut identity = earlier.map_or(fresh, |earlier| earlier.identity.clone());
    ensure!(
        identity.owner == key,
        "this enclave belongs to {}, and the owner's key here is {key}",
        identity.owner
    );

    let limits = &mut identity.limits;
    if let Some(sockets) = &launch.allow_socket {
        limits.sockets = sockets.iter().cloned().collect();
    }
    limits.memory = launch.memory.unwrap_or(limits.memory);
    limits.timeout = launch.timeout.or(limits.timeout).filter(|timeout| !timeout.is_zero());
    limits.stop_timeout =
        launch.stop_timeout.or(limits.stop_timeout).filter(|it| *it != DEFAULT_STOP_TIMEOUT);
    limits.cpus = launch.cpus.or(limits.cpus).filter(|cpus| *cpus != 0);
    identity.platform = launch.platform.unwrap_or(identity.platform);
    let capabilities = identity.platform.capabilities();
    if kind == Kind::Container && !capabilities.starts_programs {
        let (platform, able) = (identity.platform, Platform::names_with(|it| it.starts_programs));
        bail!(UsageError(format!(
            "a container enclave is not available on {platform}, where an enclave is one process; \
             use --platform {able}"
        )));
    }
    if launch.allow_socket.as_ref().is_some_and(|it| !it.is_empty())
        && !capabilities.takes_descriptors
    {
        bail!(UsageError(format!(
            "{} cannot reach a UNIX socket of the host's; use a TCP back end and --allow-connect",
            identity.platform
        )));
    }
    if identity.limits.cpus.is_some() && !capabilities.boots_kernel {
        require_workload_apart(&identity, "--cpus", "0")?;
    }
    set_network_rules(launch, &mut identity)?;
    identity.unlock = launch.unlock.unwrap_or(identity.unlock);
    if let Some(path) = &launch.pin {
        loading::check_kind(path, kind)?;
        identity.pin = Some(pin(owner, path, launch, name.is_some(), identity.limits.memory)?);
    }
    if identity.unlock == Unlock::Owner && (identity.pin.is_some() || name.is_none()) {
        bail!(UsageError("--unlock owner is for a named enclave that is not pinned".into()));
    }
    identity.coordinator = launch.coordinator.clone().unwrap_or(identity.coordinator);
    if identity.coordinator.is_some() && name.is_none() {
        bail!(UsageError("--coordinator is for a named enclave; a run keeps no state".into()));
    }
    if identity.coordinator.is_some() && identity.pin.is_some() {
        bail!(UsageError("--coordinator does not go with --pin: a pinned enclave's state is closed to its owner, and so to the owner's coordinator".into()));
    }
    if launch.join.is_some() && name.is_none() {
        bail!(UsageError("--join is for a named enclave".into()));
    }
    if (launch.firmware.is_some() || launch.from_disk) && !capabilities.boots_kernel {
        let able = Platform::names_with(|it| it.boots_kernel);
        bail!(UsageError(format!("--firmware and --disk-image go with --platform {able}")));
    }
    let evidence = choose_evidence(launch, identity.platform, earlier)?;
    Ok((identity, evidence))
}

/// A platform that has hardware uses it, unless the owner says `--simulate`.
fn choose_evidence(
    launch: &LaunchOptions,
    platform: Platform,
    earlier: Option<&Packed>,
) -> Result<EvidenceKind> {
    let hardware = platform.capabilities().hardware;
    if launch.simulate && hardware.is_empty() {
        let others = Platform::names_with(|it| !it.hardware.is_empty());
        bail!(UsageError(format!("--simulate goes with --platform {others}")));
    }
    if launch.simulate && launch.tee.is_some() {
        bail!(UsageError("--simulate uses no hardware; give either that or --tee".into()));
    }
    if let Some(tee) = launch.tee.filter(|tee| !hardware.contains(tee)) {
        let able = Platform::names_with(|it| it.hardware.contains(&tee));
        bail!(UsageError(format!("--tee {tee} goes with --platform {able}")));
    }
    let earlier = earlier.map(|it| it.evidence);
    let same_hardware = earlier.filter(|it| it.is_hardware() && platform.can_give(*it));
    Ok(match (launch.tee, hardware) {
        _ if launch.simulate => EvidenceKind::Simulated,
        (Some(tee), _) => EvidenceKind::Hardware(tee),
        _ if launch.platform.is_none() => earlier.unwrap_or(EvidenceKind::Simulated),
        (None, []) => EvidenceKind::Simulated,
        (None, [only]) => EvidenceKind::Hardware(*only),
        // Only the first kind measures a boot from a disk.
        (None, [first, ..]) if launch.from_disk => EvidenceKind::Hardware(*first),
        (None, _) => same_hardware.with_context(|| {
            UsageError("name the hardware with --tee tdx or --tee snp, or give --simulate".into())
        })?,
    })
}

/// Call it once the platform has been chosen, since not all have a network that takes every rule.
fn set_network_rules(launch: &LaunchOptions, identity: &mut Identity) -> Result<()> {
    let (has_own_network, limits) = (identity.workload_runs_apart(), &mut identity.limits);
    if let Some(rules) = &launch.allow_listen {
        limits.set_listen_rules(rules.iter().copied());
    }
    if let Some(rules) = &launch.allow_connect {
        limits.set_connect_rules(rules.iter().cloned());
    }
    let checked = match has_own_network {
        true => limits.check_rule_counts(),
        false => limits.reduce_to_tcp_ports(),
    };
    Ok(checked.map_err(|error| UsageError(error.to_string()))?)
}

fn pin(
    owner: &Owner,
    path: &Path,
    launch: &LaunchOptions,
    is_called: bool,
    memory: u64,
) -> Result<Pin> {
    let mut workload = Workload::default();
    workload.c_modules = launch.pin_c_modules;
    loading::add(owner, &mut workload, path, memory)?;
    let module = path.file_stem().filter(|_| workload.release.is_none());
    let functions = match &launch.expose[..] {
        [] if workload.image.is_some() => Vec::new(),
        [] if is_called && CodeKind::of(path)?.image() != Kind::Beam => vec!["*".into()],
        [] if is_called => {
            let missing = || {
                UsageError(
                    "say what may be called in a pinned release, with --expose MODULE:FUNCTION"
                        .into(),
                )
            };
            vec![format!("{}:*", module.with_context(missing)?.display())]
        }
        exposed => exposed.into(),
    };
    // A release's arguments choose what it runs, as in `eval`. Those of other code are only input.
    let has_command = workload.is_whole_program() && !launch.pin_arguments.is_empty();
    let arguments = has_command.then(|| command_line_digest(&launch.pin_arguments));
    Ok(Pin { code: workload.contents()?.code_digest(), functions, arguments })
}

/// Fails if `option` means nothing for this enclave. `off` is the value that takes it away.
fn require_workload_apart(identity: &Identity, option: &str, off: &str) -> Result<()> {
    let what = match identity.kind {
        _ if identity.workload_runs_apart() => return Ok(()),
        kind if kind.runs_code() => format!("on {}", identity.platform),
        kind => format!("in a {kind} enclave"),
    };
    let able = Platform::names_with(|it| it.starts_programs);
    bail!(UsageError(format!(
        "{option} is not available {what}, only for beam, lua, native and container on {able}; \
         `{option} {off}` takes it away"
    )))
}

/// The paths of the programs that `--with` names, or without that option those of `earlier`.
pub fn added_programs(
    launch: &LaunchOptions,
    earlier: Option<&Packed>,
    identity: &Identity,
) -> Result<Option<Vec<PathBuf>>> {
    let kept = earlier.and_then(|earlier| earlier.with.as_ref()).filter(|_| launch.with.is_none());
    let named = kept.or(launch.with.as_ref()).into_iter().flatten();
    let paths = named.map(|program| {
        require_workload_apart(identity, "--with", "none")?;
        ensure!(
            identity.kind != Kind::Container,
            UsageError("--with is not for a container; add the program to its image".into())
        );
        Ok(if kept.is_some() { program.clone() } else { find_program(program)? })
    });
    let paths: BTreeSet<_> = paths.collect::<Result<_>>()?;
    Ok((!paths.is_empty()).then(|| paths.into_iter().collect()))
}
