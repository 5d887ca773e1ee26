//! The life of a named enclave: `start`, `pack`, `upgrade`, `unlock`, `stop` and `rm`.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_client::record::{Packed, Place, Record, roster_path};
use donjon_client::{Enclave, Opening, Session, local_token};
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::lobby::Task;
use serde_json::json;

use super::work;
use crate::arguments::New;
use crate::context::Context;
use crate::options::{Give, Launch, Remote};
use crate::packing::{self, Bundle};
use crate::terminal::{self, notice};
use crate::{Usage, cluster, place};

fn packed_here<'a>(name: &Name, record: &'a Record) -> Result<&'a Packed> {
    record
        .packed
        .as_ref()
        .with_context(|| format!("`{name}` was packed on another machine; do this there"))
}

pub fn start(context: &Context, new: &New, remote: &Remote, listen: Option<String>) -> Result<()> {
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
        let mut enclave = context.enclave_with(name, record.clone())?;
        enclave.attest()?;
        enclave.record.save(&context.home, name)?;
        Ok(enclave)
    });
    // What never ran as it should has no state worth keeping, and its name is free for another try.
    if started.is_err() && earlier.is_none() {
        match record.place {
            Place::Served(_) => {
                drop(place::order(context, name, &record, Task::Stop(name.clone())))
            }
            _ => place::stop_here(context, name)?,
        }
        let folder = context.home.enclave(name);
        if donjon_home::names_in(&folder.join(donjon_host::resident::SEALED))?.is_empty() {
            donjon_home::remove_folder(&folder)?;
        }
    }
    let mut enclave = started?;
    let (mut session, deployments) = booted(&mut enclave, Opening::Routine)?;
    if let (Some(pinned), []) = (&new.launch.pin, &deployments[..]) {
        session = work::deploy_into(
            context,
            &mut enclave,
            session,
            &Give::default(),
            std::slice::from_ref(pinned),
        )?;
    }
    // Lua programs wrap remote enclaves too.
    if matches!(record.place, Place::Local { .. }) || new.kind == Kind::Lua {
        local_token::ensure(&context.home, &enclave, &mut session)?;
    }
    note_join(context, name, &new.launch)?;
    announce(context, name, "is running", &session)
}

/// Before anything is started for a `--join` that cannot work.
fn check_join(context: &Context, name: &Name, launch: &Launch, kind: Kind) -> Result<()> {
    let Some(target) = &launch.join else { return Ok(()) };
    ensure!(
        launch.pin.is_none(),
        Usage("a pinned enclave joins no cluster, whose members run code in each other".into())
    );
    cluster::find(context, target, name, kind).map(drop)
}

fn note_join(context: &Context, name: &Name, launch: &Launch) -> Result<()> {
    launch.join.iter().try_for_each(|target| cluster::join_later(context, name, target))
}

/// For a command that works on a default enclave: starts it if there is none, or it is stopped.
pub fn start_default(context: &Context, kind: Kind, name: &Name) -> Result<()> {
    match Record::load(&context.home, name)?.map(|record| record.place) {
        None if donjon_home::system_tokens(name).exists() => bail!(
            "`{name}` is this machine's system store; run this with sudo as the user who \
             installed it, or name another with --in"
        ),
        None => notice(format!("there is no enclave `{name}` yet; starting one")),
        Some(Place::Local { .. }) if place::standing_here(context, name).is_none() => {}
        Some(_) => return Ok(()),
    }
    let new = New { kind, name: name.clone(), launch: Launch::default() };
    start(&context.without_json(), &new, &Remote::default(), None)
}

/// Options that repeat what the enclave has are welcome. Others would change its measurement.
fn resumed(context: &Context, new: &New, packed: &Packed) -> Result<Bundle> {
    let New { kind, name, launch } = new;
    let (identity, hardware) = packing::choices(context, *kind, Some(name), launch, Some(packed))?;
    let runtime = launch.runtime.as_ref().map(|path| path.canonicalize().unwrap_or(path.clone()));
    let same_runtime = runtime.is_none()
        || runtime == packed.runtime
        || Bundle::make(context, *kind, Some(name), launch, Some(packed), None)?.tree.digest
            == packed.identity.tree;
    ensure!(
        identity == packed.identity && hardware == packed.hardware && same_runtime,
        "`{name}` exists with other options; `donjon upgrade {name}` changes them and keeps its state"
    );
    Bundle::again(context, name, packed)
}

fn booted(enclave: &mut Enclave, opening: Opening) -> Result<(Session, Vec<u64>)> {
    let mut session = enclave.open(opening)?;
    let deployments = enclave
        .remember(&mut session, true)
        .inspect_err(|it| work::show_why_it_ended(enclave, it))?;
    Ok((session, deployments))
}

pub fn announce(context: &Context, name: &Name, event: &str, session: &Session) -> Result<()> {
    let attested = session.attested();
    let summary = terminal::summary(&attested.identity, terminal::kind_of(attested));
    notice(format!("{name} {event}: {summary}"));
    if let donjon_verifier::Proof::Hardware(verdict) = &attested.proof {
        verdict.notes().iter().for_each(notice);
    }
    context.report(super::verify::describe(attested).0, "")
}

/// Makes the next bundle of `record`, and expects it from now on. Until it has been seen, the one
/// that last ran is accepted too. Without a `kind`, it inherits all that `launch` leaves open.
pub fn supersede(
    context: &Context,
    name: &Name,
    launch: &Launch,
    record: &mut Record,
    kind: Option<Kind>,
) -> Result<Bundle> {
    ensure!(
        record.token.is_none(),
        "`{name}` is somebody else's enclave here; choose another name"
    );
    let (kind, earlier) = match kind {
        Some(kind) => (kind, None),
        None => packed_here(name, record).map(|it| (it.identity.kind, Some(it)))?,
    };
    if let Some(other) = record
        .packed
        .as_ref()
        .map(|it| it.identity.kind)
        .filter(|it| *it != kind && record.place != Place::Unknown)
    {
        bail!("`{name}` is a {other} enclave; choose another name, or `donjon rm {name}`");
    }
    if earlier.is_some_and(|earlier| earlier.identity.pin.is_some() || launch.pin.is_some()) {
        bail!(
            "a pinned enclave takes no state from another; `donjon rm {name}`, and start it afresh"
        );
    }
    check_join(context, name, launch, kind)?;
    let bundle = Bundle::make(context, kind, Some(name), launch, earlier, None)?;
    let was_simulated =
        record.place != Place::Unknown && record.packed.as_ref().is_some_and(|it| !it.hardware);
    ensure!(
        !(was_simulated && bundle.packed.hardware),
        "the host's root could have put code into the state of `{name}`, which was simulated; \
         start a hardware enclave afresh"
    );
    ensure!(
        record.packed.as_ref().is_none_or(|it| it.hardware == bundle.packed.hardware)
            || !roster_path(&context.home, name).exists(),
        "simulated enclaves and hardware ones cannot share a cluster; first run `donjon expel {name}`"
    );
    let current =
        record.packed.replace(bundle.packed.clone()).filter(|_| record.place != Place::Unknown);
    record.superseded =
        record.superseded.take().or(current).filter(|it| it.identity != bundle.packed.identity);
    Ok(bundle)
}

/// Without a `kind` it is an upgrade.
pub fn pack(
    context: &Context,
    name: &Name,
    launch: &Launch,
    out: &Path,
    kind: Option<Kind>,
) -> Result<()> {
    let mut record = match kind {
        None => Record::require(&context.home, name)?,
        Some(_) => Record::load(&context.home, name)?.unwrap_or_default(),
    };
    let bundle = supersede(context, name, launch, &mut record, kind)?;
    bundle.save(out)?;
    note_join(context, name, launch)?;
    record.save(&context.home, name)?;
    let next = match record.superseded {
        Some(_) => format!("once the host has launched it, run `donjon unlock {name}`"),
        None => format!("once the host has launched it, run `donjon connect {name} HOST:PORT`"),
    };
    let Packed { identity, measurement, hardware, .. } = &bundle.packed;
    let (measurement, evidence) = (hex::encode(&**measurement), terminal::evidence_kind(*hardware));
    notice(format!("packed {name}: {}; {next}", terminal::summary(identity, evidence)));
    context.report(json!({ "measurement": measurement, "evidence": evidence }), &measurement)
}

pub fn upgrade(context: &Context, name: &Name, launch: &Launch, remote: &Remote) -> Result<()> {
    let before = Record::require(&context.home, name)?;
    let mut record = before.clone();
    record.trust = remote.trust.over(record.trust)?;
    record.place = match (&before.place, remote.on.clone()) {
        (_, Some(address)) => Place::Served(address),
        (Place::Connected(_) | Place::Unknown, None) => {
            bail!(
                "`{name}` is started by its host; add --out BUNDLE, and have the host launch that"
            )
        }
        (place, None) => place.clone(),
    };
    let bundle = supersede(context, name, launch, &mut record, None)?;
    let was_running_here = place::standing_here(context, name).is_some();
    let go_back = |error: anyhow::Error| -> Result<()> {
        before.save(&context.home, name)?;
        if let (true, Some(packed)) = (was_running_here, &before.packed) {
            place::launch(context, name, &before, &Bundle::again(context, name, packed)?)?;
        }
        Err(error.context(format!("`{name}` stays as it was")))
    };
    record.save(&context.home, name)?;
    place::stop_here(context, name)?;
    if let Err(error) = place::launch(context, name, &record, &bundle) {
        return go_back(error);
    }
    // A server that was told to replace the old bundle has no reason to run it.
    record.superseded = None;
    record.save(&context.home, name)?;

    let (moves, stop) = (record.place != before.place, || Task::Stop(name.clone()));
    let mut enclave = context.enclave_with(name, record.clone())?;
    let mut session = match enclave.open(Opening::Always) {
        Err(error) if moves && error.is_refusal() => {
            let _ = place::order(context, name, &record, stop());
            let owner = hex::encode(bundle.packed.identity.owner.0);
            notice(format!(
                "to move `{name}`, stop it and copy its sealed folder to \
                 users/{owner}/enclaves/{name}/sealed in the server's DONJON_HOME"
            ));
            return go_back(error.into());
        }
        opened => opened?,
    };
    if moves && is_remote(&before) {
        // The old host may be gone for good.
        let _ = place::order(context, name, &before, stop());
    }
    if let Err(error) = enclave.remember(&mut session, true) {
        work::show_why_it_ended(&mut enclave, &error);
        ensure!(error.is_interruption(), error);
        notice(
            "the workload does not boot in the new enclave; its state is kept, so deploy one that does",
        );
    }
    note_join(context, name, launch)?;
    announce(context, name, "is upgraded", &session)
}

pub fn unlock(context: &Context, name: &Name, restore: bool) -> Result<()> {
    let mut enclave = context.enclave(name)?;
    if !enclave.is_owned() {
        bail!(donjon_client::Error::Untrusted(format!("only the owner of `{name}` can unlock it")));
    }
    let (session, _) =
        booted(&mut enclave, if restore { Opening::Restore } else { Opening::Always })?;
    if enclave.record.superseded.is_some() {
        notice("the host still runs the earlier bundle");
    }
    announce(context, name, "is unlocked", &session)
}

/// An operator's home has no record of the enclaves that it hosts.
fn record_or_hosted(context: &Context, name: &Name) -> Result<Option<Record>> {
    match context.home.enclave(name).join(donjon_host::resident::LABEL).exists() {
        true => Ok(Record::load(&context.home, name)?),
        false => Ok(Some(Record::require(&context.home, name)?)),
    }
}

fn is_remote(record: &Record) -> bool {
    matches!(record.place, Place::Served(_) | Place::Connected(_))
}

pub fn stop(context: &Context, name: &Name) -> Result<()> {
    match record_or_hosted(context, name)?.filter(is_remote) {
        Some(record) => place::order(context, name, &record, Task::Stop(name.clone())),
        None => place::stop_here(context, name),
    }
}

pub fn remove(context: &Context, name: &Name, forget: bool) -> Result<()> {
    // Its state may live on in a copy, which must not come back as a member.
    let is_member = cluster::Cluster::of(context, name)?.is_some();
    if let Some(Err(missed)) = is_member.then(|| cluster::expel(context, name)) {
        notice(format!("{missed:#}"));
    }
    let runs_here = context.home.enclave(name).join(donjon_host::resident::LABEL).exists();
    let record = record_or_hosted(context, name)?.filter(is_remote);
    if let Some(record) = record.filter(|record| record.token.is_none() && !forget) {
        let removed = place::order(context, name, &record, Task::Remove(name.clone()));
        if !runs_here {
            removed.with_context(|| {
                format!("the host keeps `{name}` (--forget forgets it here all the same)")
            })?;
        }
    }
    place::stop_here(context, name)?;
    Ok(donjon_home::remove_folder(&context.home.enclave(name))?)
}
