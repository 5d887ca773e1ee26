//! Session tickets, under keys that are replaced and forgotten on the owner's schedule.
//!
//! No key, and nothing that one comes from, is ever stored. A lone enclave draws each at random.
//! Replicas get a random seed from their owner, and hash it forward for each period, so that what
//! they hold gives no earlier key.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use donjon_protocol::crypto::{Digest, Secret};
use donjon_store::DerivedCipher;
use parking_lot::RwLock;
use rustls::server::ProducesTickets;
use zeroize::Zeroize;

/// Each of the owner's changes brings a new seed. A forged ticket is tried against all these keys.
const MOST_RETIRED: usize = 8;

/// So that drawing keys never takes longer than they last.
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
/// After a jump of the clock by more periods than this, the chain is given up.
const MOST_STEPS: u32 = 1000;

static KEYS: RwLock<Option<Keys>> = RwLock::new(None);

/// A key seals tickets for one period, and opens them for one more.
struct Keys {
    period: Duration,
    /// When the current key's period ends.
    due: Instant,
    current: DerivedCipher,
    /// It opens tickets already, for another replica may have turned to it a moment sooner.
    next: DerivedCipher,
    /// What the key after `next` will come from. A lone enclave has none.
    chain: Option<Box<Secret>>,
    /// Newest first, each with the time at which it is forgotten.
    retired: VecDeque<(DerivedCipher, Instant)>,
    membership: Option<Digest>,
}

/// Gives the chain's next key, and moves the chain past it.
fn draw(chain: &mut Option<Box<Secret>>) -> DerivedCipher {
    let mut own = Secret::random();
    let link = chain.as_deref_mut().unwrap_or(&mut own);
    let key = DerivedCipher::new(link, "donjon tickets 2", &());
    *link = link.derive("donjon ticket chain 1", &());
    key
}

impl Keys {
    fn new(period: Duration, mut chain: Option<Box<Secret>>, membership: Option<Digest>) -> Self {
        let (current, next, due) = (draw(&mut chain), draw(&mut chain), Instant::now() + period);
        Self { period, due, current, next, chain, retired: VecDeque::new(), membership }
    }

    fn retire(&mut self, key: DerivedCipher, until: Instant) {
        self.retired.push_front((key, until));
        self.retired.truncate(MOST_RETIRED);
    }
}

/// For a configuration that is about to be served. Another period ends all tickets.
pub fn set_period(period: Duration) {
    let (mut keys, period) = (KEYS.write(), period.max(SHORTEST_PERIOD));
    if keys.as_ref().is_none_or(|keys| keys.period != period) {
        *keys = Some(Keys::new(period, None, None));
    }
}

/// Turns to the keys that all replicas have. A former member could forge tickets under earlier ones.
pub fn seed(seed: &Secret, membership: Digest) {
    let mut keys = KEYS.write();
    let Some(old) = keys.take() else { return };
    let mut new = Keys::new(old.period, Some(seed.clone().into()), Some(membership));
    if old.membership.is_none_or(|it| it == membership) {
        new.retired = old.retired;
        new.retire(old.current, old.due + old.period);
    }
    *keys = Some(new);
}

/// Forgets the keys whose time is over. Gives how long it is until the next one's is.
pub fn rotate() -> Option<Duration> {
    let (mut keys, now) = (KEYS.write(), Instant::now());
    let keys = keys.as_mut()?;
    if now.saturating_duration_since(keys.due) > keys.period * MOST_STEPS {
        *keys = Keys::new(keys.period, None, None);
    }
    while keys.due <= now {
        let next = std::mem::replace(&mut keys.next, draw(&mut keys.chain));
        let ended = std::mem::replace(&mut keys.current, next);
        keys.due += keys.period;
        keys.retire(ended, keys.due);
    }
    keys.retired.retain(|(_, until)| now < *until);
    Some(keys.retired.iter().map(|(_, until)| *until).fold(keys.due, Instant::min) - now)
}

/// Runs `work`, and overwrites the stack that it used. A link of the chain that was left there would
/// give every later key.
pub fn leaving_no_copy<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn apart<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = apart(work);
    apart(|| [0u64; 8 << 10].zeroize());
    result
}

/// Those of one site.
#[derive(Debug)]
pub struct Tickets {
    pub audience: Digest,
    pub period: Duration,
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        (2 * self.period).as_secs() as u32
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        // With room for the tag, so that no plain copy is left behind by a move.
        let mut ticket = Vec::with_capacity(plain.len() + 64);
        ticket.extend_from_slice(plain);
        KEYS.read().as_ref()?.current.seal(&self.audience.0, &mut ticket, 0);
        Some(ticket)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let keys = KEYS.read();
        let Keys { current, next, retired, .. } = keys.as_ref()?;
        let mut keys =
            [current].into_iter().chain(retired.iter().map(|(key, _)| key)).chain([next]);
        keys.find_map(|key| key.open(&self.audience.0, &mut ticket.to_vec()).map(<[u8]>::to_vec))
    }
}
