//! A named enclave on a machine of its own.

use donjon_tests::{Machine, Outcome, eventually};
use serde_json::Value;

pub const NAME: &str = "node";

pub struct Node {
    pub machine: Machine,
}

impl Node {
    pub fn start(runtime: &str, options: &[&str]) -> Self {
        let machine = Machine::default();
        let start = ["start", "beam", "--name", NAME, "--runtime", runtime];
        machine.donjon(&[&start, options].concat()).ok();
        Self { machine }
    }

    pub fn deploy(&self, arguments: &[&str]) -> Outcome {
        self.machine.donjon(&[&["deploy", NAME], arguments].concat())
    }

    /// Deploys `probe.erl`, which [`Self::eval`] needs.
    #[track_caller]
    pub fn add_probe(&self) {
        self.deploy(&[&self.machine.file("probe.erl", include_str!("erlang/probe.erl"))]).ok();
    }

    pub fn call(&self, function: &str, arguments: &[&str]) -> Outcome {
        self.machine.donjon(&[&["call", NAME, function], arguments].concat())
    }

    /// The value of Erlang expressions, evaluated inside.
    #[track_caller]
    pub fn eval(&self, expressions: &str) -> Value {
        self.call("probe:eval", &[&Value::from(expressions).to_string()]).json()
    }

    /// Leaves a mark in the emulator's memory, which a restart would lose.
    #[track_caller]
    pub fn mark(&self) {
        self.call("persistent_term:put", &[r#""mark""#, "true"]).ok();
    }

    #[track_caller]
    pub fn is_marked(&self) -> bool {
        self.call("persistent_term:get", &[r#""mark""#, "false"]).json() == true
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log has `{text}`"), || {
            self.machine.donjon(&["logs", NAME]).ok().contains(text).then_some(())
        });
    }
}
