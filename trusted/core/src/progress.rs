//! How far a named enclave has come: from a locked store to a running workload.

use std::time::Duration;

use donjon_protocol::control::{Ask, Phase};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Status;
use donjon_protocol::state::Mark;
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};

use crate::Enclave;
use donjon_store::{Sealed, Store};

#[derive(Clone, Default)]
pub enum CoreState {
    Empty,
    Locked {
        sealed: Sealed,
        reason: &'static str,
    },
    Broken(Fault),
    #[default]
    Booting,
    Running,
    /// The workload in the sandbox is ending or has ended, and will boot again.
    Restarting,
    /// The core runs alone.
    Stopped,
}

#[derive(Default)]
pub struct Progress {
    standing: Mutex<Standing>,
    changed: Condvar,
    changing: Mutex<()>,
    /// Shared by the requests that are on their way to the workload of one boot.
    dispatching: RwLock<()>,
}

#[derive(Default)]
struct Standing {
    state: CoreState,
    boots: u64,
    /// The last boot that the workload did not live through, and why.
    failure: Option<(u64, Fault)>,
}

impl Progress {
    fn set(&self, state: CoreState) {
        self.standing.lock().state = state;
        self.changed.notify_all();
    }

    /// It waits in every other state too: the store opens a moment before the boot begins, and the
    /// host can stretch that moment.
    fn wait(&self) -> Result<(), Fault> {
        let mut standing = self.standing.lock();
        let failed_before = standing.failure.as_ref().map(|(boot, _)| *boot);
        loop {
            match (&standing.state, &standing.failure) {
                (CoreState::Running, _) => return Ok(()),
                (CoreState::Broken(fault), _) => return Err(fault.clone()),
                (CoreState::Stopped, _) => return Err(stopped()),
                (_, Some((boot, why))) if Some(*boot) != failed_before => {
                    return Err(Fault::interrupted(&why.message));
                }
                _ => self.changed.wait(&mut standing),
            }
        }
    }
}

fn stopped() -> Fault {
    Fault::failed(
        "the enclave is stopped; its owner resumes it with `donjon start KIND --name NAME`",
    )
}

impl Enclave {
    pub(crate) fn require_workload(&self) -> Result<(), Fault> {
        if self.is_core_alone { Err(stopped()) } else { self.require_data() }
    }

    pub(crate) fn require_data(&self) -> Result<(), Fault> {
        self.data_failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Tells the host that a crash loop has ended.
    pub(crate) fn report_again(&self) {
        self.change_state(|standing| self.ending.get().is_none().then(|| standing.state.clone()));
    }

    pub(crate) fn state(&self) -> CoreState {
        self.progress.standing.lock().state.clone()
    }

    pub(crate) fn boot_number(&self) -> u64 {
        self.progress.standing.lock().boots
    }

    fn change_state(&self, change: impl FnOnce(&mut Standing) -> Option<CoreState>) {
        let _one_at_a_time = self.progress.changing.lock();
        let Some(state) = change(&mut self.progress.standing.lock()) else { return };
        // The host hears first, so that `ps` agrees with what a client has been told.
        self.report(match state {
            _ if self.is_core_alone => Phase::Stopped,
            CoreState::Stopped => Phase::Stopped,
            CoreState::Booting | CoreState::Restarting | CoreState::Running
                if self.vitals.is_crash_looping() =>
            {
                Phase::CrashLoop
            }
            CoreState::Empty => Phase::Empty,
            CoreState::Booting | CoreState::Restarting => Phase::Starting,
            CoreState::Locked { .. } => Phase::Locked,
            CoreState::Broken(_) => Phase::Damaged,
            CoreState::Running => Phase::Running,
        });
        self.progress.set(state);
    }

    pub(crate) fn enter(&self, state: CoreState) {
        self.change_state(|standing| {
            standing.boots += u64::from(matches!(state, CoreState::Booting));
            Some(state)
        });
    }

    /// Ends a boot, unless the workload has ended meanwhile.
    pub(crate) fn settle(&'static self, booted: Result<(), Fault>) {
        if booted.is_ok() {
            self.note_up();
        }
        self.change_state(|standing| {
            let state = booted.map_or_else(CoreState::Broken, |()| CoreState::Running);
            matches!(standing.state, CoreState::Booting).then_some(state)
        });
    }

    /// New requests wait for the next boot. With a `failure`, those that wait for this boot fail.
    pub(crate) fn interrupt(&self, failure: Option<&Fault>) {
        self.change_state(|standing| {
            if let (CoreState::Booting, Some(why)) = (&standing.state, failure) {
                standing.failure = Some((standing.boots, why.clone()));
            }
            Some(CoreState::Restarting)
        });
    }

    pub(crate) fn report(&self, phase: Phase) {
        // Only the host's own display and restarts depend on this.
        let _ = self.host.ask(&Ask::Report(phase));
    }

    /// The sealed store, or why it is not open.
    pub fn store(&self) -> Result<&Store, Fault> {
        self.store.get().ok_or_else(|| match self.state() {
            CoreState::Broken(fault) => fault,
            CoreState::Locked { reason, .. } => Fault::failed(format!(
                "the enclave is locked: {reason}; its owner opens it with `donjon unlock`"
            )),
            _ => Fault::failed("the enclave has no sealed state until its owner has connected"),
        })
    }

    /// Fails at once while the store is not open.
    pub fn wait_until_booted(&self) -> Result<(), Fault> {
        self.store()?;
        self.progress.wait()
    }

    /// No other boot begins while the guard lives. So a slow request cannot reach a workload that
    /// is half booted, or that has other code than its receipt names.
    pub(crate) fn hold_boot(&self) -> Result<RwLockReadGuard<'_, ()>, Fault> {
        loop {
            self.wait_until_booted()?;
            let guard = self.progress.dispatching.read();
            if matches!(self.progress.standing.lock().state, CoreState::Running) {
                return Ok(guard);
            }
        }
    }

    /// Returns when the requests that were meant for the ended workload have failed.
    pub(crate) fn wait_out_requests(&self) {
        drop(self.progress.dispatching.write());
    }

    /// Returns when the workload is down, or has stayed up for so long that it is no longer looping.
    pub(crate) fn await_crash(&self) {
        let mut standing = self.progress.standing.lock();
        while matches!(standing.state, CoreState::Booting | CoreState::Running)
            && self.vitals.is_crash_looping()
        {
            self.progress.changed.wait_for(&mut standing, Duration::from_secs(1));
        }
    }

    pub(crate) fn status(&self, seen: Option<Mark>, booted: bool) -> Result<Status, Fault> {
        match self.state() {
            CoreState::Empty => return Ok(Status::Empty),
            CoreState::Locked { sealed, reason } => {
                return Ok(Status::Locked { salt: sealed.salt(), reason: reason.into() });
            }
            _ => {}
        }
        let store = self.store()?;
        seen.map_or(Ok(()), |seen| store.check(&seen))?;
        if booted {
            self.wait_until_booted()?;
        }
        if self.ending.get().is_some() || self.aborting.get().is_some() {
            return Err(Fault::interrupted("the enclave is shutting down"));
        }
        let deployments = self.deployments.lock().iter().map(|it| it.id).collect();
        let mark = store.witness();
        let failure = self.storage_failure().or(mark.clone().err());
        Ok(Status::Open { mark: mark.ok(), deployments, failure })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_waits_out_every_state_before_the_boot_has_ended() {
        let progress = Progress::default();
        std::thread::scope(|scope| {
            let request = scope.spawn(|| progress.wait());
            for state in [CoreState::Empty, CoreState::Booting, CoreState::Restarting] {
                progress.set(state);
                // This is true only if the request is waiting.
                while !progress.changed.notify_one() {
                    assert!(!request.is_finished());
                }
            }
            progress.set(CoreState::Broken(Fault::state("damaged")));
            assert_eq!(request.join().unwrap(), Err(Fault::state("damaged")));
        });
        progress.set(CoreState::Running);
        assert_eq!(progress.wait(), Ok(()));
    }
}
