//! Has the host hold visitors back from the published ports while the workload restarts.

use donjon_protocol::control::{Ask, Traffic};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::host::HostCalls;

const ROUTE_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

pub struct TrafficControl {
    host: &'static HostCalls,
    /// Only a sandbox's ports pass through the host.
    has_sandbox: bool,
    current: Mutex<Traffic>,
}

impl TrafficControl {
    pub fn new(host: &'static HostCalls, has_sandbox: bool) -> Self {
        Self { host, has_sandbox, current: Mutex::default() }
    }

    pub fn route(&self, traffic: Traffic) {
        let mut current = self.current.lock();
        if self.has_sandbox && (traffic, *current) != (Traffic::Free, Traffic::Free) {
            *current = traffic;
            // A failure is ignored, since the host can turn visitors away whenever it likes.
            if let Ok(done) = self.host.launcher.ask_for_socket(&Ask::Route(traffic)) {
                let mut done = [PollFd::new(&done, PollFlags::IN)];
                let _ = rustix::io::retry_on_intr(|| {
                    rustix::event::poll(&mut done, Some(&ROUTE_TIMEOUT))
                });
            }
        }
    }

    /// Visitors that are held go in as soon as the workload listens.
    pub fn resume(&self) {
        if *self.current.lock() == Traffic::Held {
            self.route(Traffic::Watched);
        }
    }
}
