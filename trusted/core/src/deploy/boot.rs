//! Brings the deployments up. A new one is on trial, and gives way to the old if it fails.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use donjon_protocol::control::Traffic;
use donjon_protocol::deploy::{DataAfterFailure, DeployOutcome, GIVES_WAY, Plan, Previous, Stage};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::workload::{ContentsHasher, Part};

use super::layers;
use super::ledger::{DeployLedger, Proposal, Trial};
use super::upload::check_pin;
use crate::progress::CoreState;
use crate::{Deployment, Enclave, logs};
use donjon_store::Store;

/// How long a new release may take to boot before it gives way to the one before.
const BOOT_LIMIT: Duration = Duration::from_secs(120);
/// A release that takes longer may be waiting for a visitor. Only a check keeps them out beyond it.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// How long its `-s` and `-eval` code is waited for. Some of that never returns, by design.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// How long it must then stay up.
const PROBATION: Duration = Duration::from_secs(2);

/// What one boot brings up.
pub enum BootPlan {
    Trial(Proposal),
    Resume(Vec<Deployment>),
}

impl BootPlan {
    /// No workload is running. After a failure none may be started, and this is to be repeated.
    pub fn plan(enclave: &Enclave, store: &Store) -> Result<Self, Fault> {
        let planned = Self::choose(enclave, store);
        *enclave.boot_obstacle.lock() = planned.as_ref().err().cloned();
        // The next boot tries again.
        let _ = enclave.tidy_snapshots(store);
        planned
    }

    /// For a core that outlives its workloads, as it starts. A deploy that an earlier core has
    /// left untried was stopped or killed with it, and its owner has been told that it failed.
    pub fn give_up_untried(enclave: &Enclave, store: &Store) -> Result<(), Fault> {
        let Some(next) = DeployLedger::read(store)?.next.filter(|it| !it.is_staged) else {
            return Ok(());
        };
        let cause = Fault::interrupted("the enclave ended before it was tried");
        DeployLedger::insist(store, |ledger| {
            ledger.next = None;
            conclude(enclave, ledger, next.id, Some((cause, DataAfterFailure::Restored)));
        })
    }

    fn choose(enclave: &Enclave, store: &Store) -> Result<Self, Fault> {
        if let Some(trial) = DeployLedger::read(store)?.trial {
            give_way(enclave, store, trial)?;
        }
        let DeployLedger { current, next, .. } = DeployLedger::read(store)?;
        let Some(candidate) = next else { return Ok(Self::Resume(current)) };
        let Err(fault) = begin_trial(enclave, store, &candidate) else {
            return Ok(Self::Trial(candidate));
        };
        DeployLedger::insist(store, |ledger| {
            ledger.next = None;
            conclude(enclave, ledger, candidate.id, Some((fault, DataAfterFailure::Restored)));
        })?;
        Ok(Self::Resume(current))
    }

    pub fn carry_out(self, enclave: &'static Enclave, store: &Store) -> Result<(), Fault> {
        match self {
            Self::Resume(layers) => {
                enclave.resume_traffic();
                enclave.given.during_boot(true, || {
                    lay_out(enclave, store, &layers).and_then(|()| enclave.image.boot(&layers))
                })?;
                enclave.note_booted(layers);
                Ok(())
            }
            Self::Trial(candidate) => {
                let tried =
                    enclave.given.during_boot(false, || try_out(enclave, store, &candidate));
                let adopted = tried.and_then(|()| adopt(enclave, store, candidate.layers));
                adopted.inspect_err(|fault| enclave.kill_workload(fault.clone()))
            }
        }
    }
}

fn begin_trial(enclave: &Enclave, store: &Store, candidate: &Proposal) -> Result<(), Fault> {
    if candidate.data.is_some_and(|id| !enclave.has_snapshot(id)) {
        return Err(Fault::missing("the earlier data has made way on a full disk"));
    }
    let (snapshot, began) = (enclave.take_snapshot(store)?, logs::now());
    DeployLedger::edit(store, |ledger, _| {
        let candidate = candidate.clone();
        ledger.trial = Some(Trial { candidate, snapshot, began, is_exposed: false });
        // If this one has cut an exposed trial short, the owner has yet to see the earlier data.
        let failure = ledger.verdict.as_ref().and_then(|it| it.failure.as_ref());
        let follows_exposed = matches!(failure, Some((_, DataAfterFailure::Exposed)));
        (ledger.next, ledger.set_aside) = (None, ledger.set_aside.filter(|_| follows_exposed));
        Ok(())
    })
}

fn try_out(enclave: &'static Enclave, store: &Store, candidate: &Proposal) -> Result<(), Fault> {
    let Proposal { layers, plan, data, .. } = candidate;
    // Its state may be forged.
    if enclave.identity.pin.is_some() && (*plan != Plan::default() || data.is_some()) {
        return Err(Fault::refused("a pinned enclave takes no --before, --check or rollback"));
    }
    *enclave.stage.lock() = Stage::Booting;
    enclave.route(Traffic::Held);
    data.map_or(Ok(()), |id| enclave.revert(store, id))?;
    lay_out(enclave, store, layers)?;
    if let Some(command) = &plan.before {
        *enclave.stage.lock() = Stage::Before;
        enclave.run_before(command)?;
        *enclave.stage.lock() = Stage::Booting;
    }

    let ((booting, booted), has_check) = (mpsc::channel::<()>(), plan.check.is_some());
    crate::spawn("donjon-trial", move || {
        let takes_over = |time| booted.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
        if takes_over(LONGEST_HOLD) && !has_check {
            enclave.resume_traffic();
        }
        if takes_over(BOOT_LIMIT - LONGEST_HOLD) {
            let why = format!("the release did not boot within {BOOT_LIMIT:?}");
            enclave.kill_workload(Fault::interrupted(why));
        }
    })?;
    enclave.image.boot(layers)?;
    enclave.image.prove(START_PATIENCE, plan.check.as_ref())?;
    drop(booting);
    if enclave.identity.kind != Kind::Beam {
        return Ok(());
    }
    enclave.route(Traffic::Watched);
    let since = Instant::now();
    while since.elapsed() < PROBATION && matches!(enclave.state(), CoreState::Booting) {
        std::thread::sleep(Duration::from_millis(20));
    }
    enclave.image.prove(Duration::ZERO, None)?;
    match enclave.state() {
        CoreState::Booting => Ok(()),
        _ => Err(Fault::interrupted("the deploy was cut short")),
    }
}

fn adopt(enclave: &Enclave, store: &Store, layers: Vec<Deployment>) -> Result<(), Fault> {
    // What `--before` and the boot have written must not be lost while the deploy stands.
    enclave.image.sandbox().map_or(Ok(()), |sandbox| sandbox.sync())?;
    DeployLedger::edit(store, |ledger, _| match (ledger.trial.take(), &ledger.next) {
        (Some(trial), None) => {
            promote(enclave, ledger, trial);
            Ok(())
        }
        _ => Err(Fault::interrupted("another deploy has taken its place")),
    })?;
    enclave.vitals.start_afresh();
    enclave.note_booted(layers);
    let _ = enclave.tidy_snapshots(store);
    Ok(())
}

fn promote(enclave: &Enclave, ledger: &mut DeployLedger, trial: Trial) {
    let Trial { candidate, snapshot, began, .. } = trial;
    let replaced = std::mem::replace(&mut ledger.current, candidate.layers);
    if candidate.is_other_release && layers::merged(&replaced).has_release() {
        let previous = Previous { release: enclave.vitals.release(), replaced: began, snapshot };
        ledger.previous = Some((replaced, previous));
    }
    conclude(enclave, ledger, candidate.id, None);
}

/// Deals with a trial that has not come to its end.
fn give_way(enclave: &Enclave, store: &Store, trial: Trial) -> Result<(), Fault> {
    *enclave.stage.lock() = Stage::GoingBack;
    let cause = Fault::interrupted(enclave.vitals.last_cause());
    let snapshot = trial.snapshot.filter(|id| enclave.has_snapshot(*id));
    let (data, set_aside) = match (snapshot, trial.candidate.data) {
        (Some(snapshot), _) if !trial.is_exposed => undo(enclave, store, snapshot)?,
        // The data has gone back for good, and the newer release must not run on it.
        (_, Some(earlier)) => {
            if !trial.is_exposed {
                enclave.revert(store, earlier)?;
            }
            return DeployLedger::insist(store, |ledger| {
                ledger.trial = None;
                let failure = Some((cause, DataAfterFailure::RolledBack));
                let verdict = DeployOutcome { deployment: trial.candidate.id, failure };
                promote(enclave, ledger, trial);
                ledger.verdict = Some(verdict);
            });
        }
        (Some(_), None) => (DataAfterFailure::Exposed, snapshot),
        (None, None) => (DataAfterFailure::Kept, None),
    };
    DeployLedger::insist(store, |ledger| {
        (ledger.trial, ledger.set_aside) = (None, set_aside);
        conclude(enclave, ledger, trial.candidate.id, Some((cause, data)));
    })
}

/// Puts the data back. Also gives the snapshot of what the trial had made of it.
fn undo(
    enclave: &Enclave,
    store: &Store,
    snapshot: u32,
) -> Result<(DataAfterFailure, Option<u32>), Fault> {
    let snapshots = enclave.require_snapshots()?;
    // After a crash in the middle of this, the first one stands.
    let set_aside = DeployLedger::read(store)?.set_aside.or_else(|| snapshots.take().ok());
    DeployLedger::insist(store, |ledger| ledger.set_aside = set_aside)?;
    if enclave.revert(store, snapshot).is_err() {
        // The trial may have filled the disk.
        let _ = set_aside.map(|id| snapshots.remove(id));
        enclave.revert(store, snapshot)?;
    }
    Ok(match set_aside.filter(|id| enclave.has_snapshot(*id)) {
        None => (DataAfterFailure::Restored, None),
        kept => (DataAfterFailure::SetAside, kept),
    })
}

fn conclude(
    enclave: &Enclave,
    ledger: &mut DeployLedger,
    deployment: u64,
    failure: Option<(Fault, DataAfterFailure)>,
) {
    if let Some((fault, _)) = &failure {
        enclave.remark(&format!("{GIVES_WAY}: {fault}"));
    }
    *enclave.stage.lock() = Stage::Stopping;
    ledger.verdict = Some(DeployOutcome { deployment, failure });
}

/// Puts all files into place, and starts none of the code.
fn lay_out(enclave: &Enclave, store: &Store, layers: &[Deployment]) -> Result<(), Fault> {
    enclave.variables.lock().clear();
    for layer in layers {
        check_pin(&enclave.identity, &layer.contents)?;
        let mut parts = layers::parts(store, layer).inspect(|batch| {
            enclave.variables.lock().extend(batch.iter().flatten().filter_map(variable));
        });
        if enclave.lowest_cpusvn().is_none() {
            enclave.image.unpack(layer.id, &mut parts)?;
            continue;
        }
        // The state may be forged, so the bytes are hashed again as they are laid out.
        let mut inventory = ContentsHasher::default();
        let mut counted = parts.map(|batch| {
            let batch = batch?;
            batch.iter().try_for_each(|part| inventory.add(part)).map(|()| batch)
        });
        enclave.image.unpack(layer.id, &mut counted)?;
        check_pin(&enclave.identity, &inventory.finish()?)?;
    }
    enclave.image.install(layers)
}

pub fn variable(part: &Part) -> Option<(String, String)> {
    match part {
        Part::Variable(name, value) => Some((name.clone(), value.clone())),
        _ => None,
    }
}

impl Enclave {
    /// Those that have run, and run still or may come back.
    pub fn proven_deployments(&self) -> Vec<u64> {
        let DeployLedger { current, previous, .. } =
            self.store().and_then(DeployLedger::read).unwrap_or_default();
        previous.into_iter().flat_map(|(layers, _)| layers).chain(current).map(|it| it.id).collect()
    }

    /// An exit then is a failed deploy, and no restart of what is deployed.
    pub(crate) fn is_on_trial(&self) -> bool {
        self.store
            .get()
            .is_some_and(|store| DeployLedger::read(store).is_ok_and(|it| it.trial.is_some()))
    }

    fn note_booted(&self, layers: Vec<Deployment>) {
        *self.deployments.lock() = layers;
        self.vitals.set_release(self.image.release());
    }

    /// Comes before a workload first deals with the outside. A trial's data then stays, whatever
    /// becomes of it, since somebody may act on what they have seen.
    pub fn note_contact(&self) {
        let Ok(store) = self.store() else { return };
        if DeployLedger::read(store).is_ok_and(|it| it.trial.is_some_and(|it| !it.is_exposed)) {
            // It has just been read.
            let _ = DeployLedger::insist(store, |it| {
                it.trial.iter_mut().for_each(|it| it.is_exposed = true)
            });
        }
    }
}
