//! The globals: sealed, restored, exported and imported.

mod capture;
mod prototypes;
mod rebuild;
mod ties;

use donjon_core::ServiceRequest;
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::Fault;
use donjon_protocol::lua::state::{Body, GlobalsCommand, GlobalsReport, Graph, Object};
use donjon_protocol::session::MAX_VALUE;
use donjon_protocol::text::Size;
use donjon_protocol::value::Value;
use donjon_workload::{ask, identity};
use minicbor::{Decode, Encode};

use self::ties::Tie;
use crate::c::interrupt;
use crate::vm::{Vm, fault};

#[derive(Encode, Decode)]
pub struct GlobalsSnapshot {
    #[n(0)]
    pub last_deployment: u64,
    #[n(1)]
    graph: Graph,
    #[n(2)]
    ties: Vec<Tie>,
}

impl Stored for GlobalsSnapshot {
    const FORMAT: &'static str = "Lua 5.4 snapshot";
}

impl GlobalsSnapshot {
    /// A pinned enclave has none: its owner could have sealed one elsewhere, with any code in it.
    pub fn sealed() -> Result<Option<Self>, Fault> {
        if identity().pin.is_some() {
            return Ok(None);
        }
        let Value::Bytes(bytes) = ask(ServiceRequest::ReadSnapshot)? else { return Ok(None) };
        Self::from_stored(&bytes).map(Some).map_err(Fault::state)
    }

    fn seal(&self) -> Result<(), Fault> {
        ask(ServiceRequest::WriteSnapshot(self.to_stored().into())).map(drop)
    }
}

fn is_c(function: &mlua::Function) -> bool {
    function.info().what == "C"
}

impl Vm {
    pub fn run_command(
        &self,
        command: GlobalsCommand,
        last_deployment: u64,
    ) -> Result<GlobalsReport, Fault> {
        let summary = |graph: Graph| GlobalsReport {
            globals: graph.globals.len() as u64,
            graph: Graph { left_behind: graph.left_behind, ..Graph::default() },
        };
        match command {
            GlobalsCommand::Snapshot { partial } => {
                let (graph, ties) = self.capture(true)?;
                let snapshot = GlobalsSnapshot { last_deployment, graph, ties };
                if partial || snapshot.graph.left_behind.is_empty() {
                    snapshot.seal()?;
                }
                Ok(summary(snapshot.graph))
            }
            GlobalsCommand::Restore => {
                let missing =
                    || Fault::missing("there is no snapshot; `donjon state snapshot` seals one");
                let snapshot = GlobalsSnapshot::sealed()?.ok_or_else(missing)?;
                self.restore(&snapshot).map(|()| summary(snapshot.graph))
            }
            GlobalsCommand::Export => {
                let (graph, _) = self.capture(false)?;
                if minicbor::to_vec(&graph).is_ok_and(|bytes| bytes.len() > MAX_VALUE) {
                    let limit = Size(MAX_VALUE as u64);
                    return Err(Fault::limit(format!("the globals take more than {limit}")));
                }
                Ok(GlobalsReport { globals: graph.globals.len() as u64, graph })
            }
            GlobalsCommand::Import(graph) => {
                let is_bytecode =
                    |it: &Object| matches!(it, Object::Function(Body::Compiled(_), _));
                if graph.objects.iter().any(is_bytecode) {
                    return Err(Fault::refused("an enclave takes no bytecode"));
                }
                self.rebuild(&graph, &[], false).map(|()| summary(graph))
            }
        }
    }

    pub fn restore(&self, snapshot: &GlobalsSnapshot) -> Result<(), Fault> {
        self.rebuild(&snapshot.graph, &snapshot.ties, true)
    }

    /// Runs `work` with finalizers and hooks off, so that no script's code runs meanwhile.
    fn with_scripts_paused<T>(&self, work: impl FnOnce() -> mlua::Result<T>) -> Result<T, Fault> {
        let was_running = self.lua.gc_is_running();
        self.lua.gc_stop();
        let result = interrupt::without_hook(self.main, work);
        if was_running {
            self.lua.gc_restart();
        }
        result.map_err(fault)
    }
}
