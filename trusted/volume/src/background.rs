//! The thread that seals what nobody syncs, and tidies up.

use std::sync::Weak;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::sealer::Sealer;
use crate::shared::{DELAY, SharedVolume};

/// The folder counts as being at rest once it has not changed for this long.
const REST: Duration = Duration::from_secs(1);

/// Wakes the background thread. While files are changing, that thread wakes on a timer, so a writer
/// notifies it only if the work is urgent.
#[derive(Default)]
pub struct Wakeup {
    state: Mutex<WakeupState>,
    condvar: Condvar,
}

#[derive(Default)]
struct WakeupState {
    is_notified: bool,
    is_urgent: bool,
    is_asleep: bool,
}

impl Wakeup {
    pub fn notify(&self, is_urgent: bool) {
        let mut state = self.state.lock();
        (state.is_notified, state.is_urgent) = (true, state.is_urgent || is_urgent);
        if is_urgent || state.is_asleep {
            self.condvar.notify_one();
        }
    }

    fn wait(&self, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        match deadline {
            Some(deadline) => {
                _ = self.condvar.wait_while_until(&mut state, |it| !it.is_urgent, deadline)
            }
            None => {
                state.is_asleep = true;
                self.condvar.wait_while(&mut state, |it| !it.is_notified);
            }
        }
        *state = WakeupState::default();
    }
}

/// Returns when the volume has been dropped.
pub fn run(shared: &Weak<SharedVolume>) {
    while let Some(shared) = shared.upgrade() {
        let (deadline, wakeup) = (round(&shared), shared.wakeup.clone());
        drop(shared);
        wakeup.wait(deadline);
    }
}

/// Does the work that is due. Returns when the next round should start, or `None` if there is
/// nothing left to do.
fn round(shared: &SharedVolume) -> Option<Instant> {
    let mut sealer = shared.sealer.lock();
    let mut state = shared.state.lock();
    let (waiters, now) = (std::mem::take(&mut state.waiters), Instant::now());
    let wants_flush = state.space().wants_flush() && state.failure.is_none();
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
    let next_check = (!is_at_rest).then(|| Instant::now() + DELAY);
    next_check.into_iter().chain(state.due).min()
}
