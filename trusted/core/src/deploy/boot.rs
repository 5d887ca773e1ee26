//! Brings the deployments up. A new one is on trial, and gives way to the old if it fails.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use donjon_protocol::control::Traffic;
use donjon_protocol::deploy::{DataAfterFailure, GIVES_WAY, Previous, Stage, Verdict};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::workload::{Inventory, Part};

use super::layers;
use super::ledger::{Candidate, Ledger, Trial};
use super::upload::check_pin;
use crate::progress::State;
use crate::store::Store;
use crate::{Deployment, Enclave, logs};

/// How long a new release may take to boot before it gives way to the one before.
const BOOT_LIMIT: Duration = Duration::from_secs(120);
/// How long its `-s` and `-eval` code is waited for. Some of that never returns, by design.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// How long it must then stay up.
const PROBATION: Duration = Duration::from_secs(2);

/// What one boot brings up.
pub enum Boot {
    Trial(Candidate),
    Resume(Vec<Deployment>),
}

impl Boot {
    /// No workload is running. After a failure none may be started, and this is to be repeated.
    pub fn plan(enclave: &Enclave, store: &Store) -> Result<Self, Fault> {
        if let Some(trial) = Ledger::read(store)?.trial {
            give_way(enclave, store, &trial)?;
        }
        let Ledger { current, next, .. } = Ledger::read(store)?;
        let boot = match next {
            None => Self::Resume(current),
            Some(candidate) => match begin_trial(enclave, store, &candidate) {
                Ok(()) => Self::Trial(candidate),
                Err(fault) => {
                    let mut ledger = Ledger::read(store)?;
                    ledger.next = None;
                    conclude(
                        enclave,
                        &mut ledger,
                        candidate.id,
                        Some((fault, DataAfterFailure::Restored)),
                    );
                    ledger.amend(store);
                    Self::Resume(current)
                }
            },
        };
        // The next boot tries again.
        let _ = enclave.tidy_snapshots(store);
        Ok(boot)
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
                let adopted = tried.and_then(|()| adopt(enclave, store, candidate));
                adopted.inspect_err(|fault| enclave.kill_workload(fault.clone()))
            }
        }
    }
}

fn begin_trial(enclave: &Enclave, store: &Store, candidate: &Candidate) -> Result<(), Fault> {
    if candidate.data.is_some_and(|id| !enclave.has_snapshot(id)) {
        return Err(Fault::missing("the earlier data has made way on a full disk"));
    }
    let (snapshot, began) = (enclave.take_snapshot(store)?, logs::now());
    Ledger::edit(store, |ledger, _| {
        let candidate = candidate.clone();
        ledger.trial = Some(Trial { candidate, snapshot, began, is_exposed: false });
        (ledger.next, ledger.set_aside) = (None, None);
        Ok(())
    })
}

fn try_out(enclave: &'static Enclave, store: &Store, candidate: &Candidate) -> Result<(), Fault> {
    let Candidate { layers, plan, data, .. } = candidate;
    *enclave.stage.lock() = Stage::Booting;
    enclave.route(Traffic::Held);
    data.map_or(Ok(()), |id| enclave.revert(store, id))?;
    lay_out(enclave, store, layers)?;
    if let Some(command) = &plan.before {
        *enclave.stage.lock() = Stage::Before;
        enclave.run_before(command)?;
        *enclave.stage.lock() = Stage::Booting;
    }

    let (booting, booted) = mpsc::channel::<()>();
    crate::spawn("donjon-trial", move || {
        if booted.recv_timeout(BOOT_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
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
    while since.elapsed() < PROBATION && matches!(enclave.state(), State::Booting) {
        std::thread::sleep(Duration::from_millis(20));
    }
    enclave.image.prove(Duration::ZERO, None)
}

fn adopt(enclave: &Enclave, store: &Store, candidate: Candidate) -> Result<(), Fault> {
    let release = enclave.vitals.release();
    // What `--before` and the boot have written must not be lost while the deploy stands.
    enclave.image.sandbox().map_or(Ok(()), |sandbox| sandbox.sync())?;
    Ledger::edit(store, |ledger, _| {
        let (Some(trial), None) = (ledger.trial.take(), &ledger.next) else {
            return Err(Fault::interrupted("another deploy has taken its place"));
        };
        let replaced = std::mem::replace(&mut ledger.current, candidate.layers.clone());
        if candidate.is_other_release && layers::merged(&replaced).has_release() {
            let previous = Previous { release, replaced: trial.began, snapshot: trial.snapshot };
            ledger.previous = Some((replaced, previous));
        }
        conclude(enclave, ledger, candidate.id, None);
        Ok(())
    })?;
    enclave.vitals.start_afresh();
    enclave.note_booted(candidate.layers);
    let _ = enclave.tidy_snapshots(store);
    Ok(())
}

fn give_way(enclave: &Enclave, store: &Store, trial: &Trial) -> Result<(), Fault> {
    *enclave.stage.lock() = Stage::GoingBack;
    let cause = Fault::interrupted(enclave.vitals.last_cause());
    let end = |ledger: &mut Ledger, data| {
        ledger.trial = None;
        conclude(enclave, ledger, trial.candidate.id, Some((cause.clone(), data)));
    };
    let snapshot = trial.snapshot.filter(|id| enclave.has_snapshot(*id));
    let Some(snapshot) = snapshot.filter(|_| !trial.is_exposed) else {
        let mut ledger = Ledger::read(store)?;
        end(
            &mut ledger,
            if snapshot.is_some() { DataAfterFailure::Exposed } else { DataAfterFailure::Kept },
        );
        // If this cannot be written, the next boot comes to the same conclusion.
        ledger.amend(store);
        let _ = Ledger::edit(store, |_, _| Ok(()));
        return Ok(());
    };
    // After a crash in the middle of this, the first one stands.
    let set_aside = match Ledger::read(store)?.set_aside {
        None => enclave.take_snapshot(store).ok().flatten(),
        earlier => earlier,
    };
    Ledger::edit(store, |ledger, _| {
        ledger.set_aside = set_aside;
        Ok(())
    })?;
    enclave.revert(store, snapshot)?;
    let data = match set_aside.is_some_and(|id| enclave.has_snapshot(id)) {
        true => DataAfterFailure::SetAside,
        false => DataAfterFailure::Restored,
    };
    // Unless this is sealed, a later boot would undo what the old workload is about to write.
    Ledger::edit(store, |ledger, _| {
        end(ledger, data);
        Ok(())
    })
}

fn conclude(
    enclave: &Enclave,
    ledger: &mut Ledger,
    deployment: u64,
    failure: Option<(Fault, DataAfterFailure)>,
) {
    if let Some((fault, _)) = &failure {
        enclave.remark(&format!("{GIVES_WAY}: {fault}"));
    }
    *enclave.stage.lock() = Stage::Stopping;
    ledger.verdict = Some(Verdict { deployment, failure });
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
        let mut inventory = Inventory::default();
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
    /// Those that run, are on trial, or may come back.
    pub fn kept_deployments(&self) -> Vec<u64> {
        let ledger = self.store().and_then(Ledger::read).unwrap_or_default();
        ledger.layers().map(|it| it.id).collect()
    }

    fn note_booted(&self, layers: Vec<Deployment>) {
        *self.deployments.lock() = layers;
        self.vitals.set_release(self.image.release());
    }

    /// Comes before a workload first deals with the outside. A trial's data then stays, whatever
    /// becomes of it, since somebody may act on what they have seen.
    pub fn note_contact(&self) {
        let Ok(store) = self.store() else { return };
        let is_news = |ledger: &Ledger| ledger.trial.as_ref().is_some_and(|it| !it.is_exposed);
        if !Ledger::read(store).is_ok_and(|it| is_news(&it)) {
            return;
        }
        let expose =
            |ledger: &mut Ledger| ledger.trial.iter_mut().for_each(|it| it.is_exposed = true);
        if Ledger::edit(store, |ledger, _| {
            expose(ledger);
            Ok(())
        })
        .is_err()
            && let Ok(mut ledger) = Ledger::read(store)
        {
            expose(&mut ledger);
            ledger.amend(store);
        }
    }
}
