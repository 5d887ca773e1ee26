//! Waits for a peer by spinning, as long as that is faster than sleeping and being woken.

use std::time::{Duration, Instant};

/// The longest spin. It is longer than a P-256 signature takes.
const LONGEST: Duration = Duration::from_micros(100);
/// The most that is added for a peer that is waking. A halted virtual core can take this long.
const LONGEST_WAKING: Duration = Duration::from_micros(400);
/// After this long the spin yields, since the program that will call may need this processor.
const YIELD_AFTER: Duration = Duration::from_micros(40);
/// The most waits that go without a spin after spins that failed.
const MOST_SKIPPED: u32 = 127;

/// Remembers how recent spins went, and skips spinning after those that failed.
#[derive(Default)]
pub struct Spinner {
    /// How many waits to skip after the next spin that fails. Each such spin doubles it.
    penalty: u32,
    skips_left: u32,
}

impl Spinner {
    /// Gives whether `is_ready` came true. If it did not, the caller should sleep.
    ///
    /// A peer that `shares_processor` with this thread can run only if this thread yields. A peer
    /// that `is_waking` is given more time. Otherwise, where waking is slow, two sides that had
    /// both slept would each give up before the other woke, at every later wait.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        shares_processor: impl Fn() -> bool,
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
            let is_shared = shares_processor();
            let yields = spent > YIELD_AFTER || is_shared;
            if yields {
                std::thread::yield_now();
            } else if spin_briefly(&is_ready) {
                self.won();
                return true;
            }
            let before = std::mem::replace(&mut spent, start.elapsed());
            if yields && spent - before > 5 * LONGEST {
                // Another program took a whole time slice. A thread that slept would have been
                // woken sooner.
                self.lost();
                return is_ready();
            }
            if is_ready() {
                self.won();
                return true;
            }
            // If one yield did not let a peer on this processor run, more will not: the scheduler
            // passes over a thread that has had more than its share, until this one sleeps.
            if is_shared || deadline.is_some_and(|deadline| start + spent >= deadline) {
                return false;
            }
            if yields && is_waking() {
                waking = spent.min(LONGEST_WAKING);
            }
        }
        self.lost();
        false
    }

    fn won(&mut self) {
        self.penalty /= 4;
    }

    fn lost(&mut self) {
        self.skips_left = self.penalty;
        self.penalty = MOST_SKIPPED.min(self.penalty * 2 + 1);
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
    fn spins_that_fail_in_a_row_make_more_and_more_waits_go_without_one() {
        let skipped_after = |failures| {
            let mut spinner = Spinner::default();
            (0..failures).for_each(|_| spinner.lost());
            (0..1000).take_while(|_| !spinner.wait(None, || false, || false, || true)).count()
        };
        assert_eq!([0, 1, 2, 3, 4, 100].map(skipped_after), [0, 0, 1, 3, 7, 127]);
    }
}
