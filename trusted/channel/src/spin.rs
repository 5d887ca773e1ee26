//! Spins only while that pays.

use std::time::{Duration, Instant};

/// Longer than a P-256 signature plus the waking of a peer.
const LONGEST: Duration = Duration::from_micros(100);
/// After this, whoever else wants the processor may have it: perhaps the program that will call.
const SELFISH: Duration = Duration::from_micros(40);
const MOST_SKIPPED: u32 = 127;
const MOST_SKIPPED_AFTER_A_LOSS: u128 = 4000;

/// Each spin that ends in sleep doubles the number of waits that do without one.
#[derive(Default)]
pub struct Spinner {
    penalty: u32,
    skips_left: u32,
}

impl Spinner {
    /// Gives whether `is_ready` came true. A peer that `is_here`, on this very processor, can
    /// only get on if it is yielded to.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        is_here: impl Fn() -> bool,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let start = Instant::now();
        let mut spent = Duration::ZERO;
        while spent < LONGEST {
            let shares_processor = is_here();
            let yields = spent > SELFISH || shares_processor;
            if yields {
                std::thread::yield_now();
            } else if spin_briefly(&is_ready) {
                self.penalty /= 4;
                return true;
            }
            let before = std::mem::replace(&mut spent, start.elapsed());
            if yields && spent - before > 5 * LONGEST {
                // A stranger took a whole time slice, where a sleeper would have been woken first.
                // So many waits without a spin spread that loss to a microsecond each.
                self.skips_left = spent.as_micros().min(MOST_SKIPPED_AFTER_A_LOSS) as u32;
                return is_ready();
            }
            if is_ready() {
                self.penalty /= 4;
                return true;
            }
            // The scheduler passes over a peer that has had more than its share, until we sleep.
            if shares_processor || deadline.is_some_and(|deadline| start + spent >= deadline) {
                return false;
            }
        }
        self.skips_left = self.penalty;
        self.penalty = MOST_SKIPPED.min(self.penalty * 2 + 1);
        false
    }
}

fn spin_briefly(is_ready: impl Fn() -> bool) -> bool {
    (0..32).any(|_| {
        std::hint::spin_loop();
        is_ready()
    })
}
