//! The work behind `donjon_enclave.erl`: identity, evidence and sealed storage.

use donjon_core::ServiceRequest;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::value::Value;
use donjon_workload::ask;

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
    let (key, data) = (key.to_vec().into(), data.to_vec().into());
    match operation {
        b"identity" => Ok(Some(identity())),
        b"evidence" => ask(ServiceRequest::Evidence(data)).map(Some),
        b"store" => ask(ServiceRequest::Put(key, data)).map(|_| None),
        b"delete" => ask(ServiceRequest::Delete(key)).map(|_| None),
        b"fetch" => ask(ServiceRequest::Get(key)).map(Some),
        b"keys" => ask(ServiceRequest::Keys).map(Some),
        _ => Err(Fault::failed("there is no such operation")),
    }
}

fn identity() -> Value {
    let identity = donjon_workload::identity();
    Value::Map(vec![
        (atom("name"), identity.name.as_ref().map_or(Value::Null, |name| name.as_str().into())),
        (atom("owner"), Value::Text(identity.owner.to_string())),
        (atom("platform"), Value::Atom(identity.platform.to_string())),
        (atom("runtime"), identity.runtime.as_str().into()),
        (atom("pinned"), Value::Bool(identity.pin.is_some())),
    ])
}

fn atom(name: &str) -> Value {
    Value::Atom(name.into())
}
