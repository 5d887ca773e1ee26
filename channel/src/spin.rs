//! Spins only while that pays.

use std::time::{Duration, Instant};

/// Longer than a P-256 signature.
const LONGEST: Duration = Duration::from_micros(100);
/// A virtual core that has halted can take this long to wake.
const LONGEST_WAKING: Duration = Duration::from_micros(400);
/// After this, whoever else wants the processor may have it: perhaps the program that will call.
const SELFISH: Duration = Duration::from_micros(40);
/// Half a round trip over a UNIX socket.
const SAVED_BY_A_SPIN: Duration = Duration::from_micros(8);
/// A few time slices, so that a long quiet spell does not excuse a busy one.
const MOST_SAVED: Duration = Duration::from_millis(20);
const MOST_SKIPPED: u32 = 127;
const MOST_SKIPPED_AFTER_A_LOSS: u128 = 4000;

/// Each spin that ends in sleep doubles the number of waits that do without one.
#[derive(Default)]
pub struct Spinner {
    penalty: u32,
    skips_left: u32,
    saved: Duration,
}

impl Spinner {
    /// Gives whether `is_ready` came true. A peer that `is_here`, on this very processor, can
    /// only get on if it is yielded to. One that `is_waking` is given more time: otherwise, where
    /// waking is slow, two sides that once slept would never catch each other awake again.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        is_here: impl Fn() -> bool,
        is_waking: impl Fn() -> bool,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let start = Instant::now();
        let (mut spent, mut waking) = (Duration::ZERO, Duration::ZERO);
        while spent < waking + LONGEST {
            let shares_processor = is_here();
            let yields = spent > SELFISH || shares_processor;
            if yields {
                std::thread::yield_now();
            } else if spin_briefly(&is_ready) {
                self.won();
                return true;
            }
            let before = std::mem::replace(&mut spent, start.elapsed());
            if yields && spent - before > 5 * LONGEST {
                // A stranger took a whole time slice, where a sleeper would have been woken first.
                self.lost(spent);
                return is_ready();
            }
            if is_ready() {
                self.won();
                return true;
            }
            // The scheduler passes over a peer that has had more than its share, until we sleep.
            if shares_processor || deadline.is_some_and(|deadline| start + spent >= deadline) {
                return false;
            }
            if yields && is_waking() {
                waking = spent.min(LONGEST_WAKING);
            }
        }
        self.skips_left = self.penalty;
        self.penalty = MOST_SKIPPED.min(self.penalty * 2 + 1);
        false
    }

    fn won(&mut self) {
        self.penalty /= 4;
        self.saved = MOST_SAVED.min(self.saved + SAVED_BY_A_SPIN);
    }

    /// What earlier spins have not paid for is spread over waits without one, a microsecond each.
    fn lost(&mut self, time: Duration) {
        let unpaid = time.saturating_sub(self.saved);
        self.saved = self.saved.saturating_sub(time);
        self.skips_left = unpaid.as_micros().min(MOST_SKIPPED_AFTER_A_LOSS) as u32;
    }
}

fn spin_briefly(is_ready: impl Fn() -> bool) -> bool {
    (0..32).any(|_| {
        std::hint::spin_loop();
        is_ready()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_time_stops_the_spinning_once_it_outweighs_the_time_saved() {
        let mut spinner = Spinner::default();
        (0..100_000).for_each(|_| spinner.won());
        let spins_after_losing = |milliseconds| {
            spinner.lost(Duration::from_millis(milliseconds));
            spinner.wait(None, || false, || false, || true)
        };
        assert_eq!([3, 15, 3].map(spins_after_losing), [true, true, false]);
    }
}
