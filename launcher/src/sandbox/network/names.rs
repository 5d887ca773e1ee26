//! The addresses that the host names in the rules stand for.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_protocol::network::Transport;
use parking_lot::Mutex;

use super::{NetworkPolicy, Routes};
use crate::dns;

/// How long an address stays allowed after a name last resolved to it. Programs keep the addresses
/// that they have looked up.
const ADDRESS_LIFE: Duration = Duration::from_secs(600);
/// A name is not looked up again for a refused address within this time.
const FRESH: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 256;

#[derive(Default)]
struct KnownAddresses {
    /// Each with the time that it was last seen, the oldest first.
    addresses: Vec<(IpAddr, Instant)>,
    looked_up: Option<Instant>,
}

pub enum RuleDecision {
    Allowed,
    Refused,
    /// It depends on what these names stand for now.
    LookUp(Vec<String>),
}

/// Shared by the relay and the name server.
pub struct Names {
    policy: Arc<NetworkPolicy>,
    /// The routes of the host's network namespace.
    routes: Routes,
    names: Mutex<BTreeMap<String, KnownAddresses>>,
}

impl Names {
    pub fn new(policy: Arc<NetworkPolicy>, routes: Routes) -> Self {
        let names =
            policy.hosts(|_| true).into_iter().map(|name| (name, KnownAddresses::default()));
        Self { names: Mutex::new(names.collect()), policy, routes }
    }

    /// Decides by the addresses that are known already, without a lookup.
    pub fn allows(&self, transport: Transport, to: SocketAddr) -> bool {
        let has_address = |name: &str, address| {
            let is_recent =
                |(it, seen): &(IpAddr, Instant)| *it == address && seen.elapsed() < ADDRESS_LIFE;
            self.names.lock().get(name).is_some_and(|name| name.addresses.iter().any(is_recent))
        };
        self.policy.allows(transport, to, has_address, |it| self.routes.is_own(it))
    }

    pub fn judge(&self, transport: Transport, to: SocketAddr) -> RuleDecision {
        if self.allows(transport, to) {
            return RuleDecision::Allowed;
        }
        if !self.policy.allows(transport, to, |_, _| true, |_| false) {
            return RuleDecision::Refused;
        }
        let (known, names) =
            (self.names.lock(), self.policy.hosts(|it| it.contains(transport, to.port())));
        let is_fresh =
            |name: &KnownAddresses| name.looked_up.is_some_and(|it| it.elapsed() < FRESH);
        let stale: Vec<_> =
            names.into_iter().filter(|it| !known.get(it).is_some_and(is_fresh)).collect();
        if stale.is_empty() { RuleDecision::Refused } else { RuleDecision::LookUp(stale) }
    }

    /// It blocks, and must run in the host's namespace.
    pub fn look_up(&self, name: &str) {
        self.record(name, &dns::addresses_of(name).unwrap_or_default());
    }

    /// A name that is in no rule is not kept.
    pub fn record(&self, name: &str, addresses: &[IpAddr]) {
        let (mut names, now) = (self.names.lock(), Instant::now());
        let Some(name) = names.get_mut(&name.to_ascii_lowercase()) else { return };
        name.looked_up = Some(now);
        name.addresses.retain(|(known, _)| !addresses.contains(known));
        name.addresses.extend(addresses.iter().map(|address| (*address, now)));
        name.addresses.drain(..name.addresses.len().saturating_sub(MAX_ADDRESSES));
    }
}
