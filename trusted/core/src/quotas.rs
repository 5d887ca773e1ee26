//! How many sessions, and how many bytes and items of requests, each caller may have at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::identity::{Identity, Limits};
use donjon_protocol::session::MAX_MESSAGE;
use parking_lot::{Condvar, Mutex};

use crate::access::Principal;
use crate::link::TlsLink;

const OWNERS: usize = 32;
const STRANGERS: usize = 4;
/// A small request can have a large answer, so their number is bounded too.
const CALLS_PER_CALLER: usize = 64;
/// An item may take one byte on the wire, and takes 32 in memory. So there is one for so many bytes.
const BYTES_PER_ITEM: usize = 16;

pub struct OpenSessions {
    taken: Mutex<BTreeMap<Option<PublicKey>, CallerSessions>>,
    owner: PublicKey,
    /// For all callers together. One of them may have half.
    capacity: usize,
    limits: Limits,
}

struct CallerSessions {
    links: Vec<Arc<TlsLink>>,
    allowance: Arc<Allowance>,
}

impl OpenSessions {
    pub fn new(identity: &Identity, capacity: usize) -> Self {
        let Identity { owner, limits, .. } = identity.clone();
        Self { taken: Mutex::default(), owner, capacity, limits }
    }

    /// The owner's seats are apart from the callers', and all strangers share a few.
    pub fn has_room_for(&self, caller: &Principal) -> bool {
        let taken = self.taken.lock();
        let used = |key| taken.get(&key).map_or(0, |account| account.links.len());
        let all: usize = taken.values().map(|account| account.links.len()).sum();
        let by_callers = all - used(None) - used(Some(self.owner));
        match caller {
            Principal::Owner(key) => used(Some(*key)) < OWNERS,
            Principal::Granted(key, _) => {
                used(Some(*key)) < self.capacity / 2 && by_callers < self.capacity
            }
            Principal::Stranger(_) => used(None) < STRANGERS,
        }
    }

    pub fn take(&self, caller: &Principal, link: &Arc<TlsLink>) -> Arc<Allowance> {
        let mut taken = self.taken.lock();
        let account = taken.entry(account_of(caller)).or_insert_with(|| CallerSessions {
            links: Vec::new(),
            allowance: Allowance::within(&self.limits),
        });
        account.links.push(link.clone());
        account.allowance.clone()
    }

    pub fn leave(&self, caller: &Principal, link: &Arc<TlsLink>) {
        let mut taken = self.taken.lock();
        if let Some(account) = taken.get_mut(&account_of(caller)) {
            account.links.retain(|other| !Arc::ptr_eq(other, link));
        }
        // Calls that outlive their sessions still count against the allowance.
        taken.retain(|_, account| {
            !account.links.is_empty() || Arc::strong_count(&account.allowance) > 1
        });
    }

    pub fn links(&self, of: impl Fn(&PublicKey) -> bool) -> Vec<Arc<TlsLink>> {
        let taken = self.taken.lock();
        let accounts = taken.iter().filter(|(key, _)| key.as_ref().is_some_and(&of));
        accounts.flat_map(|(_, account)| account.links.clone()).collect()
    }
}

fn account_of(caller: &Principal) -> Option<PublicKey> {
    match caller {
        Principal::Owner(key) | Principal::Granted(key, _) => Some(*key),
        Principal::Stranger(_) => None,
    }
}

#[derive(Default)]
struct Amount {
    bytes: usize,
    items: usize,
}

pub struct Allowance {
    free: Mutex<Amount>,
    /// The largest request, which takes all of it.
    request_limit: usize,
    returned: Condvar,
}

impl Allowance {
    pub fn within(limits: &Limits) -> Arc<Self> {
        let request_limit = MAX_MESSAGE.min(limits.memory as usize / 4);
        let free = Amount { bytes: request_limit, items: request_limit / BYTES_PER_ITEM };
        Arc::new(Self { free: free.into(), request_limit, returned: Condvar::new() })
    }

    pub fn request_limit(&self) -> usize {
        self.request_limit
    }

    /// The most items in a request.
    pub fn item_limit(&self) -> usize {
        self.request_limit / BYTES_PER_ITEM
    }

    /// Waits until the caller's earlier requests leave room for one of `size` bytes.
    pub fn lease(self: &Arc<Self>, size: usize) -> Reservation {
        let bytes = size.max(self.request_limit / CALLS_PER_CALLER);
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| free.bytes < bytes);
        free.bytes -= bytes;
        Reservation { allowance: Some(self.clone()), held: Amount { bytes, items: 0 } }
    }
}

#[derive(Default)]
pub struct Reservation {
    allowance: Option<Arc<Allowance>>,
    held: Amount,
}

impl Reservation {
    /// Waits likewise for room to decode the request. Whoever holds items waits for no more.
    pub fn add_items(&mut self, items: usize) {
        let Some(allowance) = &self.allowance else { return };
        let mut free = allowance.free.lock();
        allowance.returned.wait_while(&mut free, |free| free.items < items);
        free.items -= items;
        self.held.items += items;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(allowance) = &self.allowance {
            let mut free = allowance.free.lock();
            free.bytes += self.held.bytes;
            free.items += self.held.items;
            allowance.returned.notify_all();
        }
    }
}
