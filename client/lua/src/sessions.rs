//! Each thread's sessions, by the enclave's name. They are opened when first needed.

use std::cell::RefCell;

use donjon_protocol::fault::FaultKind;
use donjon_protocol::identity::Name;
use donjon_protocol::lua;
use donjon_protocol::value::Value;
use donjon_session::pool::{PoolRules, SessionPool};
use donjon_session::{Caller, Error, Result, Session};

/// The function's results, or what it raised.
pub type CallResult = std::result::Result<Vec<Value>, Value>;

/// [`with_session`] checks all of a thread's pools for a fork, so that a child also closes its
/// sessions with enclaves that it never calls.
const POOL_RULES: PoolRules =
    PoolRules { max_sessions: 1, checks_for_fork: false, probe_limit: None };

thread_local! {
    static POOLS: RefCell<Vec<(String, SessionPool)>> = const { RefCell::new(Vec::new()) };
}

/// Attests the enclave afresh.
pub fn connect(enclave: &str) -> Result<()> {
    POOLS.with_borrow_mut(|pools| pools.retain(|(name, _)| name != enclave));
    with_session(enclave, |_| Ok(()))
}

pub fn call(enclave: &str, function: &str, arguments: Vec<Value>) -> Result<CallResult> {
    with_session(enclave, |session| match session.call(function, arguments, false) {
        Ok((results, _)) => Ok(Ok(lua::unpack_results(results))),
        Err(Error::Enclave(fault)) if fault.kind == FaultKind::Failed => {
            Ok(Err(fault.raised.map_or(Value::Text(fault.message), |raised| *raised)))
        }
        Err(error) => Err(error),
    })
}

/// Calls the function once for each list of arguments, all in one request.
pub fn batch(enclave: &str, function: &str, mut calls: Vec<Value>) -> Result<Vec<CallResult>> {
    let count = calls.len();
    calls.insert(0, Value::Atom(lua::EACH.into()));
    let outcome = |it| match it {
        Value::Tuple(results) => Some(Ok(results)),
        Value::List(mut raised) => raised.pop().map(Err),
        _ => None,
    };
    match with_session(enclave, |session| session.call(function, calls, false))?.0 {
        Value::List(all) if all.len() == count => all.into_iter().map(outcome).collect(),
        _ => None,
    }
    .ok_or_else(|| {
        Error::Input(format!("`{enclave}` gave no answer to a batch; is it a Lua enclave?"))
    })
}

/// Any error closes the session. The call is not made again, because it may have taken effect.
fn with_session<T>(enclave: &str, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    let connect = || {
        let name: Name = enclave.parse().map_err(|why| Error::Input(format!("{why}")))?;
        Caller::find(&name)?.connect()
    };
    POOLS.with_borrow_mut(|pools| {
        pools.retain_mut(|(_, pool)| {
            pool.close_inherited();
            !pool.is_empty()
        });
        let index = pools.iter().position(|(name, _)| name == enclave).unwrap_or_else(|| {
            pools.push((enclave.into(), SessionPool::new(POOL_RULES)));
            pools.len() - 1
        });
        pools[index].1.run(connect, |session| work(session).map(Ok))
    })
}
