//! The workload's sealed storage: a table of keys and values, beside `/data`.

use std::sync::Arc;

use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Kind};
use donjon_store::SealedTable;
use parking_lot::Mutex;

use crate::state::StateTracker;

pub struct WorkloadStorage {
    identity: &'static Identity,
    state: &'static StateTracker,
    /// Opened at its first use.
    table: Mutex<Option<Arc<SealedTable>>>,
}

impl WorkloadStorage {
    pub fn new(identity: &'static Identity, state: &'static StateTracker) -> Self {
        Self { identity, state, table: Mutex::default() }
    }

    fn name(&self) -> &'static str {
        if self.identity.kind == Kind::Beam { "erlang" } else { "native" }
    }

    pub fn journal(&self) -> String {
        format!("table-{}", self.name())
    }

    pub fn table(&self) -> Result<Arc<SealedTable>, Fault> {
        if self.identity.name.is_none() {
            let advice = "a run keeps no state; use `donjon start` for sealed storage";
            return Err(Fault::failed(advice));
        }
        let mut open = self.table.lock();
        if let Some(table) = &*open {
            return Ok(table.clone());
        }
        let table = SealedTable::open(self.state.store()?, self.name())?;
        Ok(open.insert(table.within(self.identity.limits.memory).into()).clone())
    }

    /// The next use reads the table from its journal again.
    pub fn close(&self) {
        *self.table.lock() = None;
    }
}
