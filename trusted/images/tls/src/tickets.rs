//! Session tickets, under keys that are replaced and forgotten on the owner's schedule.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::server::ProducesTickets;

type Key = Option<Arc<dyn ProducesTickets>>;

/// A key seals tickets for one period, and opens them for one more. None is ever stored.
#[derive(Debug)]
pub struct Tickets {
    period: Duration,
    start: Instant,
    keys: RwLock<Keys>,
}

#[derive(Debug, Default)]
struct Keys {
    epoch: u128,
    current: Key,
    previous: Key,
}

impl Tickets {
    pub fn new(period: Duration) -> Self {
        let keys = Keys { current: Ticketer::new().ok(), ..Keys::default() }.into();
        Self { period, start: Instant::now(), keys }
    }

    pub fn period(&self) -> Duration {
        self.period
    }

    /// Forgets the keys whose time is over. Gives how long it is until the next one's is.
    pub fn rotate(&self) -> Duration {
        let (age, period) = (self.start.elapsed().as_nanos(), self.period.as_nanos().max(1));
        let epoch = age / period;
        if self.keys.read().epoch < epoch {
            let keys = &mut *self.keys.write();
            if keys.epoch < epoch {
                let previous = keys.current.take().filter(|_| keys.epoch + 1 == epoch);
                *keys = Keys { epoch, current: Ticketer::new().ok(), previous };
            }
        }
        Duration::from_nanos((period - age % period) as u64)
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        (2 * self.period).as_secs() as u32
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.rotate();
        self.keys.read().current.as_ref()?.encrypt(plain)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.rotate();
        let keys = self.keys.read();
        keys.current.iter().chain(&keys.previous).find_map(|key| key.decrypt(ticket))
    }
}
