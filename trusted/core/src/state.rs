//! How far the enclave has come: from a locked store, over a running workload, to its end.

use std::sync::OnceLock;
use std::time::Duration;

use donjon_protocol::control::Phase;
use donjon_protocol::fault::Fault;
use donjon_store::{Sealed, Store};
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};

use crate::history::{STEADY, WorkloadHistory};
use crate::host::HostCalls;

#[derive(Clone, Default)]
pub enum CoreState {
    Empty,
    Locked {
        sealed: Sealed,
        reason: Fault,
    },
    Broken(Fault),
    #[default]
    Booting,
    Running,
    /// The workload in the sandbox is ending or has ended, and will boot again.
    Restarting,
    /// The core runs without its workload.
    Stopped,
}

pub struct StateTracker {
    host: &'static HostCalls,
    pub(crate) history: &'static WorkloadHistory,
    store: &'static OnceLock<Store>,
    /// Whether the core serves its owner without booting the workload.
    pub(crate) is_core_alone: bool,
    progress: Mutex<BootProgress>,
    changed: Condvar,
    /// Held while a change is reported to the host and made.
    changing: Mutex<()>,
    /// Shared by the requests that are on their way to the workload of one boot.
    dispatching: RwLock<()>,
    /// Why `/data` could not be opened. No deploy or restart mends that.
    data_failure: OnceLock<Fault>,
    /// Set once an exit has been asked for, to the phase that follows the exit.
    ending: OnceLock<Phase>,
    /// Set once the enclave aborts, so that a client that comes back waits for the next enclave.
    aborting: OnceLock<()>,
}

#[derive(Default)]
struct BootProgress {
    state: CoreState,
    boots: u64,
    /// The last boot during which the workload ended, and why it did.
    failure: Option<(u64, Fault)>,
}

impl StateTracker {
    pub(crate) fn new(
        host: &'static HostCalls,
        history: &'static WorkloadHistory,
        store: &'static OnceLock<Store>,
        is_core_alone: bool,
    ) -> Self {
        let (progress, changed, changing, dispatching) = Default::default();
        let (data_failure, ending, aborting) = Default::default();
        Self {
            host,
            history,
            store,
            is_core_alone,
            progress,
            changed,
            changing,
            dispatching,
            data_failure,
            ending,
            aborting,
        }
    }

    pub(crate) fn current(&self) -> CoreState {
        self.progress.lock().state.clone()
    }

    pub(crate) fn boot_number(&self) -> u64 {
        self.progress.lock().boots
    }

    /// The sealed store, or why it is not open.
    pub fn store(&self) -> Result<&'static Store, Fault> {
        self.store.get().ok_or_else(|| match self.current() {
            CoreState::Broken(fault) => fault,
            CoreState::Locked { reason, .. } => Fault::failed(format!(
                "the enclave is locked: {reason}; its owner opens it with `donjon unlock`"
            )),
            _ => Fault::failed("the enclave has no sealed state until its owner has connected"),
        })
    }

    pub(crate) fn open_store(&self) -> Option<&'static Store> {
        self.store.get()
    }

    pub(crate) fn set_store(&self, store: Store) -> &'static Store {
        self.store.get_or_init(|| store)
    }

    pub(crate) fn set_data_failure(&self, fault: &Fault) -> &Fault {
        self.data_failure.get_or_init(|| fault.clone())
    }

    pub(crate) fn require_data(&self) -> Result<(), Fault> {
        self.data_failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn require_workload(&self) -> Result<(), Fault> {
        if self.is_core_alone { Err(stopped()) } else { self.require_data() }
    }

    /// Fails if a restart or an exit has interrupted the boot.
    pub(crate) fn require_booting(&self) -> Result<(), Fault> {
        match self.current() {
            CoreState::Booting => Ok(()),
            _ => Err(Fault::interrupted("the deploy was cut short")),
        }
    }

    /// Returns false if an exit has been asked for already.
    pub(crate) fn begin_ending(&self, then: Phase) -> bool {
        self.ending.set(then).is_ok()
    }

    pub(crate) fn ending(&self) -> Option<Phase> {
        self.ending.get().copied()
    }

    pub(crate) fn begin_aborting(&self) {
        self.aborting.get_or_init(|| ());
    }

    pub(crate) fn is_aborting(&self) -> bool {
        self.aborting.get().is_some()
    }

    fn change(&self, change: impl FnOnce(&mut BootProgress) -> Option<CoreState>) {
        let _one_at_a_time = self.changing.lock();
        let Some(state) = change(&mut self.progress.lock()) else { return };
        // The host hears first, so that `ps` agrees with what a client has been told.
        self.host.report_phase(match state {
            _ if self.is_core_alone => Phase::Stopped,
            CoreState::Stopped => Phase::Stopped,
            CoreState::Booting | CoreState::Restarting | CoreState::Running
                if self.history.is_crash_looping() =>
            {
                Phase::CrashLoop
            }
            CoreState::Empty => Phase::Empty,
            CoreState::Booting | CoreState::Restarting => Phase::Starting,
            CoreState::Locked { .. } => Phase::Locked,
            CoreState::Broken(_) => Phase::Damaged,
            CoreState::Running => Phase::Running,
        });
        self.progress.lock().state = state;
        self.changed.notify_all();
    }

    pub(crate) fn enter(&self, state: CoreState) {
        self.change(|progress| {
            progress.boots += u64::from(matches!(state, CoreState::Booting));
            Some(state)
        });
    }

    /// Tells the host the phase again, because a crash loop may have begun or ended.
    pub(crate) fn report_again(&self) {
        self.change(|progress| self.ending().is_none().then(|| progress.state.clone()));
    }

    /// Leaves the state `Booting`, unless the workload has ended meanwhile.
    pub(crate) fn finish_boot(&'static self, booted: Result<(), Fault>) {
        if booted.is_ok() {
            self.history.note_up();
            if self.history.is_crash_looping() {
                // If there is no thread for this, `ps` goes on showing a crash loop, and no more.
                let _ = crate::spawn("donjon-steady", move || {
                    std::thread::sleep(STEADY);
                    self.report_again();
                });
            }
        }
        self.change(|progress| {
            let state = booted.map_or_else(CoreState::Broken, |()| CoreState::Running);
            matches!(progress.state, CoreState::Booting).then_some(state)
        });
    }

    /// Makes new requests wait for the next boot. With a `failure`, the requests that are waiting
    /// for the current boot fail.
    ///
    /// The sandbox calls this before any caller learns that the workload has ended, so that the
    /// caller's next request waits for the restart.
    pub fn begin_restart(&self, failure: Option<&Fault>) {
        self.change(|progress| {
            if let (CoreState::Booting, Some(why)) = (&progress.state, failure) {
                progress.failure = Some((progress.boots, why.clone()));
            }
            Some(CoreState::Restarting)
        });
    }

    /// Fails at once while the store is not open.
    pub fn wait_until_booted(&self) -> Result<(), Fault> {
        self.store()?;
        self.wait_for_boot()
    }

    /// It waits in the states `Empty` and `Locked` too. The store opens a moment before the boot
    /// begins, and the host can stretch that moment.
    fn wait_for_boot(&self) -> Result<(), Fault> {
        let mut progress = self.progress.lock();
        let failed_before = progress.failure.as_ref().map(|(boot, _)| *boot);
        loop {
            match (&progress.state, &progress.failure) {
                (CoreState::Running, _) => return Ok(()),
                (CoreState::Broken(fault), _) => return Err(fault.clone()),
                (CoreState::Stopped, _) => return Err(stopped()),
                (_, Some((boot, why))) if Some(*boot) != failed_before => {
                    return Err(Fault::interrupted(&why.message));
                }
                _ => self.changed.wait(&mut progress),
            }
        }
    }

    /// No other boot begins while the guard lives. So a slow request cannot reach a workload that
    /// is half booted, or that has other code than its receipt names.
    pub(crate) fn hold_boot(&self) -> Result<RwLockReadGuard<'_, ()>, Fault> {
        loop {
            self.wait_until_booted()?;
            let guard = self.dispatching.read();
            if matches!(self.progress.lock().state, CoreState::Running) {
                return Ok(guard);
            }
        }
    }

    /// Returns when the requests that were meant for the ended workload have failed.
    pub(crate) fn wait_out_requests(&self) {
        drop(self.dispatching.write());
    }

    /// Returns when the workload is down, or has stayed up long enough to end its crash loop.
    pub(crate) fn await_crash(&self) {
        let mut progress = self.progress.lock();
        while matches!(progress.state, CoreState::Booting | CoreState::Running)
            && self.history.is_crash_looping()
        {
            self.changed.wait_for(&mut progress, Duration::from_secs(1));
        }
    }
}

fn stopped() -> Fault {
    Fault::failed(
        "the enclave is stopped; its owner resumes it with `donjon start KIND --name NAME`",
    )
}

#[cfg(test)]
mod tests {
    use donjon_protocol::identity::Kind;

    use super::*;
    use crate::testing::{FakeLauncher, identity};

    #[test]
    fn a_request_waits_out_every_state_before_the_boot_has_ended() {
        let launcher = FakeLauncher::start();
        let tracker = launcher.core(identity(Kind::Keys)).state;
        std::thread::scope(|scope| {
            let request = scope.spawn(|| tracker.wait_for_boot());
            for state in [CoreState::Empty, CoreState::Booting, CoreState::Restarting] {
                tracker.enter(state);
                // This is true only if the request is waiting.
                while !tracker.changed.notify_one() {
                    assert!(!request.is_finished());
                }
            }
            tracker.enter(CoreState::Broken(Fault::state("damaged")));
            assert_eq!(request.join().unwrap(), Err(Fault::state("damaged")));
        });
        tracker.enter(CoreState::Running);
        assert_eq!(tracker.wait_for_boot(), Ok(()));
    }
}
