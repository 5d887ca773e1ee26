//! Serves a workload that makes one small request after another with a single thread, which polls.
//!
//! Waking a thread takes longer than such a request does, and the kernel wakes the waiting threads
//! in turn. So the other threads stand by until requests overlap or stop coming.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use donjon_channel::Spinner;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How often a thread that stands by checks whether it is needed.
const STANDBY_CHECK: Duration = Duration::from_millis(2);
/// How long all threads keep serving after two requests have overlapped.
const OVERLAP: Duration = Duration::from_millis(100);

pub struct Polling {
    device: OwnedFd,
    state: Mutex<PollingState>,
    spinner: Mutex<Spinner>,
}

struct PollingState {
    /// The threads that do not stand by.
    serving: usize,
    replies: u64,
    all_serve_until: Instant,
}

impl Polling {
    pub fn new(device: OwnedFd, threads: usize) -> Self {
        let state = PollingState { serving: threads, replies: 0, all_serve_until: Instant::now() };
        Self { device, state: state.into(), spinner: Mutex::default() }
    }

    fn has_request(&self) -> bool {
        let device = &mut [PollFd::new(&self.device, PollFlags::IN)];
        poll(device, Some(&Timespec::default())) != Ok(0)
    }

    /// Sends the reply to a small request, and returns when this thread is to take another.
    pub fn reply(&self, send: impl FnOnce()) {
        let overlaps = self.has_request();
        send();
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.replies += 1;
        if overlaps {
            state.all_serve_until = now + OVERLAP;
        }
        if now < state.all_serve_until {
            return;
        } else if state.serving > 1 {
            state.serving -= 1;
            drop(state);
            return self.stand_by();
        }
        drop(state);
        if let Some(mut spinner) = self.spinner.try_lock() {
            spinner.wait(None, || false, || true, || self.has_request());
        }
    }

    fn stand_by(&self) {
        loop {
            let seen = self.state.lock().replies;
            std::thread::sleep(STANDBY_CHECK);
            let (mut state, now) = (self.state.lock(), Instant::now());
            let has_stopped = state.replies == seen;
            if has_stopped && self.has_request() {
                state.all_serve_until = now + OVERLAP;
            }
            if has_stopped || now < state.all_serve_until {
                state.serving += 1;
                return;
            }
        }
    }
}
