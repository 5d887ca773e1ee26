//! The time limit on calls. A thread cannot be stopped alone, so a call that is late ends the
//! enclave.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use donjon_protocol::fault::Fault;
use donjon_workload::identity;
use parking_lot::{Condvar, Mutex};

static LIMIT: OnceLock<Duration> = OnceLock::new();
static CALLS: Mutex<RunningCalls> = Mutex::new(RunningCalls { begun: 0, starts: BTreeMap::new() });
static BEGUN: Condvar = Condvar::new();

struct RunningCalls {
    begun: u64,
    /// The start times of the calls that are under way, oldest first.
    starts: BTreeMap<u64, Instant>,
}

/// Counts against the limit until it is dropped.
pub struct CallTimer(u64);

pub fn start() -> Result<(), Fault> {
    let Some(limit) = identity().limits.timeout else { return Ok(()) };
    LIMIT.get_or_init(|| limit);
    donjon_core::spawn("donjon-clock", move || watch(limit))
}

pub fn time() -> Option<CallTimer> {
    LIMIT.get()?;
    let calls = &mut *CALLS.lock();
    calls.begun += 1;
    calls.starts.insert(calls.begun, Instant::now());
    BEGUN.notify_one();
    Some(CallTimer(calls.begun))
}

impl Drop for CallTimer {
    fn drop(&mut self) {
        CALLS.lock().starts.remove(&self.0);
    }
}

/// While calls keep coming, this thread sleeps on a timer, so that no call has to wake it.
fn watch(limit: Duration) {
    let mut seen = 0;
    loop {
        let mut calls = CALLS.lock();
        BEGUN.wait_while(&mut calls, |calls| calls.begun == seen && calls.starts.is_empty());
        seen = calls.begun;
        let oldest = calls.starts.values().next().map_or(Duration::ZERO, Instant::elapsed);
        drop(calls);
        match limit.checked_sub(oldest) {
            Some(left) => std::thread::sleep(left),
            None => {
                let why = identity().limits.time_fault();
                donjon_workload::abort(Fault::interrupted(format!("a call was {why}")))
            }
        }
    }
}
