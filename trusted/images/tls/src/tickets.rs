//! Session tickets, under keys that are replaced and forgotten on the owner's schedule.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use donjon_core::store::Cipher;
use donjon_protocol::crypto::Digest;
use parking_lot::RwLock;
use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::server::ProducesTickets;

type Key = Option<Arc<dyn ProducesTickets>>;

/// A key seals tickets for one period, and opens them for one more. A lone enclave's are random,
/// and never stored. Replicas derive theirs from the key that they share.
#[derive(Debug)]
pub struct Tickets {
    /// Who the tickets are for.
    audience: Digest,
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
    pub fn new(audience: Digest, period: Duration) -> Self {
        let keys = Keys { current: Ticketer::new().ok(), ..Keys::default() }.into();
        Self { audience, period, start: Instant::now(), keys }
    }

    pub fn is_for(&self, audience: Digest, period: Duration) -> bool {
        (self.audience, self.period) == (audience, period)
    }

    /// The replicas' key for this period, or for one that is `shift` periods off.
    fn shared(&self, shift: i64) -> Option<Cipher> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = (now.as_nanos() / self.period.as_nanos().max(1)) as u64;
        let context = (self.audience, self.period, epoch.wrapping_add_signed(shift));
        donjon_core::enclave().cluster.cipher("donjon tickets 1", &context)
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
        if let Some(cipher) = self.shared(0) {
            let mut ticket = plain.to_vec();
            cipher.seal(&[], &mut ticket, 0);
            return Some(ticket);
        }
        self.rotate();
        self.keys.read().current.as_ref()?.encrypt(plain)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        // Another replica's clock may be ahead.
        let mut shared = [0, -1, 1].into_iter().map_while(|shift| self.shared(shift));
        let open = |cipher: Cipher| cipher.open(&[], &mut ticket.to_vec()).map(<[u8]>::to_vec);
        shared.find_map(open).or_else(|| {
            self.rotate();
            let keys = self.keys.read();
            keys.current.iter().chain(&keys.previous).find_map(|key| key.decrypt(ticket))
        })
    }
}
