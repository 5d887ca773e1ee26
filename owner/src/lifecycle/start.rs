//! Makes an enclave, or resumes it.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::{Opening, local_token};
use donjon_host::standalone::SEALED;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::{Kind, Name};
use donjon_session::record::{Location, Packed, Record};

use super::{booted, resume};
use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::records::{check_same_kind, packed_here};
use crate::{Owner, deploy, join_target, membership, place, platforms, sites};

pub fn start(
    owner: &Owner,
    kind: Kind,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
) -> Result<()> {
    let _turn = owner.turn(name)?;
    launch_and_boot(owner, kind, name, launch, host)?;
    membership::settle(owner, name)?;
    sites::after_start(owner, name)
}

fn launch_and_boot(
    owner: &Owner,
    kind: Kind,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
) -> Result<()> {
    resume::finish(owner, name)?;
    donjon_admin::cluster::recover_record(owner, name)?;
    let (earlier, listen) = (Record::load(&owner.home, name)?, host.listen.clone());
    let bundle = match &earlier {
        None => Bundle::make(owner, kind, Some(name), launch, None, None)?,
        Some(record) => resumed(owner, kind, name, launch, packed_here(name, record)?)?,
    };
    join_target::check(owner, name, launch, kind)?;
    let mut record = earlier.clone().unwrap_or_default();
    record.trust = host.trust(record.trust)?;
    record.packed = Some(bundle.packed.clone());
    record.place = match (record.place, host.on.clone()) {
        (Location::Unknown | Location::Served(_) | Location::Connected(_), Some(address)) => {
            Location::Served(address)
        }
        (Location::Local { .. }, Some(_)) => {
            bail!(
                "`{name}` lives on this machine; to move it, copy its sealed folder and run `donjon upgrade {name} --on`"
            )
        }
        (Location::Unknown, None) => Location::Local { listen },
        (Location::Local { listen: before }, None) => {
            if listen.is_some() && listen != before {
                place::stop_here(owner, name)?;
            }
            Location::Local { listen: listen.or(before) }
        }
        (elsewhere, None) => elsewhere,
    };
    if let Location::Local { .. } = record.place {
        place::trust_this_host(owner, &mut record.trust)?;
    }

    let enclave = owner.enclave_with(name, record.clone())?;
    if earlier.is_none() {
        enclave.check_coordinator()?
    } else {
        enclave.enforce_policy()?
    }
    let started = place::launch(owner, name, &record, &bundle).and_then(|()| {
        match bundle.keep_if_pinned(owner, name) {
            Err(error) if earlier.is_some() => owner.notice(format!(
                "cannot keep the pinned bundle, without which the state does not open: {error:#}; \
                 the next `start` tries again"
            )),
            kept => kept?,
        }
        let mut enclave = owner.enclave_with(name, record.clone())?;
        enclave.attest()?;
        enclave.record.save(&owner.home, name)?;
        Ok(enclave)
    });
    if started.is_err() && earlier.is_none() {
        abandon(owner, name, &record)?;
    }
    let mut enclave = started?;
    let (mut session, deployments) = booted(owner, &mut enclave, Opening::Routine)?;
    if let (Some(pinned), []) = (&launch.pin, &deployments[..]) {
        session = deploy::pinned(owner, &mut enclave, session, pinned)?;
    }
    // Lua programs wrap remote enclaves too.
    if matches!(record.place, Location::Local { .. }) || kind == Kind::Lua {
        local_token::ensure(&owner.home, &enclave, &mut session)?;
    }
    join_target::save(owner, name, launch)?;
    owner.announce(name, "is running", &session)
}

/// Cleans up after a new enclave that did not start, so that its name is free for another try.
fn abandon(owner: &Owner, name: &Name, record: &Record) -> Result<()> {
    match record.place {
        Location::Served(_) => drop(place::order(owner, name, record, Task::Stop(name.clone()))),
        _ => place::stop_here(owner, name)?,
    }
    let folder = owner.home.enclave(name);
    if donjon_local_files::names_in(&folder.join(SEALED))?.is_empty() {
        owner.turn(name)?.remove_enclave(&owner.home)?;
    }
    Ok(())
}

/// For a command that works on a default enclave: starts it if there is none, or it is stopped.
pub fn start_default(owner: &Owner, kind: Kind, name: &Name) -> Result<()> {
    // Only a command that may start it waits for its turn, and then looks again.
    let may_start = match Record::load(&owner.home, name)?.map(|record| record.place) {
        None => !donjon_local_files::system_tokens(name).exists(),
        Some(Location::Local { .. }) => !place::runs_here(owner, name),
        Some(_) => false,
    };
    let _turn = may_start.then(|| owner.turn(name)).transpose()?;
    match Record::load(&owner.home, name)?.map(|record| record.place) {
        None if donjon_local_files::system_tokens(name).exists() => bail!(
            "`{name}` is this machine's system store; run this with sudo as the user who \
             installed it, or name another with --in"
        ),
        None => {
            owner.notice(format!("there is no enclave `{name}` yet; starting one"));
            // A web server that root starts would find its keys there, until the next boot.
            if rustix::process::geteuid().is_root() {
                owner.notice(
                    "nothing starts it at boot; a server's keys belong in the store that `donjon system install` makes",
                );
            }
        }
        Some(place) if place == place::of_system_store(name) => {
            let socket = donjon_local_files::system_socket(name);
            return UnixStream::connect(&socket).map(drop).with_context(|| {
                let socket = socket.display();
                format!("nothing answers at {socket}; `donjon system install` starts the store")
            });
        }
        Some(Location::Local { .. }) if !place::runs_here(owner, name) => {}
        Some(_) => return Ok(()),
    }
    if !may_start {
        // Another command has stopped or removed it this moment.
        return start_default(owner, kind, name);
    }
    let (launch, host) = Default::default();
    launch_and_boot(&owner.for_step(), kind, name, &launch, &host)?;
    // A replica has missed what was changed while it was stopped.
    membership::settle(owner, name).or_else(|behind| {
        owner.notice(format!("{behind:#}"));
        Ok(())
    })
}

/// The bundle of an enclave that exists. Options must agree with it, or they would change its
/// measurement.
fn resumed(
    owner: &Owner,
    kind: Kind,
    name: &Name,
    launch: &LaunchOptions,
    packed: &Packed,
) -> Result<Bundle> {
    check_same_kind(name, packed, kind)?;
    let (identity, evidence) = packing::choices(owner, kind, Some(name), launch, Some(packed))?;
    let runtime = launch.runtime.as_deref().map(as_recorded);
    let names = |paths: &[PathBuf]| {
        BTreeSet::from_iter(paths.iter().filter_map(|it| Some(it.file_name()?.to_owned())))
    };
    let same_programs = || match packing::added_programs(launch, Some(packed), &identity) {
        Ok(programs) => programs == packed.with,
        // A program may be gone from this machine. The enclave has its own copy.
        Err(_) => {
            names(launch.with.as_deref().unwrap_or_default())
                == names(packed.with.as_deref().unwrap_or_default())
        }
    };
    let same_firmware = match &launch.firmware {
        Some(path) => platforms::has_firmware(&Bundle::again(owner, name, packed)?.tree, path)?,
        None => true,
    };
    let same_sources =
        (runtime.is_none() || runtime == packed.runtime) && same_firmware && same_programs();
    let same_runtime = same_sources
        || Bundle::make(owner, kind, Some(name), launch, Some(packed), None)?.tree.digest
            == packed.identity.tree;
    ensure!(
        identity == packed.identity && evidence == packed.evidence && same_runtime,
        "`{name}` exists with other options; `donjon upgrade {name}` changes them and keeps its state"
    );
    Bundle::again(owner, name, packed)
}

/// The path without links, as far as it still exists.
fn as_recorded(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or(path.into());
    let real = |start: &Path| {
        let rest = path.strip_prefix(start).ok()?.iter();
        Some(rest.fold(start.canonicalize().ok()?, |path, step| path.join(step)))
    };
    path.ancestors().find_map(real).unwrap_or(path.clone())
}
