//! `donjon start`: makes an enclave, or resumes it.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::{Opening, local_token};
use donjon_host::resident::SEALED;
use donjon_protocol::hosting::Task;
use donjon_protocol::identity::{Kind, Name};
use donjon_session::record::{Packed, Place, Record};

use super::{
    New, announce, booted, check_join, check_same_kind, note_join, packed_here, unfinished,
};
use crate::commands::deploy;
use crate::context::Context;
use crate::options::{Launch, Remote};
use crate::packing::{self, Bundle};
use crate::place;
use crate::terminal::notice;

pub fn start(context: &Context, new: &New, remote: &Remote, listen: Option<String>) -> Result<()> {
    unfinished::finish(context, &new.name)?;
    donjon_admin::cluster::recover_record(context, &new.name)?;
    let (name, earlier) = (&new.name, Record::load(&context.home, &new.name)?);
    let bundle = match &earlier {
        None => Bundle::make(context, new.kind, Some(name), &new.launch, None, None)?,
        Some(record) => resumed(context, new, packed_here(name, record)?)?,
    };
    check_join(context, name, &new.launch, new.kind)?;
    let mut record = earlier.clone().unwrap_or_default();
    record.trust = remote.trust.over(record.trust)?;
    record.packed = Some(bundle.packed.clone());
    record.place = match (record.place, remote.on.clone()) {
        (Place::Unknown | Place::Served(_) | Place::Connected(_), Some(address)) => {
            Place::Served(address)
        }
        (Place::Local { .. }, Some(_)) => {
            bail!(
                "`{name}` lives on this machine; to move it, copy its sealed folder and run `donjon upgrade {name} --on`"
            )
        }
        (Place::Unknown, None) => Place::Local { listen },
        (Place::Local { listen: before }, None) => {
            if listen.is_some() && listen != before {
                place::stop_here(context, name)?;
            }
            Place::Local { listen: listen.or(before) }
        }
        (elsewhere, None) => elsewhere,
    };
    if let Place::Local { .. } = record.place {
        place::trust_this_host(context, &mut record.trust)?;
    }

    let started = place::launch(context, name, &record, &bundle).and_then(|()| {
        match bundle.keep_if_pinned(context, name) {
            Err(error) if earlier.is_some() => notice(format!(
                "cannot keep the pinned bundle, without which the state does not open: {error:#}; \
                 the next `start` tries again"
            )),
            kept => kept?,
        }
        let mut enclave = context.enclave_with(name, record.clone())?;
        enclave.attest()?;
        enclave.record.save(&context.home, name)?;
        Ok(enclave)
    });
    if started.is_err() && earlier.is_none() {
        abandon(context, name, &record)?;
    }
    let mut enclave = started?;
    let (mut session, deployments) = booted(&mut enclave, Opening::Routine)?;
    if let (Some(pinned), []) = (&new.launch.pin, &deployments[..]) {
        session = deploy::pinned(context, &mut enclave, session, pinned)?;
    }
    // Lua programs wrap remote enclaves too.
    if matches!(record.place, Place::Local { .. }) || new.kind == Kind::Lua {
        local_token::ensure(&context.home, &enclave, &mut session)?;
    }
    note_join(context, name, &new.launch)?;
    announce(context, name, "is running", &session)
}

/// What never ran as it should has no state worth keeping, and its name is free for another try.
fn abandon(context: &Context, name: &Name, record: &Record) -> Result<()> {
    match record.place {
        Place::Served(_) => drop(place::order(context, name, record, Task::Stop(name.clone()))),
        _ => place::stop_here(context, name)?,
    }
    let folder = context.home.enclave(name);
    if donjon_local_files::names_in(&folder.join(SEALED))?.is_empty() {
        context.turn(name)?.remove_enclave(&context.home)?;
    }
    Ok(())
}

/// For a command that works on a default enclave: starts it if there is none, or it is stopped.
pub fn start_default(context: &Context, kind: Kind, name: &Name) -> Result<()> {
    // Only a command that may start it waits for its turn, and then looks again.
    let may_start = match Record::load(&context.home, name)?.map(|record| record.place) {
        None => !donjon_local_files::system_tokens(name).exists(),
        Some(Place::Local { .. }) => !place::runs_here(context, name),
        Some(_) => false,
    };
    let _turn = may_start.then(|| context.turn(name)).transpose()?;
    match Record::load(&context.home, name)?.map(|record| record.place) {
        None if donjon_local_files::system_tokens(name).exists() => bail!(
            "`{name}` is this machine's system store; run this with sudo as the user who \
             installed it, or name another with --in"
        ),
        None => {
            notice(format!("there is no enclave `{name}` yet; starting one"));
            // A web server that root starts would find its keys there, until the next boot.
            if rustix::process::geteuid().is_root() {
                notice(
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
        Some(Place::Local { .. }) if !place::runs_here(context, name) => {}
        Some(_) => return Ok(()),
    }
    if !may_start {
        // Another command has stopped or removed it this moment.
        return start_default(context, kind, name);
    }
    let new = New { kind, name: name.clone(), launch: Launch::default() };
    start(&context.without_json(), &new, &Remote::default(), None)?;
    // A replica has missed what was changed while it was stopped.
    crate::cluster::settle(context, name).or_else(|behind| {
        notice(format!("{behind:#}"));
        Ok(())
    })
}

/// Options that repeat what the enclave has are welcome. Others would change its measurement.
fn resumed(context: &Context, new: &New, packed: &Packed) -> Result<Bundle> {
    let New { kind, name, launch } = new;
    check_same_kind(name, packed, *kind)?;
    let (identity, hardware) = packing::choices(context, *kind, Some(name), launch, Some(packed))?;
    let runtime = launch.runtime.as_deref().map(as_recorded);
    let names = |paths: &[PathBuf]| {
        BTreeSet::from_iter(paths.iter().filter_map(|it| Some(it.file_name()?.to_owned())))
    };
    let same_programs = || match packing::added_programs(launch, Some(packed), &identity) {
        Ok(programs) => programs == packed.with,
        // The enclave has its own copy of one that is gone.
        Err(_) => names(&launch.with) == names(packed.with.as_deref().unwrap_or_default()),
    };
    let same_sources = (runtime.is_none() || runtime == packed.runtime) && same_programs();
    let same_runtime = same_sources
        || Bundle::make(context, *kind, Some(name), launch, Some(packed), None)?.tree.digest
            == packed.identity.tree;
    ensure!(
        identity == packed.identity && hardware == packed.evidence.is_hardware() && same_runtime,
        "`{name}` exists with other options; `donjon upgrade {name}` changes them and keeps its state"
    );
    Bundle::again(context, name, packed)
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
