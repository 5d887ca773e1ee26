//! The core's side of `donjon_agent`, the Erlang process that runs calls.

use std::collections::BTreeMap;

use donjon_core::{Invocation, Responder};
use donjon_erlang_terms as term;
use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{MAX_ENCODED_VALUE, MAX_VALUE};
use donjon_protocol::text::Size;
use donjon_protocol::value::Value;
use parking_lot::{Condvar, Mutex};

use crate::nif::ErlNifPid;

pub static AGENT: Agent = Agent {
    calls: Mutex::new(PendingCalls { process: None, last_id: 0, waiting: BTreeMap::new() }),
    attached: Condvar::new(),
};

pub struct Agent {
    calls: Mutex<PendingCalls>,
    attached: Condvar,
}

struct PendingCalls {
    process: Option<ErlNifPid>,
    last_id: i64,
    waiting: BTreeMap<i64, Responder>,
}

/// The numbers that `donjon_agent.erl` gives to how a call ended.
const RETURNED: i64 = 0;
const TIMED_OUT: i64 = 2;
const REFUSED: i64 = 3;

impl Agent {
    /// The node has booted, perhaps anew after `init:restart`.
    pub fn attach(&self, process: ErlNifPid) {
        let mut calls = self.calls.lock();
        calls.process = Some(process);
        for responder in std::mem::take(&mut calls.waiting).into_values() {
            responder.respond(Err(Fault::failed("the node restarted during the call")));
        }
        self.attached.notify_all();
    }

    /// Waits until the node has booted, but not for the answer.
    pub fn call(&self, call: Invocation, responder: Responder) {
        let (id, process) = {
            let mut calls = self.calls.lock();
            self.attached.wait_while(&mut calls, |calls| calls.process.is_none());
            calls.last_id += 1;
            let id = calls.last_id;
            calls.waiting.insert(id, responder);
            (id, calls.process)
        };
        let milliseconds = call.timeout.map(|limit| limit.as_millis().min(u32::MAX.into()) as i64);
        // The arguments stay encoded, so that bad ones fail in the call's own process.
        let message = Value::Tuple(vec![
            Value::Atom("call".into()),
            id.into(),
            Value::Text(call.function),
            Value::Bytes(term::encode(&Value::List(call.arguments))),
            Value::Bool(call.may_run_code),
            Value::Bool(call.own_code_only),
            milliseconds.map_or(Value::Atom("infinity".into()), Value::from),
        ]);
        if !process.is_some_and(|process| process.send(&term::encode(&message))) {
            self.answer(id, || Err(Fault::interrupted("the node is not taking calls")));
        }
    }

    pub fn respond(&self, id: i64, outcome: i64, body: &[u8]) {
        self.answer(id, || match outcome {
            RETURNED if body.len() > MAX_ENCODED_VALUE => {
                Err(Fault::limit(format!("the result is larger than {}", Size(MAX_VALUE as u64))))
            }
            RETURNED => decode(body).map_err(Fault::limit),
            REFUSED => Err(Fault::refused(String::from_utf8_lossy(body))),
            TIMED_OUT => Err(donjon_workload::identity().limits.time_fault()),
            _ => Err(Fault::failed(String::from_utf8_lossy(body))),
        });
    }

    fn answer(&self, id: i64, result: impl FnOnce() -> Result<Value, Fault>) {
        let responder = self.calls.lock().waiting.remove(&id);
        if let Some(responder) = responder {
            responder.respond(result());
        }
    }

    /// Gives false if the node has not booted.
    pub fn stop(&self) -> bool {
        let process = self.calls.lock().process;
        process.is_some_and(|process| process.send(&term::encode(&Value::Atom("stop".into()))))
    }
}
