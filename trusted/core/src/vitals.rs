//! How a named enclave's workload has fared: its release, its exits, and whether it keeps crashing.
//!
//! This is sealed, because on some platforms the core ends with its workload.

use std::time::{Duration, Instant};

use donjon_protocol::deploy::{Exit, Release, Report};
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::progress::CoreState;
use crate::{Enclave, logs};
use donjon_store::Store;

const NAME: &str = "vitals";
/// A workload that has been up for so long has not crashed "at once".
pub const STEADY: Duration = Duration::from_secs(10);
/// So many early crashes in a row are a loop.
const LOOP: u32 = 3;
const KILLED: &str = "the enclave was killed, or its host went down";

#[derive(Clone, Default, Encode, Decode)]
struct History {
    /// A boot that finds this set knows that the one before was killed.
    #[n(0)]
    is_running: bool,
    #[n(1)]
    restarts: u64,
    #[n(2)]
    early_crashes: u32,
    #[n(3)]
    last_exit: Option<Exit>,
    #[n(4)]
    release: Option<Release>,
}

#[derive(Default)]
pub struct Vitals {
    history: Mutex<History>,
    up_since: Mutex<Option<Instant>>,
}

impl Vitals {
    pub fn release(&self) -> Option<Release> {
        self.history.lock().release.clone()
    }

    pub fn set_release(&self, release: Option<Release>) {
        self.history.lock().release = release;
    }

    pub fn last_cause(&self) -> String {
        self.history.lock().last_exit.as_ref().map_or(KILLED.into(), |it| it.cause.clone())
    }

    /// A new deployment answers for none of the crashes of the old.
    pub fn start_afresh(&self) {
        let history = &mut *self.history.lock();
        (history.restarts, history.early_crashes) = (0, 0);
    }

    pub fn is_steady(&self) -> bool {
        self.up_since.lock().is_some_and(|since| since.elapsed() >= STEADY)
    }

    pub fn is_crash_looping(&self) -> bool {
        self.history.lock().early_crashes >= LOOP && !self.is_steady()
    }
}

impl Enclave {
    pub(crate) fn restore_vitals(&self, store: &Store) -> Result<(), Fault> {
        let mut history: History = store.value(NAME)?;
        if std::mem::replace(&mut history.is_running, !self.is_core_alone) {
            self.remark(KILLED);
            history.restarts += 1;
            history.last_exit = Some(Exit { time: logs::now(), cause: KILLED.into() });
        }
        store.amend(NAME, &history);
        *self.vitals.history.lock() = history;
        Ok(())
    }

    pub(crate) fn note_up(&'static self) {
        *self.vitals.up_since.lock() = Some(Instant::now());
        self.save_vitals(false);
        if self.vitals.is_crash_looping() {
            // Without the thread, only `ps` goes on saying so.
            let _ = crate::spawn("donjon-steady", move || {
                std::thread::sleep(STEADY);
                self.report_again();
            });
        }
    }

    /// Records the end of the workload, in the log too. `is_last` if the core ends with it.
    pub(crate) fn note_exit(&self, cause: &str, was_asked: bool, is_last: bool) {
        let is_early = self.identity.kind.runs_code() && !self.vitals.is_steady();
        *self.vitals.up_since.lock() = None;
        self.remark(cause);
        {
            let history = &mut *self.vitals.history.lock();
            history.is_running = !is_last;
            history.restarts += u64::from(!was_asked);
            history.early_crashes =
                if is_early && !was_asked { history.early_crashes.saturating_add(1) } else { 0 };
            history.last_exit =
                Some(Exit { time: logs::now(), cause: cause.chars().take(500).collect() });
        }
        self.save_vitals(is_last);
    }

    fn save_vitals(&self, at_once: bool) {
        let Some(store) = self.store.get() else { return };
        let history = self.vitals.history.lock().clone();
        store.amend(NAME, &history);
        // If the host does not take it, the next boot takes this end for a kill.
        let _ = at_once.then(|| store.commit(|_| Ok(())));
    }

    pub(crate) fn report_vitals(&self) -> Report {
        // A hot upgrade changes the version.
        if let Some(release) =
            matches!(self.state(), CoreState::Running).then(|| self.image.release()).flatten()
        {
            self.vitals.set_release(Some(release));
        }
        let History { restarts, last_exit, release, .. } = self.vitals.history.lock().clone();
        let uptime = self.vitals.up_since.lock().map(|since| since.elapsed());
        let is_crash_looping = self.vitals.is_crash_looping();
        Report { release, uptime, restarts, last_exit, is_crash_looping, ..Report::default() }
    }
}
