//! The time limit of a call. A call that ends in time makes no system call for it.

use std::time::{Duration, Instant};

use donjon_protocol::fault::Fault;
use donjon_workload::identity;
use parking_lot::{Condvar, Mutex};

use crate::c::interrupt::Worker;

/// How long Lua has to reach its hook. It never does in a finalizer, nor inside a C function.
const GRACE: Duration = Duration::from_secs(2);
/// A script can take the hook away in the moment between the signal and its next instruction.
const AGAIN: Duration = Duration::from_millis(20);

static WATCH: Mutex<Watch> = Mutex::new(Watch { deadline: None, worker: None });
static WORK_BEGAN: Condvar = Condvar::new();

struct Watch {
    /// It outlives its call, so that in a run of calls the watchdog need not be woken.
    deadline: Option<Instant>,
    worker: Option<Worker>,
}

pub fn start() -> Result<(), Fault> {
    if identity().limits.timeout.is_none() {
        return Ok(());
    }
    Worker::prepare();
    donjon_core::spawn("lua-watchdog", || {
        let mut watch = WATCH.lock();
        loop {
            let now = Instant::now();
            match (watch.deadline, watch.worker) {
                (None, _) => WORK_BEGAN.wait(&mut watch),
                (Some(deadline), _) if now < deadline => {
                    _ = WORK_BEGAN.wait_until(&mut watch, deadline)
                }
                (Some(_), None) => watch.deadline = None,
                (Some(deadline), Some(worker)) if now < deadline + GRACE => {
                    worker.interrupt();
                    WORK_BEGAN.wait_for(&mut watch, AGAIN);
                }
                (Some(_), Some(_)) => crate::vm::restart(identity().limits.time_fault()),
            }
        }
    })
}

pub fn within_time<T>(work: impl FnOnce() -> T) -> T {
    let Some(timeout) = identity().limits.timeout else { return work() };
    let watch = Watch { deadline: Some(Instant::now() + timeout), worker: Some(Worker::current()) };
    if std::mem::replace(&mut *WATCH.lock(), watch).deadline.is_none() {
        WORK_BEGAN.notify_one();
    }
    let result = work();
    WATCH.lock().worker = None;
    result
}
