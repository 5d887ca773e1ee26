//! The sessions that are open, and how many each caller may have at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::identity::{Identity, Limits};
use parking_lot::Mutex;

use crate::access::Principal;
use crate::allowance::Allowance;
use crate::link::TlsLink;

const OWNER_SESSIONS: usize = 32;
const STRANGER_SESSIONS: usize = 4;

pub struct OpenSessions {
    /// All strangers are under `None`.
    by_caller: Mutex<BTreeMap<Option<PublicKey>, CallerSessions>>,
    owner: PublicKey,
    /// How many sessions all callers may have together. One caller may have half of them.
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
        Self { by_caller: Mutex::default(), owner, capacity, limits }
    }

    /// The owner's sessions are counted apart from the callers', and all strangers share a few.
    pub fn has_room_for(&self, caller: &Principal) -> bool {
        let by_caller = self.by_caller.lock();
        let used = |key| by_caller.get(&key).map_or(0, |sessions| sessions.links.len());
        let all: usize = by_caller.values().map(|sessions| sessions.links.len()).sum();
        let by_callers = all - used(None) - used(Some(self.owner));
        match caller {
            Principal::Owner(key) => used(Some(*key)) < OWNER_SESSIONS,
            Principal::Granted(key, _) => {
                used(Some(*key)) < self.capacity / 2 && by_callers < self.capacity
            }
            Principal::Stranger(_) => used(None) < STRANGER_SESSIONS,
        }
    }

    pub fn add(&self, caller: &Principal, link: &Arc<TlsLink>) -> Arc<Allowance> {
        let mut by_caller = self.by_caller.lock();
        let sessions = by_caller.entry(key_of(caller)).or_insert_with(|| CallerSessions {
            links: Vec::new(),
            allowance: Allowance::within(&self.limits),
        });
        sessions.links.push(link.clone());
        sessions.allowance.clone()
    }

    pub fn remove(&self, caller: &Principal, link: &Arc<TlsLink>) {
        let mut by_caller = self.by_caller.lock();
        if let Some(sessions) = by_caller.get_mut(&key_of(caller)) {
            sessions.links.retain(|other| !Arc::ptr_eq(other, link));
        }
        // Calls that outlive their sessions still count against the allowance.
        by_caller.retain(|_, sessions| {
            !sessions.links.is_empty() || Arc::strong_count(&sessions.allowance) > 1
        });
    }

    pub fn links(&self, of: impl Fn(&PublicKey) -> bool) -> Vec<Arc<TlsLink>> {
        let by_caller = self.by_caller.lock();
        let accounts = by_caller.iter().filter(|(key, _)| key.as_ref().is_some_and(&of));
        accounts.flat_map(|(_, sessions)| sessions.links.clone()).collect()
    }
}

fn key_of(caller: &Principal) -> Option<PublicKey> {
    match caller {
        Principal::Owner(key) | Principal::Granted(key, _) => Some(*key),
        Principal::Stranger(_) => None,
    }
}
