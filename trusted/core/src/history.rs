//! How a named enclave's workload has fared: its release, its exits, and whether it keeps crashing.
//!
//! This is sealed, because on some platforms the core ends with its workload.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use donjon_protocol::deploy::{Exit, Release, Report};
use donjon_protocol::encoding::Cbor;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_store::Store;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::logs::CoreLogs;
use crate::output_log::now;

/// The name of the value in the store.
const NAME: &str = "vitals";
/// A crash after this much uptime does not count as an early one.
pub const STEADY: Duration = Duration::from_secs(10);
/// This many early crashes in a row are a crash loop.
const LOOP: u32 = 3;
const KILLED: &str = "the enclave was killed, or its host went down";
const BACKED_UP: &str = "the backup was made from which the enclave has been restored";

#[derive(Clone, Default, Encode, Decode)]
struct StoredHistory {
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

pub struct WorkloadHistory {
    kind: Kind,
    store: &'static OnceLock<Store>,
    logs: &'static CoreLogs,
    stored: Mutex<StoredHistory>,
    up_since: Mutex<Option<Instant>>,
}

impl WorkloadHistory {
    pub fn new(kind: Kind, store: &'static OnceLock<Store>, logs: &'static CoreLogs) -> Self {
        Self { kind, store, logs, stored: Mutex::default(), up_since: Mutex::default() }
    }

    /// `will_run` is whether this core is going to boot the workload.
    pub fn restore(&self, store: &Store, will_run: bool) -> Result<(), Fault> {
        let mut stored: StoredHistory = store.value(NAME)?;
        if std::mem::replace(&mut stored.is_running, will_run) {
            self.logs.remark(KILLED);
            stored.restarts += 1;
            stored.last_exit = Some(Exit { time: now(), cause: KILLED.into() });
        }
        store.amend(NAME, &stored);
        *self.stored.lock() = stored;
        Ok(())
    }

    /// The name and the value that a backup stores, so that its restore is not taken for a kill.
    pub fn for_backup(&self) -> (&'static str, impl Cbor) {
        let mut stored = self.stored.lock().clone();
        if std::mem::take(&mut stored.is_running) {
            stored.last_exit = Some(Exit { time: now(), cause: BACKED_UP.into() });
        }
        (NAME, stored)
    }

    pub fn release(&self) -> Option<Release> {
        self.stored.lock().release.clone()
    }

    pub fn set_release(&self, release: Option<Release>) {
        self.stored.lock().release = release;
    }

    pub fn last_cause(&self) -> String {
        self.stored.lock().last_exit.as_ref().map_or(KILLED.into(), |it| it.cause.clone())
    }

    /// The crashes of an old deployment do not count against a new one.
    pub fn reset_counts(&self) {
        let stored = &mut *self.stored.lock();
        (stored.restarts, stored.early_crashes) = (0, 0);
    }

    pub fn is_steady(&self) -> bool {
        self.up_since.lock().is_some_and(|since| since.elapsed() >= STEADY)
    }

    pub fn is_crash_looping(&self) -> bool {
        self.stored.lock().early_crashes >= LOOP && !self.is_steady()
    }

    pub fn note_up(&self) {
        *self.up_since.lock() = Some(Instant::now());
        self.save(false);
    }

    /// Records the end of the workload, in the log too. `is_last` is whether the core ends with it.
    pub fn note_exit(&self, cause: &str, was_asked: bool, is_last: bool) {
        let is_early = self.kind.runs_code() && !self.is_steady();
        *self.up_since.lock() = None;
        self.logs.remark(cause);
        {
            let stored = &mut *self.stored.lock();
            stored.is_running = !is_last;
            stored.restarts += u64::from(!was_asked);
            stored.early_crashes =
                if is_early && !was_asked { stored.early_crashes.saturating_add(1) } else { 0 };
            stored.last_exit = Some(Exit { time: now(), cause: cause.chars().take(500).collect() });
        }
        self.save(is_last);
    }

    fn save(&self, at_once: bool) {
        let Some(store) = self.store.get() else { return };
        let stored = self.stored.lock().clone();
        store.amend(NAME, &stored);
        // If the host does not store it, the next boot mistakes this exit for a kill.
        let _ = at_once.then(|| store.commit_unconfirmed(|_| Ok(())));
    }

    /// Fills in only the fields that the history knows of.
    pub fn report(&self) -> Report {
        let StoredHistory { restarts, last_exit, release, .. } = self.stored.lock().clone();
        let uptime = self.up_since.lock().map(|since| since.elapsed());
        let is_crash_looping = self.is_crash_looping();
        Report { release, uptime, restarts, last_exit, is_crash_looping, ..Report::default() }
    }
}
