//! Brings the deployments up. A new one is on trial, and gives way to the old if it fails.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use donjon_protocol::control::Traffic;
use donjon_protocol::deploy::{
    Check, DataAfterFailure, DeployOutcome, Plan, Previous, Stage, TRIAL_FAILED,
};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Platform;
use donjon_protocol::workload::ContentsHasher;
use donjon_store::Store;
use parking_lot::Mutex;

use crate::common::CommonParts;
use crate::data::DataFolder;
use crate::deploy::{DataSnapshots, DeployLedger, Deployed, Proposal, Trial, layers};
use crate::evidence::Attester;
use crate::image::Deployment;
use crate::output_log::now;
use crate::programs::OwnerPrograms;
use crate::shutdown::ShutdownControl;
use crate::state::CoreState;
use crate::traffic::TrafficControl;
use crate::upload::check_pin;

/// How long a new release may take to boot before it gives way to the one before.
const BOOT_LIMIT: Duration = Duration::from_secs(120);
/// A VM may be emulated, and then takes some 25 times as long.
const BOOT_LIMIT_IN_VM: Duration = Duration::from_secs(300);
/// How long visitors are held during a boot. A release that takes longer may be waiting for a
/// visitor, so they are then let in, unless the deploy has a check.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// How long the release's `-s` and `-eval` code is waited for. Some of it never returns, by design.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the release must stay up after it has started.
const PROBATION: Duration = Duration::from_secs(2);

pub fn boot_limit(platform: Platform) -> Duration {
    if platform.capabilities().boots_kernel { BOOT_LIMIT_IN_VM } else { BOOT_LIMIT }
}

/// Why a deploy has failed, and what has become of the data.
type DeployFailure = (Fault, DataAfterFailure);

/// What one boot brings up.
pub enum BootPlan {
    Trial(Proposal),
    Resume(Vec<Deployment>),
}

pub struct Booter {
    common: CommonParts,
    attester: &'static Attester,
    data: &'static DataFolder,
    deployed: &'static Deployed,
    snapshots: &'static DataSnapshots,
    programs: &'static OwnerPrograms,
    shutdown: &'static ShutdownControl,
    pub traffic: TrafficControl,
    /// How far the deploy has come, if one is under way.
    stage: Mutex<Stage>,
    /// Why the last boot could not even begin.
    obstacle: Mutex<Option<Fault>>,
}

impl Booter {
    pub fn new(
        common: CommonParts,
        attester: &'static Attester,
        data: &'static DataFolder,
        deployed: &'static Deployed,
        snapshots: &'static DataSnapshots,
        programs: &'static OwnerPrograms,
        shutdown: &'static ShutdownControl,
    ) -> Self {
        Self {
            common,
            attester,
            data,
            deployed,
            snapshots,
            programs,
            shutdown,
            traffic: TrafficControl::new(common.host, common.image.sandbox.is_some()),
            stage: Stage::Stopping.into(),
            obstacle: Mutex::default(),
        }
    }

    pub fn stage(&self) -> Stage {
        *self.stage.lock()
    }

    pub fn obstacle(&self) -> Option<Fault> {
        self.obstacle.lock().clone()
    }

    /// Comes before the first boot. If it fails, this core boots nothing.
    pub fn open_data(&self, store: &'static Store) -> Result<(), Fault> {
        self.data.open(store).inspect_err(|fault| {
            *self.obstacle.lock() = Some(self.common.state.set_data_failure(fault).clone());
        })
    }

    /// Decides what the next boot brings up. No workload may be running. If this fails, no workload
    /// may be started until a later call succeeds.
    pub fn plan(&self, store: &Store) -> Result<BootPlan, Fault> {
        let planned = self.choose(store);
        *self.obstacle.lock() = planned.as_ref().err().cloned();
        // The next boot tries again.
        let _ = self.snapshots.tidy(store);
        planned
    }

    /// For the start of a core that outlives its workloads. If an earlier core has left a deploy
    /// untried, that core was stopped or killed, and the owner has been told that the deploy
    /// failed.
    pub fn give_up_untried(&self, store: &Store) -> Result<(), Fault> {
        let Some(next) = DeployLedger::read(store)?.next.filter(|it| !it.is_staged) else {
            return Ok(());
        };
        self.give_up(store, &next, Fault::interrupted("the enclave ended before it was tried"))
    }

    fn choose(&self, store: &Store) -> Result<BootPlan, Fault> {
        if let Some(trial) = DeployLedger::read(store)?.trial {
            self.give_way(store, trial)?;
        }
        let DeployLedger { current, next, .. } = DeployLedger::read(store)?;
        let Some(proposal) = next else { return Ok(BootPlan::Resume(current)) };
        match self.begin_trial(store, &proposal) {
            Ok(()) => Ok(BootPlan::Trial(proposal)),
            Err(fault) => self.give_up(store, &proposal, fault).map(|()| BootPlan::Resume(current)),
        }
    }

    /// Ends a deploy whose trial has not begun.
    fn give_up(&self, store: &Store, proposal: &Proposal, cause: Fault) -> Result<(), Fault> {
        DeployLedger::force_edit(store, |ledger| {
            ledger.next = None;
            self.reject(ledger, proposal.id, (cause, DataAfterFailure::Restored));
        })
    }

    pub fn carry_out(&'static self, plan: BootPlan, store: &Store) -> Result<(), Fault> {
        match plan {
            BootPlan::Resume(layers) => {
                self.traffic.resume();
                self.data.during_boot(true, || {
                    self.lay_out(store, &layers)?;
                    self.common.image.lifecycle.boot(&layers)
                })?;
                self.note_booted(layers);
                Ok(())
            }
            BootPlan::Trial(proposal) => {
                let tried = self.data.during_boot(false, || self.try_out(store, &proposal));
                let adopted = tried.and_then(|()| self.adopt(store, proposal.layers));
                adopted.inspect_err(|fault| self.shutdown.kill_workload(fault.clone()))
            }
        }
    }

    fn begin_trial(&self, store: &Store, proposal: &Proposal) -> Result<(), Fault> {
        if proposal.data.is_some_and(|id| !self.snapshots.has(id)) {
            return Err(Fault::missing("the earlier data has made way on a full disk"));
        }
        let (snapshot, began) = (self.snapshots.take(store)?, now());
        DeployLedger::edit(store, |ledger, _| {
            let proposal = proposal.clone();
            ledger.trial = Some(Trial { proposal, snapshot, began, is_exposed: false });
            // If this deploy has cut an exposed trial short, the owner has yet to see the data from
            // before that trial, so its snapshot stays.
            let failure = ledger.verdict.as_ref().and_then(|it| it.failure.as_ref());
            let follows_exposed = matches!(failure, Some((_, DataAfterFailure::Exposed)));
            (ledger.next, ledger.set_aside) = (None, ledger.set_aside.filter(|_| follows_exposed));
            Ok(())
        })
    }

    fn try_out(&'static self, store: &Store, proposal: &Proposal) -> Result<(), Fault> {
        let CommonParts { identity, image, state, .. } = self.common;
        let Proposal { layers, plan, data, .. } = proposal;
        // The deploy has checked this too, but a pinned enclave's state may be forged.
        if identity.pin.is_some() && (*plan != Plan::default() || data.is_some()) {
            return Err(Fault::refused("a pinned enclave takes no --before, --check or rollback"));
        }
        *self.stage.lock() = Stage::Booting;
        self.traffic.route(Traffic::Held);
        data.map_or(Ok(()), |id| self.snapshots.revert(store, id))?;
        self.lay_out(store, layers)?;
        if let Some(command) = &plan.before {
            *self.stage.lock() = Stage::Before;
            self.programs.run_before(command)?;
            *self.stage.lock() = Stage::Booting;
        }

        let ((booting, booted), has_check) = (mpsc::channel::<()>(), plan.check.is_some());
        let limit = boot_limit(identity.platform);
        crate::spawn("donjon-trial", move || {
            let outlasts = |time| booted.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
            if outlasts(LONGEST_HOLD) && !has_check {
                self.traffic.resume();
            }
            if outlasts(limit - LONGEST_HOLD) {
                let why = format!("the release did not boot within {limit:?}");
                self.shutdown.kill_workload(Fault::interrupted(why));
            }
        })?;
        image.lifecycle.boot(layers)?;
        self.prove(START_TIMEOUT, plan.check.as_ref())?;
        drop(booting);
        if !identity.kind.runs_releases() {
            return Ok(());
        }
        self.traffic.route(Traffic::Watched);
        let since = Instant::now();
        while since.elapsed() < PROBATION && matches!(state.current(), CoreState::Booting) {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.prove(Duration::ZERO, None)?;
        state.require_booting()
    }

    fn prove(&self, timeout: Duration, check: Option<&Check>) -> Result<(), Fault> {
        self.common.image.releases.map_or(Ok(()), |it| it.prove(timeout, check))
    }

    /// Ends a trial that has succeeded.
    fn adopt(&self, store: &Store, layers: Vec<Deployment>) -> Result<(), Fault> {
        // Once the deploy counts as done, what `--before` and the boot wrote must not be lost.
        self.common.image.sandbox.map_or(Ok(()), |sandbox| sandbox.sync())?;
        DeployLedger::edit(store, |ledger, _| match (ledger.trial.take(), &ledger.next) {
            (Some(trial), None) => {
                self.promote(ledger, trial, None);
                Ok(())
            }
            _ => Err(Fault::interrupted("another deploy has taken its place")),
        })?;
        self.common.state.history.reset_counts();
        self.note_booted(layers);
        let _ = self.snapshots.tidy(store);
        Ok(())
    }

    /// Makes the trial's deployments the current ones. Only a rollback with data is promoted in
    /// spite of a `failure`.
    fn promote(&self, ledger: &mut DeployLedger, trial: Trial, failure: Option<DeployFailure>) {
        let Trial { proposal, snapshot, began, .. } = trial;
        let replaced = std::mem::replace(&mut ledger.current, proposal.layers);
        if proposal.is_other_release && layers::merged(&replaced).has_release() {
            let release = self.common.state.history.release();
            ledger.previous = Some((replaced, Previous { release, replaced: began, snapshot }));
        }
        self.conclude(ledger, proposal.id, failure);
    }

    /// Ends a trial that has failed or was interrupted.
    fn give_way(&self, store: &Store, trial: Trial) -> Result<(), Fault> {
        *self.stage.lock() = Stage::GoingBack;
        let cause = Fault::interrupted(self.common.state.history.last_cause());
        let snapshot = trial.snapshot.filter(|id| self.snapshots.has(*id));
        let (data, set_aside) = match (snapshot, trial.proposal.data) {
            (Some(snapshot), _) if !trial.is_exposed => self.undo(store, snapshot)?,
            // The data has been rolled back for good, and the newer release must not run on it.
            (_, Some(earlier)) => {
                if !trial.is_exposed {
                    self.snapshots.revert(store, earlier)?;
                }
                return DeployLedger::force_edit(store, |ledger| {
                    ledger.trial = None;
                    self.promote(ledger, trial, Some((cause, DataAfterFailure::RolledBack)));
                });
            }
            (Some(_), None) => (DataAfterFailure::Exposed, snapshot),
            (None, None) => (DataAfterFailure::Kept, None),
        };
        DeployLedger::force_edit(store, |ledger| {
            (ledger.trial, ledger.set_aside) = (None, set_aside);
            self.reject(ledger, trial.proposal.id, (cause, data));
        })
    }

    /// Puts the data back. Also returns the snapshot of the data as the trial left it, if one is
    /// kept.
    fn undo(&self, store: &Store, snapshot: u32) -> Result<(DataAfterFailure, Option<u32>), Fault> {
        let folder = self.snapshots.require_folder()?;
        // If an earlier attempt crashed half way, its snapshot is the one that has the trial's
        // data.
        let set_aside = DeployLedger::read(store)?.set_aside.or_else(|| folder.take().ok());
        DeployLedger::force_edit(store, |ledger| ledger.set_aside = set_aside)?;
        if self.snapshots.revert(store, snapshot).is_err() {
            // The trial may have filled the disk.
            let _ = set_aside.map(|id| folder.remove(id));
            self.snapshots.revert(store, snapshot)?;
        }
        Ok(match set_aside.filter(|id| self.snapshots.has(*id)) {
            None => (DataAfterFailure::Restored, None),
            kept => (DataAfterFailure::SetAside, kept),
        })
    }

    /// Records that a deploy has failed, and that the earlier deployments stay.
    fn reject(&self, ledger: &mut DeployLedger, deployment: u64, failure: DeployFailure) {
        self.common.logs.remark(&format!("{TRIAL_FAILED}: {}", failure.0));
        self.conclude(ledger, deployment, Some(failure));
    }

    fn conclude(&self, ledger: &mut DeployLedger, deployment: u64, failure: Option<DeployFailure>) {
        *self.stage.lock() = Stage::Stopping;
        ledger.verdict = Some(DeployOutcome { deployment, failure });
    }

    /// Puts all files into place, and starts none of the code.
    fn lay_out(&self, store: &Store, layers: &[Deployment]) -> Result<(), Fault> {
        let (CommonParts { identity, image, .. }, variables) =
            (self.common, &self.deployed.variables);
        variables.lock().clear();
        for layer in layers {
            check_pin(identity, &layer.contents)?;
            let mut parts = layers::parts(store, layer).inspect(|batch| {
                variables.lock().extend(batch.iter().flatten().filter_map(layers::variable));
            });
            if self.attester.lowest_cpusvn().is_none() {
                image.loader()?.unpack(layer.id, &mut parts)?;
                continue;
            }
            // The state may be forged, so the bytes are hashed again as they are laid out.
            let mut hasher = ContentsHasher::default();
            let mut hashed = parts.map(|batch| {
                let batch = batch?;
                batch.iter().try_for_each(|part| hasher.add(part)).map(|()| batch)
            });
            image.loader()?.unpack(layer.id, &mut hashed)?;
            check_pin(identity, &hasher.finish()?)?;
        }
        image.releases.map_or(Ok(()), |it| it.install(layers))
    }

    fn note_booted(&self, layers: Vec<Deployment>) {
        self.deployed.set_running(layers);
        self.common.state.history.set_release(self.common.image.running_release());
    }
}
