//! Waits for a peer by spinning, as long as that is faster than sleeping and being woken.

use std::time::{Duration, Instant};

/// The longest spin. It is longer than a P-256 signature takes.
const LONGEST: Duration = Duration::from_micros(100);
/// The most that is added for a peer whose bytes are due. A halted virtual core can take this long
/// to wake, and an RSA-2048 signature to make.
const LONGEST_DUE: Duration = Duration::from_micros(400);
/// After this long the spin yields, since the program that will call may need this processor.
const YIELD_AFTER: Duration = Duration::from_micros(40);
/// What a successful spin saves: half a round trip over a UNIX socket.
const SAVED_BY_A_SPIN: Duration = Duration::from_micros(8);
/// The most savings that are remembered. It is a few time slices, so that a long time on an idle
/// machine does not keep the spinning on once the machine is busy.
const MOST_SAVED: Duration = Duration::from_millis(20);
/// The most waits that go without a spin after spins that timed out.
const MOST_SKIPPED: u32 = 127;
/// After a yield has lost the processor, spinning pauses for this many times as long.
const PAUSE_FACTOR: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_millis(64);

/// Remembers how recent spins went, and skips spinning after those that failed.
#[derive(Default)]
pub struct Spinner {
    /// How many waits to skip after the next spin that times out. Each such spin doubles it.
    penalty: u32,
    skips_left: u32,
    paused_until: Option<Instant>,
    /// The time that successful spins have saved, less the time lost by yielding.
    saved: Duration,
}

impl Spinner {
    /// Gives whether `is_ready` came true. If it did not, the caller should sleep.
    ///
    /// A peer that `shares_processor` with this thread can run only if this thread yields. A peer
    /// whose bytes `are_due` is given more time. Otherwise, where waking is slow, two sides that had
    /// both slept would each give up before the other woke, at every later wait.
    pub fn wait(
        &mut self,
        deadline: Option<Instant>,
        shares_processor: impl Fn() -> bool,
        are_due: impl Fn() -> bool,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let start = Instant::now();
        if self.is_paused(start) {
            return false;
        }
        let (mut spent, mut extension) = (Duration::ZERO, Duration::ZERO);
        while spent < extension + LONGEST {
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
                self.lost(spent, start + spent);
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
            if yields && are_due() {
                extension = spent.min(LONGEST_DUE);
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

    /// Takes the lost `time` out of the savings, and pauses for what they do not cover. Without this,
    /// a call takes twice as long on a machine that has twice as many busy programs as processors.
    /// The pause ends by the clock, since a hypervisor's theft looks the same and is soon over.
    fn lost(&mut self, time: Duration, now: Instant) {
        let unpaid = time.saturating_sub(self.saved);
        self.saved = self.saved.saturating_sub(time);
        self.paused_until = Some(now + LONGEST_PAUSE.min(unpaid * PAUSE_FACTOR));
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|end| now < end)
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
        let now = Instant::now();
        let pauses_after_losing = |milliseconds| {
            spinner.lost(Duration::from_millis(milliseconds), now);
            spinner.is_paused(now)
        };
        assert_eq!([3, 15, 3].map(pauses_after_losing), [false, false, true]);
    }

    #[test]
    fn a_paused_spinner_does_not_spin() {
        let (mut spinner, later) = (Spinner::default(), Instant::now() + Duration::from_secs(3600));
        assert!(spinner.wait(None, || false, || false, || true));
        spinner.lost(Duration::from_millis(3), later);
        assert!(!spinner.wait(None, || false, || false, || true));
    }

    #[test]
    fn a_pause_ends_however_long_the_processor_was_lost() {
        let (mut spinner, now) = (Spinner::default(), Instant::now());
        spinner.lost(Duration::from_secs(10), now);
        assert!(spinner.is_paused(now + LONGEST_PAUSE / 2));
        assert!(!spinner.is_paused(now + LONGEST_PAUSE));
    }
}
