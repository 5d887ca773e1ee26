//! All that a workload can ask of the core. The workload may be hostile.

use donjon_protocol::encoding::{Bytes, decode};
use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;
use minicbor::{Decode, Encode};

use crate::cluster::ClusterState;
use crate::common::CommonParts;
use crate::evidence::Attester;
use crate::peers::PeerConnector;
use crate::run::RunSlot;
use crate::storage::WorkloadStorage;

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
    /// Asks the core to announce the roster to the image again.
    #[n(8)]
    Roster,
    /// A roster that another node has passed on. It is refused unless the owner has signed it.
    #[n(9)]
    HearOf(#[n(0)] Bytes),
    /// Connects to the member with this node name.
    #[n(10)]
    Dial(#[n(0)] String),
}

pub struct WorkloadServices {
    pub(crate) common: CommonParts,
    pub(crate) attester: &'static Attester,
    pub(crate) storage: &'static WorkloadStorage,
    pub(crate) run: &'static RunSlot,
    pub(crate) cluster: &'static ClusterState,
    pub(crate) peers: &'static PeerConnector,
}

impl WorkloadServices {
    pub fn serve(&self, request: ServiceRequest) -> Result<Value, Fault> {
        let CommonParts { identity, state, .. } = self.common;
        match request {
            ServiceRequest::Evidence(statement) => {
                return self.attester.evidence_for(&statement).map(Value::Bytes);
            }
            ServiceRequest::Get(key) => {
                let value = self.storage.table()?.get(&key);
                return Ok(value.map_or(Value::Null, |it| Value::Bytes(it.to_vec())));
            }
            ServiceRequest::Put(key, value) => self.storage.table()?.put(&key, &value)?,
            ServiceRequest::Delete(key) => _ = self.storage.table()?.delete(&key)?,
            ServiceRequest::Keys => {
                let mut keys = Vec::new();
                self.storage.table()?.for_each(b"", |key, _| {
                    keys.push(Value::Bytes(key.into()));
                    true
                });
                return Ok(Value::List(keys));
            }
            ServiceRequest::ReadSnapshot if state.store()?.size(SNAPSHOT) > 0 => {
                let records = state.store()?.read(SNAPSHOT).collect::<Result<Vec<_>, _>>()?;
                return Ok(Value::Bytes(records.concat()));
            }
            ServiceRequest::ReadSnapshot => {}
            ServiceRequest::WriteSnapshot(bytes) => state.store()?.replace(SNAPSHOT, &bytes)?,
            ServiceRequest::Need(module) => {
                let run = self.run.get().filter(|_| identity.pin.is_none());
                if let Some((name, bytes)) = run.and_then(|it| it.request_module(&module)) {
                    return Ok(Value::List(vec![Value::Text(name), Value::Bytes(bytes.into())]));
                }
            }
            ServiceRequest::Roster => self.cluster.announce_roster(),
            ServiceRequest::HearOf(roster) => {
                self.cluster.hear_of(decode(&roster).map_err(Fault::failed)?)?
            }
            ServiceRequest::Dial(node) => self.peers.dial_node(&node),
        }
        Ok(Value::Null)
    }
}
