//! Finds an enclave. Connections to the same one share a pool, since a token has few sessions.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use donjon_erlang_bridge::{Failure, Pending, Pool};
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::Name;
use donjon_session::Caller;
use donjon_session::record::Trust;
use parking_lot::Mutex;
use rustler::{Encoder, NifTuple, ResourceArc, Term};

use crate::Connection;
use crate::reply::{defer, failure};

static POOLS: Mutex<BTreeMap<[u8; 32], Weak<Pool>>> = Mutex::new(BTreeMap::new());

#[derive(NifTuple)]
struct Target {
    name: String,
    token: Option<String>,
    address: Option<String>,
    policy: Option<String>,
    simulated_host: Option<String>,
}

/// Gives `{Connection, {pending, Ticket}}`, or an error.
#[rustler::nif(schedule = "DirtyIo")]
fn open<'a>(tag: Term<'a>, target: Target) -> Term<'a> {
    match target.caller() {
        Ok(caller) => {
            let pool = pool(&target, caller);
            let attested = defer(&pool, Pending::connection(), tag);
            (ResourceArc::new(Connection(pool)), attested).encode(tag.get_env())
        }
        Err(why) => failure(tag.get_env(), &why),
    }
}

fn pool(target: &Target, caller: Caller) -> Arc<Pool> {
    let Target { name, token, address, policy, simulated_host } = target;
    let key = Digest::labelled("donjon pool 1", &(name, token, address, policy, simulated_host)).0;
    let mut pools = POOLS.lock();
    if let Some(pool) = pools.get(&key).and_then(Weak::upgrade) {
        // The enclave may have been removed and made anew, with another token.
        pool.renew(caller);
        return pool;
    }
    let pool = Pool::new(caller);
    pools.retain(|_, pool| pool.strong_count() > 0);
    pools.insert(key, Arc::downgrade(&pool));
    pool
}

impl Target {
    fn caller(&self) -> Result<Caller, Failure> {
        let name: Name = self.name.parse().map_err(badarg)?;
        let mut caller = match &self.token {
            Some(token) => Caller::with_token(token).map_err(badarg)?,
            None => Caller::find(&name)?,
        };
        if *caller.name() != name {
            return Err(badarg(format!("the token is for `{}`, not `{name}`", caller.name())));
        }
        if let Some(address) = &self.address {
            caller = caller.at(address);
        }
        if self.policy.is_some() || self.simulated_host.is_some() {
            let host = self.simulated_host.as_deref().map(|key| key.trim().parse()).transpose();
            let policy = self.policy.clone().map(|text| text.into_bytes().into());
            caller = caller.trusting(Trust { policy, simulated_host: host.map_err(badarg)? });
        }
        Ok(caller)
    }
}

fn badarg(why: impl ToString) -> Failure {
    Failure::new("badarg", why)
}
