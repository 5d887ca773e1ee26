//! Session tickets, under keys that are replaced and forgotten on the owner's schedule.
//!
//! No key, and nothing that a key is derived from, is ever stored. A lone enclave draws each key at
//! random. Replicas get a random seed from their owner, and hash it forward for each period, so
//! that what they hold reveals no earlier key.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use donjon_protocol::crypto::{Digest, Secret};
use donjon_store::DerivedCipher;
use parking_lot::RwLock;
use rustls::server::ProducesTickets;
use zeroize::Zeroize;

/// Each of the owner's changes brings a new seed, and retires a key. Their number is bounded, since
/// a forged ticket is tried against every one.
const MOST_RETIRED: usize = 8;

/// With a shorter period, drawing the keys could take longer than they last.
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
/// After a jump of the clock by more periods than this, the chain is given up.
const MOST_STEPS: u32 = 1000;

static KEYS: RwLock<Option<TicketKeys>> = RwLock::new(None);

/// A key seals tickets for one period, and opens them for one more.
struct TicketKeys {
    period: Duration,
    /// When the current key's period ends.
    due: Instant,
    current: DerivedCipher,
    /// It opens tickets already, since another replica may have switched to it a moment sooner.
    next: DerivedCipher,
    /// What the key after `next` will come from. A lone enclave has none.
    chain: Option<Box<Secret>>,
    /// Newest first, each with the time at which it is forgotten.
    retired: VecDeque<(DerivedCipher, Instant)>,
    membership: Option<Digest>,
}

/// Returns the chain's next key, and moves the chain past it.
fn draw(chain: &mut Option<Box<Secret>>) -> DerivedCipher {
    let mut own = Secret::random();
    let link = chain.as_deref_mut().unwrap_or(&mut own);
    let key = DerivedCipher::new(link, "donjon tickets 2", &());
    *link = link.derive("donjon ticket chain 1", &());
    key
}

impl TicketKeys {
    fn new(period: Duration, mut chain: Option<Box<Secret>>, membership: Option<Digest>) -> Self {
        let (current, next, due) = (draw(&mut chain), draw(&mut chain), Instant::now() + period);
        Self { period, due, current, next, chain, retired: VecDeque::new(), membership }
    }

    fn retire(&mut self, key: DerivedCipher, until: Instant) {
        self.retired.push_front((key, until));
        self.retired.truncate(MOST_RETIRED);
    }
}

/// For a configuration that is about to be served. A change of the period invalidates all tickets.
pub fn set_period(period: Duration) {
    let (mut keys, period) = (KEYS.write(), period.max(SHORTEST_PERIOD));
    if keys.as_ref().is_none_or(|keys| keys.period != period) {
        *keys = Some(TicketKeys::new(period, None, None));
    }
}

/// Switches to the keys that all replicas have. If the membership has changed, the earlier keys are
/// dropped, since a former member could forge tickets under them.
pub fn seed(seed: &Secret, membership: Digest) {
    let mut keys = KEYS.write();
    let Some(old) = keys.take() else { return };
    let mut new = TicketKeys::new(old.period, Some(seed.clone().into()), Some(membership));
    if old.membership.is_none_or(|it| it == membership) {
        new.retired = old.retired;
        new.retire(old.current, old.due + old.period);
    }
    *keys = Some(new);
}

/// Forgets the keys that have expired. Returns the time until the next key expires.
pub fn rotate() -> Option<Duration> {
    let (mut keys, now) = (KEYS.write(), Instant::now());
    let keys = keys.as_mut()?;
    if now.saturating_duration_since(keys.due) > keys.period * MOST_STEPS {
        *keys = TicketKeys::new(keys.period, None, None);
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

/// Runs `work`, and overwrites the stack that it used. A link of the chain that was left there
/// would reveal every later key.
pub fn leaving_no_copy<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn apart<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = apart(work);
    apart(|| [0u64; 8 << 10].zeroize());
    result
}

/// Seals and opens the tickets of one site.
#[derive(Debug)]
pub struct SiteTicketer {
    pub audience: Digest,
    pub period: Duration,
}

impl ProducesTickets for SiteTicketer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        (2 * self.period).as_secs() as u32
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        // Reserve space for the tag, so that no reallocation leaves a plain copy behind.
        let mut ticket = Vec::with_capacity(plain.len() + 64);
        ticket.extend_from_slice(plain);
        KEYS.read().as_ref()?.current.seal(&self.audience.0, &mut ticket, 0);
        Some(ticket)
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let keys = KEYS.read();
        let TicketKeys { current, next, retired, .. } = keys.as_ref()?;
        let mut keys =
            [current].into_iter().chain(retired.iter().map(|(key, _)| key)).chain([next]);
        keys.find_map(|key| key.open(&self.audience.0, &mut ticket.to_vec()).map(<[u8]>::to_vec))
    }
}
