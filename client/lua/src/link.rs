//! Each thread's sessions, by the enclave's name. They are opened when first needed.

use std::cell::RefCell;

use donjon_protocol::fault::FaultKind;
use donjon_protocol::identity::Name;
use donjon_protocol::lua;
use donjon_protocol::value::Value;
use donjon_session::{Caller, Error, Result, Session};

/// The function's results, or what it raised.
pub type Outcome = std::result::Result<Vec<Value>, Value>;

thread_local! {
    static SESSIONS: RefCell<Vec<(Name, Session)>> = const { RefCell::new(Vec::new()) };
}

/// Attests the enclave afresh.
pub fn connect(enclave: &str) -> Result<()> {
    SESSIONS.with_borrow_mut(|sessions| sessions.retain(|(name, _)| name.as_str() != enclave));
    with_session(enclave, |_| Ok(()))
}

pub fn call(enclave: &str, function: &str, arguments: Vec<Value>) -> Result<Outcome> {
    with_session(enclave, |session| match session.call(function, arguments, false) {
        Ok((results, _)) => Ok(Ok(lua::unpack_results(results))),
        Err(Error::Enclave(fault)) if fault.kind == FaultKind::Failed => {
            Ok(Err(fault.raised.map_or(Value::Text(fault.message), |raised| *raised)))
        }
        Err(error) => Err(error),
    })
}

/// Calls the function once for each list of arguments, all in one request.
pub fn batch(enclave: &str, function: &str, mut calls: Vec<Value>) -> Result<Vec<Outcome>> {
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

/// A session that fails is dropped. The call is not made again, for it may have taken effect.
fn with_session<T>(enclave: &str, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    SESSIONS.with_borrow_mut(|sessions| {
        sessions.retain(|(_, session)| !session.is_inherited());
        let index = match sessions.iter().position(|(name, _)| name.as_str() == enclave) {
            Some(index) => index,
            None => {
                let name = enclave.parse().map_err(|why| Error::Input(format!("{why}")))?;
                let session = Caller::find(&name)?.connect()?;
                sessions.push((name, session));
                sessions.len() - 1
            }
        };
        work(&mut sessions[index].1).inspect_err(|_| drop(sessions.swap_remove(index)))
    })
}
