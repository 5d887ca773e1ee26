//! What the core asks of an image.

use std::sync::Arc;

use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::receipt::{Action, Subject, result_digest};
use donjon_protocol::session::Answer;
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Contents, Part};
use minicbor::{Decode, Encode};

use crate::Enclave;
use crate::link::Link;
use crate::seats::Lease;

/// The parts of one workload, with their paths already checked.
pub type Parts<'a> = &'a mut dyn Iterator<Item = Result<Vec<Part>, Fault>>;

/// What one `deploy` or `run` brought.
#[derive(Clone, Encode, Decode)]
pub struct Deployment {
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub contents: Contents,
}

/// When the workload ends, the image calls [`Enclave::exited`].
pub trait Image: Sync {
    /// Lays out a deployment, and runs none of it.
    fn unpack(&self, id: u64, parts: Parts) -> Result<(), Fault>;

    /// Frees what `unpack` laid out.
    fn discard(&self, id: u64);

    /// Starts the program of a `run`.
    fn run(&self, program: &Deployment, arguments: &[String]) -> Result<(), Fault>;

    /// Brings up a named enclave's deployments, oldest first. Returns when they can be called.
    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault>;

    /// Adds code to what is running. Code that is rejected changes nothing.
    fn load(&self, deployment: &Deployment) -> Result<(), Fault>;

    /// Starts a call, enforces the time limit on it, and answers through `responder`.
    fn call(&self, call: Call, responder: Responder);

    /// Asks the workload to end in good order. Gives false if nothing is running.
    fn stop(&self) -> bool;

    /// Ends the process without running the workload's exit handlers.
    fn terminate(&self, status: i32) -> !;
}

pub struct Call {
    pub function: String,
    pub arguments: Vec<Value>,
    /// Whether the caller could as well deploy code. If not, arguments must stay mere data.
    pub may_run_code: bool,
}

/// Answers one call, from any thread, without blocking.
pub struct Responder {
    pub(crate) enclave: &'static Enclave,
    pub(crate) link: Arc<Link>,
    pub(crate) id: u64,
    /// What a receipt, if one was asked for, commits to besides the result.
    pub(crate) receipt: Option<Vec<(Subject, Digest)>>,
    pub(crate) lease: Lease,
}

impl Responder {
    pub fn respond(self, result: Result<Value, Fault>) {
        let answer = result.map_or_else(Answer::Fault, |value| {
            let receipt = self.receipt.map(|mut subjects| {
                subjects.push((Subject::Output, result_digest(&value)));
                self.enclave.signer.receipt(Action::Call, subjects)
            });
            Answer::Returned(value, receipt)
        });
        self.link.send(self.id, answer);
        self.link.release_when_flushed(self.lease);
    }
}
