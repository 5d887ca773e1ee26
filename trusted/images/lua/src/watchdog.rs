//! Ends a call at its time limit, or once its caller has gone. A call that ends soon makes no
//! system call for either.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use donjon_core::Requester;
use donjon_protocol::fault::Fault;
use donjon_workload::identity;
use parking_lot::{Condvar, Mutex};

use crate::c::interrupt::InterruptibleThread;

/// How long Lua has to reach its hook. It never does in a finalizer, nor inside a C function.
const GRACE: Duration = Duration::from_secs(2);
/// A call shorter than this runs to its end, whether or not anybody waits for it.
const SHORT_CALL: Duration = Duration::from_secs(1);
/// The grace for a call whose caller has gone. It is longer than [`GRACE`], since the owner has set
/// no limit, and a restart loses the globals.
const ABANDONED_GRACE: Duration = Duration::from_secs(10);
const CHECK_AGAIN: Duration = Duration::from_millis(200);
/// A script can take the hook away in the moment between the signal and its next instruction.
const INTERRUPT_AGAIN: Duration = Duration::from_millis(20);

static WATCH: Mutex<Watch> = Mutex::new(Watch { began: None, work: None, abandoned: None });
static WORK_BEGAN: Condvar = Condvar::new();
static QUEUED: AtomicUsize = AtomicUsize::new(0);

struct Watch {
    /// When the last call began. It stays set after the call, so that the next call need not wake
    /// the watchdog.
    began: Option<Instant>,
    work: Option<(InterruptibleThread, Option<Requester>)>,
    /// When the caller was found to have gone.
    abandoned: Option<Instant>,
}

pub fn start() -> Result<(), Fault> {
    InterruptibleThread::prepare();
    donjon_core::spawn("lua-watchdog", || {
        let mut watch = WATCH.lock();
        loop {
            match watch.began.and_then(|began| watch.check(began.elapsed())) {
                Some(pause) => _ = WORK_BEGAN.wait_for(&mut watch, pause),
                None => WORK_BEGAN.wait(&mut watch),
            }
        }
    })
}

impl Watch {
    /// Returns how soon to check again, or `None` if nothing is running.
    fn check(&mut self, age: Duration) -> Option<Duration> {
        let limit = identity().limits.timeout.unwrap_or(Duration::MAX);
        if age < limit.min(SHORT_CALL) {
            return Some(limit.min(SHORT_CALL) - age);
        }
        let Some((worker, requester)) = &self.work else {
            self.began = None;
            return None;
        };
        if age < limit && requester.as_ref().is_some_and(Requester::has_gone) {
            self.abandoned.get_or_insert_with(Instant::now);
        }
        if age < limit && self.abandoned.is_none() {
            return Some(CHECK_AGAIN.min(limit - age));
        }
        let blocks_others = QUEUED.load(Relaxed) > 0
            && self.abandoned.is_some_and(|since| since.elapsed() > ABANDONED_GRACE);
        if blocks_others || age.saturating_sub(limit) > GRACE {
            crate::vm::restart(self.fault());
        }
        worker.interrupt();
        Some(INTERRUPT_AGAIN)
    }

    fn fault(&self) -> Fault {
        match self.abandoned {
            Some(_) => Fault::limit("a call was stopped, since its caller had gone"),
            None => identity().limits.time_fault(),
        }
    }
}

/// Why the last work was interrupted. If its caller has gone, the reason goes into the log.
pub fn explain() -> Fault {
    let watch = WATCH.lock();
    let fault = watch.fault();
    watch.abandoned.inspect(|_| donjon_workload::remark(&fault.message));
    fault
}

/// For a request that waits its turn behind the running one.
pub fn queue<T>(wait: impl FnOnce() -> T) -> T {
    QUEUED.fetch_add(1, Relaxed);
    let turn = wait();
    QUEUED.fetch_sub(1, Relaxed);
    turn
}

pub fn within_time<T>(work: impl FnOnce() -> T) -> T {
    let worker = Some((InterruptibleThread::current(), Requester::current()));
    let watch = Watch { began: Some(Instant::now()), work: worker, abandoned: None };
    if std::mem::replace(&mut *WATCH.lock(), watch).began.is_none() {
        WORK_BEGAN.notify_one();
    }
    let result = work();
    WATCH.lock().work = None;
    result
}
