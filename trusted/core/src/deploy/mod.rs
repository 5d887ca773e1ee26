//! The owner's requests that change what runs: deploys and rollbacks.
//!
//! Code that a running workload can load is loaded at once. Anything else restarts the workload
//! into a [trial](boot).

mod boot;
mod layers;
mod ledger;
mod snapshots;
mod upload;

use std::collections::{BTreeMap, BTreeSet};

use donjon_protocol::deploy::{Plan, Report};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::session::Answer;
use donjon_protocol::workload::Part;

pub use self::boot::BootPlan;
use self::layers::journal;
pub use self::layers::{merged, newest_file};
use self::ledger::{DeployLedger, Proposal};
pub use self::snapshots::Snapshots;
pub use self::upload::Upload;
use crate::session::Session;
use crate::{Deployment, Enclave};
use donjon_store::{DraftJournal, Encoded, Store};

/// A workload that is sealed, and is no part of the store yet.
struct Received<'a> {
    deployment: Deployment,
    draft: DraftJournal<'a>,
    /// Those of its files in `/data`.
    names: BTreeSet<String>,
    variables: BTreeMap<String, String>,
}

pub fn deploy(session: &mut Session, id: u64, size: u64, plan: Plan) -> Result<(), Fault> {
    let enclave = session.enclave;
    let store = enclave.store()?;
    let _one_at_a_time = enclave.deploying.lock();
    let ledger = DeployLedger::read(store)?;
    enclave.require_data()?;
    check_plan(enclave, &ledger, &plan)?;
    if !ledger.is_changing() && size <= enclave.identity.limits.memory {
        make_room(enclave, store, size);
    }

    let uploading = enclave.uploading.lock();
    let received = receive(session, id, size, store, ledger.last_id + 1)?;
    // A trial may have ended during the upload.
    let (ledger, contents) = (DeployLedger::read(store)?, &received.deployment.contents);
    let has_release = contents.has_release() || merged(&ledger.current).has_release();
    if !has_release && (plan.before.is_some() || plan.check.is_some()) {
        return Err(Fault::failed("--before and --check are for a release, and there is none"));
    }
    let needs_restart = contents.has_release()
        || has_release && !(contents.variables.is_empty() && contents.files.is_empty())
        || plan != Plan::default()
        || enclave.vitals.is_crash_looping()
        || enclave.is_core_alone;
    if needs_restart {
        return propose(session, id, store, ledger.current, received, plan);
    }
    if ledger.is_changing() {
        return Err(under_way());
    }
    drop(uploading);
    load(session, id, store, received)
}

fn under_way() -> Fault {
    Fault::failed(
        "a deploy is under way; wait until it has ended, or deploy a release in its place",
    )
}

fn check_plan(enclave: &Enclave, ledger: &DeployLedger, plan: &Plan) -> Result<(), Fault> {
    let identity = &enclave.identity;
    if identity.pin.is_some() && !ledger.current.is_empty() {
        Err(Fault::refused("this enclave is pinned and has its code; it takes no more"))
    } else if *plan == Plan::default() {
        Ok(())
    } else if identity.pin.is_some() {
        Err(Fault::refused("a pinned enclave takes no --before, --check or --unset"))
    } else if !identity.kind.runs_code() || identity.kind != Kind::Beam && plan.unset.is_empty() {
        Err(Fault::failed(format!(
            "a {} enclave has no release to prepare or check, and no variables",
            identity.kind
        )))
    } else if enclave.image.sandbox().is_none() && (plan.before.is_some() || plan.check.is_some()) {
        Err(enclave.lacks_processes("--before and --check"))
    } else {
        Ok(())
    }
}

/// Snapshots must not keep out the release that would mend a full disk.
fn make_room(enclave: &Enclave, store: &Store, size: u64) {
    // It is stored twice: as it came, and as the folder that it runs from.
    let is_tight = || enclave.host_space().is_some_and(|space| space / 3 < size);
    if enclave.snapshots().is_some_and(|it| !it.list().is_empty()) && is_tight() {
        enclave.remark("the disk is nearly full, so the snapshots of earlier data make way");
        let forgotten = DeployLedger::edit(store, |ledger, _| {
            ledger.forget_snapshots(|_| true);
            Ok(())
        });
        // Then the upload fails, and says why.
        let _ = forgotten.and_then(|()| enclave.tidy_snapshots(store));
    }
}

fn receive<'a>(
    session: &mut Session,
    id: u64,
    size: u64,
    store: &'a Store,
    number: u64,
) -> Result<Received<'a>, Fault> {
    let (mut draft, mut names, mut variables) = (store.draft()?, BTreeSet::new(), BTreeMap::new());
    let mut upload = Upload::accept(session, id, size)?;
    for parts in upload.by_ref() {
        let parts = parts?;
        names.extend(parts.iter().filter_map(Part::name_in_data).map(String::from));
        variables.extend(parts.iter().filter_map(boot::variable));
        draft.push(Encoded(parts))?;
    }
    let deployment = Deployment { id: number, contents: upload.finish()? };
    Ok(Received { deployment, draft, names, variables })
}

fn propose(
    session: &Session,
    id: u64,
    store: &Store,
    mut layers: Vec<Deployment>,
    received: Received,
    plan: Plan,
) -> Result<(), Fault> {
    let (enclave, Received { mut deployment, mut draft, names, .. }) = (session.enclave, received);
    let (number, is_other_release) = (deployment.id, deployment.contents.has_release());
    if !enclave.is_core_alone {
        enclave.check_names_are_free(&names)?;
    }
    let base = Vec::from_iter(layers.iter().map(|it| it.id));
    layers::unset(&mut layers, &plan.unset)?;
    if is_other_release {
        layers::carry_over(store, &layers, &mut deployment.contents, &mut draft)?;
    }
    let layers = layers::with(layers, deployment);
    let restart = enclave.prepare_restart();
    DeployLedger::edit(store, |ledger, change| {
        if !ledger.current.iter().map(|it| it.id).eq(base) {
            return Err(Fault::failed("another deploy has just ended; try this one again"));
        }
        // It may come to stand, and these layers would then put the newer release on its data.
        if ledger.trial.as_ref().is_some_and(|it| it.candidate.data.is_some()) {
            return Err(Fault::failed(
                "a rollback with data is under way; wait until it has ended",
            ));
        }
        let (id, is_staged) = (number, enclave.is_core_alone);
        (ledger.last_id, ledger.set_aside) = (id, None);
        ledger.next = Some(Proposal { id, layers, plan, is_other_release, data: None, is_staged });
        change.install(&journal(number), draft)
    })?;
    let answer = Answer::Deployed { deployment: number, restarting: true };
    match enclave.is_core_alone {
        true => session.link.send(id, answer),
        false => session.restart(restart, id, answer),
    }
    Ok(())
}

fn load(session: &Session, id: u64, store: &Store, received: Received) -> Result<(), Fault> {
    let (enclave, Received { deployment, draft, names, variables }) = (session.enclave, received);
    let (number, held) = (deployment.id, enclave.hold_boot()?);
    enclave.check_names_are_free(&names)?;
    let boot = enclave.boot_number();
    let unpacked = enclave.image.unpack(number, &mut layers::decoded(draft.read()));
    let loaded = unpacked.and_then(|()| enclave.image.load(&deployment));
    enclave.image.discard(number);
    if loaded.is_err() {
        let taken_back = layers::take_back_files(enclave, store, names);
        taken_back.unwrap_or_else(|fault| enclave.remark(&fault.message));
    }
    drop(held);
    loaded?;
    let restart = enclave.prepare_restart();
    let current = DeployLedger::edit(store, |ledger, change| {
        ledger.last_id = number;
        ledger.current = layers::with(std::mem::take(&mut ledger.current), deployment);
        change.install(&journal(number), draft).map(|()| ledger.current.clone())
    })?;
    *enclave.deployments.lock() = current;
    enclave.variables.lock().extend(variables);
    // A boot that began meanwhile has not seen this deployment.
    let restarting = enclave.image.wants_restart() || enclave.boot_number() != boot;
    let answer = Answer::Deployed { deployment: number, restarting };
    match restarting {
        true => session.restart(restart, id, answer),
        false => session.link.send(id, answer),
    }
    Ok(())
}

pub fn roll_back(session: &Session, id: u64, with_data: bool) -> Result<(), Fault> {
    let enclave = session.enclave;
    let (store, _one_at_a_time) = (enclave.store()?, enclave.deploying.lock());
    enclave.require_workload()?;
    let restart = enclave.prepare_restart();
    let snapshots = enclave.snapshots().map(|it| it.list());
    let deployment = DeployLedger::edit(store, |ledger, _| {
        if ledger.is_changing() {
            return Err(under_way());
        }
        let missing = || Fault::missing("there is no previous release to go back to");
        let (layers, previous) = ledger.previous.clone().ok_or_else(missing)?;
        let data = previous.snapshot.filter(|_| with_data);
        if with_data && !snapshots.iter().flatten().any(|it| Some(*it) == data) {
            return Err(Fault::missing(match snapshots {
                Some(_) => "the data of that time is no longer kept; leave out --with-data",
                None => "this platform keeps no earlier data; leave out --with-data",
            }));
        }
        ledger.last_id += 1;
        let (id, plan) = (ledger.last_id, Plan::default());
        let candidate =
            Proposal { id, layers, plan, is_other_release: true, data, is_staged: false };
        (ledger.next, ledger.set_aside) = (Some(candidate), None);
        Ok(id)
    })?;
    session.restart(restart, id, Answer::Deployed { deployment, restarting: true });
    Ok(())
}

/// It waits for no boot, so that it also tells of one that hangs or fails.
pub fn report(enclave: &Enclave) -> Result<Report, Fault> {
    let mut ledger = DeployLedger::read(enclave.store()?)?;
    if let (true, Some(obstacle)) = (ledger.is_changing(), enclave.boot_obstacle.lock().clone()) {
        return Err(Fault {
            message: format!("the deploy cannot go on for now: {obstacle}"),
            ..obstacle
        });
    }
    let stage = ledger.is_changing().then(|| *enclave.stage.lock());
    ledger.forget_snapshots(|id| !enclave.is_core_alone && !enclave.has_snapshot(id));
    let contents = merged(&ledger.current);
    Ok(Report {
        variables: contents.variables.into_keys().collect(),
        files: contents.files.into_keys().collect(),
        stage,
        verdict: ledger.verdict,
        previous: ledger.previous.map(|(_, previous)| previous),
        has_set_aside: ledger.set_aside.is_some(),
        ..enclave.report_vitals()
    })
}
