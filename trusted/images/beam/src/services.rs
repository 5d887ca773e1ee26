//! The work behind `donjon_enclave.erl`: identity, evidence and sealed storage.

use std::sync::OnceLock;

use donjon_core::store::Table;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::value::Value;
use parking_lot::Mutex;

use crate::enclave;

/// Gives `ok`, `{ok, Value}` or `{error, {Kind, Message}}`.
pub fn serve(operation: &[u8], key: &[u8], data: &[u8]) -> Value {
    match perform(operation, key, data) {
        Ok(None) => atom("ok"),
        Ok(Some(value)) => Value::Tuple(vec![atom("ok"), value]),
        Err(fault) => {
            let kind = atom(if fault.kind == FaultKind::Limit { "limit" } else { "failed" });
            Value::Tuple(vec![atom("error"), Value::Tuple(vec![kind, Value::Text(fault.message)])])
        }
    }
}

fn perform(operation: &[u8], key: &[u8], data: &[u8]) -> Result<Option<Value>, Fault> {
    Ok(match operation {
        b"identity" => Some(identity()),
        b"evidence" => Some(Value::Bytes(enclave().evidence_for(data)?)),
        b"store" => table()?.put(key, data).map(|()| None)?,
        b"delete" => table()?.delete(key).map(|_| None)?,
        b"fetch" => Some(table()?.get(key).map_or(Value::Null, |it| Value::Bytes(it.to_vec()))),
        b"keys" => {
            let mut keys = Vec::new();
            table()?.for_each(b"", |key, _| {
                keys.push(Value::Bytes(key.into()));
                true
            });
            Some(Value::List(keys))
        }
        _ => return Err(Fault::failed("there is no such operation")),
    })
}

fn identity() -> Value {
    let identity = &enclave().identity;
    Value::Map(vec![
        (atom("name"), identity.name.as_ref().map_or(Value::Null, |name| name.as_str().into())),
        (atom("owner"), Value::Text(identity.owner.to_string())),
        (atom("platform"), Value::Atom(identity.platform.to_string())),
        (atom("runtime"), identity.runtime.as_str().into()),
        (atom("pinned"), Value::Bool(identity.pin.is_some())),
    ])
}

fn table() -> Result<&'static Table, Fault> {
    static TABLE: OnceLock<Table> = OnceLock::new();
    static OPENING: Mutex<()> = Mutex::new(());
    if enclave().identity.name.is_none() {
        return Err(Fault::failed("a run keeps no state; use `donjon start` for sealed storage"));
    }
    let _once = OPENING.lock();
    match TABLE.get() {
        Some(table) => Ok(table),
        None => Table::open(enclave().store()?, "erlang").map(|table| TABLE.get_or_init(|| table)),
    }
}

fn atom(name: &str) -> Value {
    Value::Atom(name.into())
}
