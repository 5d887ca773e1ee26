//! The thread that seals what nobody syncs, and tidies up.

use std::sync::Weak;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::sealer::Sealer;
use crate::shared::{DELAY, Shared};

/// A folder that has not changed for so long is at rest.
const REST: Duration = Duration::from_secs(1);

/// While files change, the thread looks in by itself, so that a writer need not wake it.
#[derive(Default)]
pub struct Alarm {
    state: Mutex<AlarmState>,
    bell: Condvar,
}

#[derive(Default)]
struct AlarmState {
    has_news: bool,
    is_urgent: bool,
    is_asleep: bool,
}

impl Alarm {
    pub fn ring(&self, is_urgent: bool) {
        let mut state = self.state.lock();
        (state.has_news, state.is_urgent) = (true, state.is_urgent || is_urgent);
        if is_urgent || state.is_asleep {
            self.bell.notify_one();
        }
    }

    fn wait(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        match deadline {
            Some(deadline) => {
                _ = self.bell.wait_while_until(&mut state, |it| !it.is_urgent, deadline)
            }
            None => {
                state.is_asleep = true;
                self.bell.wait_while(&mut state, |it| !it.has_news);
            }
        }
        *state = AlarmState::default();
    }
}

/// Returns when the volume has gone.
pub fn run(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let (deadline, alarm) = (round(&shared), shared.alarm.clone());
        drop(shared);
        alarm.wait(deadline);
    }
}

/// Gives the time of the next, unless there is nothing left to do.
fn round(shared: &Shared) -> Option<Instant> {
    let mut sealer = shared.sealer.lock();
    let mut state = shared.state.lock();
    let (waiters, now) = (std::mem::take(&mut state.waiters), Instant::now());
    let wants_flush = state.room().wants_flush() && state.failure.is_none();
    let is_due = wants_flush || state.due.is_some_and(|due| due <= now);
    let is_at_rest = now > state.last_change + REST;
    drop(state);

    if is_due || !waiters.is_empty() {
        let result = sealer.commit(shared, wants_flush);
        waiters.into_iter().for_each(|waiter| waiter(result.clone()));
    }
    drop(sealer);
    if Sealer::tidy(shared, is_at_rest) {
        return Some(now);
    }
    let mut state = shared.state.lock();
    if is_at_rest {
        state.files.tree.free_buffers();
    }
    let next_look = (!is_at_rest).then(|| Instant::now() + DELAY);
    next_look.into_iter().chain(state.due).min()
}
