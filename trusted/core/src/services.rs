//! All that a workload can ask of the core. The workload may be hostile.

use std::sync::Arc;

use donjon_protocol::encoding::{Bytes, decode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::value::Value;
use minicbor::{Decode, Encode};

use crate::Enclave;
use donjon_store::SealedTable;

const SNAPSHOT: &str = "lua-globals";

#[derive(Encode, Decode)]
pub enum ServiceRequest {
    /// Evidence for a statement of the workload's own.
    #[n(0)]
    Evidence(#[n(0)] Bytes),
    /// A value from sealed storage, or null.
    #[n(1)]
    Get(#[n(0)] Bytes),
    #[n(2)]
    Put(#[n(0)] Bytes, #[n(1)] Bytes),
    #[n(3)]
    Delete(#[n(0)] Bytes),
    /// A list of the keys in sealed storage.
    #[n(4)]
    Keys,
    /// The sealed snapshot of Lua's globals, or null.
    #[n(5)]
    ReadSnapshot,
    #[n(6)]
    WriteSnapshot(#[n(0)] Bytes),
    /// A module from the owner of a run, as a list of its file's name and its bytes, or null.
    #[n(7)]
    Need(#[n(0)] String),
    /// Has the image told of the roster again.
    #[n(8)]
    Roster,
    /// A roster that another node has passed on. One that is not the owner's counts for nothing.
    #[n(9)]
    HearOf(#[n(0)] Bytes),
    /// Connects to the member with this node name.
    #[n(10)]
    Dial(#[n(0)] String),
}

impl Enclave {
    pub fn serve_workload(&'static self, service: ServiceRequest) -> Result<Value, Fault> {
        match service {
            ServiceRequest::Evidence(statement) => {
                return self.evidence_for(&statement).map(Value::Bytes);
            }
            ServiceRequest::Get(key) => {
                let value = self.storage()?.get(&key);
                return Ok(value.map_or(Value::Null, |it| Value::Bytes(it.to_vec())));
            }
            ServiceRequest::Put(key, value) => self.storage()?.put(&key, &value)?,
            ServiceRequest::Delete(key) => _ = self.storage()?.delete(&key)?,
            ServiceRequest::Keys => {
                let mut keys = Vec::new();
                self.storage()?.for_each(b"", |key, _| {
                    keys.push(Value::Bytes(key.into()));
                    true
                });
                return Ok(Value::List(keys));
            }
            ServiceRequest::ReadSnapshot if self.store()?.size(SNAPSHOT) > 0 => {
                let records = self.store()?.read(SNAPSHOT).collect::<Result<Vec<_>, _>>()?;
                return Ok(Value::Bytes(records.concat()));
            }
            ServiceRequest::ReadSnapshot => {}
            ServiceRequest::WriteSnapshot(bytes) => self.store()?.replace(SNAPSHOT, &bytes)?,
            ServiceRequest::Need(module) => {
                if let Some((name, bytes)) = self.need(&module) {
                    return Ok(Value::List(vec![Value::Text(name), Value::Bytes(bytes.into())]));
                }
            }
            ServiceRequest::Roster => self.announce_roster(),
            ServiceRequest::HearOf(roster) => {
                self.hear_of(decode(&roster).map_err(Fault::failed)?)?
            }
            ServiceRequest::Dial(node) => self.dial_node(&node),
        }
        Ok(Value::Null)
    }

    fn storage_name(&self) -> &'static str {
        if self.identity.kind == Kind::Beam { "erlang" } else { "native" }
    }

    pub(crate) fn storage_journal(&self) -> String {
        format!("table-{}", self.storage_name())
    }

    fn storage(&'static self) -> Result<Arc<SealedTable>, Fault> {
        if self.identity.name.is_none() {
            let advice = "a run keeps no state; use `donjon start` for sealed storage";
            return Err(Fault::failed(advice));
        }
        let mut storage = self.storage.lock();
        if let Some(table) = &*storage {
            return Ok(table.clone());
        }
        let table = SealedTable::open(self.store()?, self.storage_name())?;
        Ok(storage.insert(table.within(self.identity.limits.memory).into()).clone())
    }
}
