//! Spins only while that pays.

use std::time::{Duration, Instant};

/// Longer than a P-256 signature plus the waking of a peer.
const LONGEST: Duration = Duration::from_micros(80);
const MOST_SKIPPED: u32 = 127;

/// Each spin that ends in sleep doubles the number of waits that do without one.
#[derive(Default)]
pub struct Spinner {
    penalty: u32,
    skips_left: u32,
}

impl Spinner {
    /// Gives whether `is_ready` came true.
    pub fn wait(&mut self, deadline: Option<Instant>, is_ready: impl Fn() -> bool) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let mut end = None;
        loop {
            for _ in 0..32 {
                if is_ready() {
                    self.penalty /= 4;
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if now >= *end.get_or_insert(now + LONGEST) {
                self.skips_left = self.penalty;
                self.penalty = MOST_SKIPPED.min(self.penalty * 2 + 1);
                return false;
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return false;
            }
        }
    }
}
