//! What the core asks of an image.

use std::net::TcpStream;
use std::sync::Arc;

use donjon_protocol::cluster::Member;
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::receipt::{Action, Subject, result_digest};
use donjon_protocol::session::Answer;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Contents, Part};
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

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
    fn unpack(&self, _id: u64, _parts: Parts) -> Result<(), Fault> {
        Err(lacks("takes no code"))
    }

    /// Frees what `unpack` laid out.
    fn discard(&self, _id: u64) {}

    /// Starts the program of a `run`.
    fn run(&self, _program: &Deployment, _arguments: &[String]) -> Result<(), Fault> {
        Err(lacks("runs no program"))
    }

    /// Brings up a named enclave's deployments, oldest first. Returns when they can be called.
    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault>;

    /// Adds code to what is running. Code that is rejected changes nothing.
    fn load(&self, _deployment: &Deployment) -> Result<(), Fault> {
        Err(lacks("takes no code"))
    }

    /// Whether what `load` has passed, or a roster, can take effect only in a new process.
    fn wants_restart(&self) -> bool {
        false
    }

    /// Starts a call, enforces the time limit on it, and answers through `responder`.
    /// It runs on the session's own thread.
    fn call(&self, _call: Call, responder: Responder) {
        responder.respond(Err(lacks("has no functions to call")));
    }

    /// The request has been permitted. The caller may learn only of labels that are `visible`.
    fn key(
        &self,
        _request: KeyRequest,
        _visible: &dyn Fn(&str) -> bool,
    ) -> Result<KeyAnswer, Fault> {
        Err(lacks("holds no keys"))
    }

    /// Answers a message of the image's own, from the owner of an enclave that is not pinned.
    fn command(&self, _message: &[u8]) -> Result<Vec<u8>, Fault> {
        Err(lacks("has no such command"))
    }

    /// Each key's label, and the hash of its public part.
    fn keys(&self) -> Result<Vec<(String, Digest)>, Fault> {
        Err(lacks("holds no keys"))
    }

    /// A whole key, which the core seals for another replica.
    fn export_key(&self, _label: &str) -> Result<Zeroizing<Vec<u8>>, Fault> {
        Err(lacks("holds no keys"))
    }

    fn import_key(&self, _exported: &[u8]) -> Result<(), Fault> {
        Err(lacks("holds no keys"))
    }

    /// The name that its node would have in a cluster, if it has a node.
    fn node(&self) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    fn roster_changed(&self) {}

    /// Takes the connection of another node, which has proved its key. It must not block.
    fn welcome(&self, _member: &Member, _socket: TcpStream, _tls: Tls) {}

    /// Takes what [`Enclave::dial_peer`] asked for. It must not block.
    fn dialled(&self, _ticket: u64, _socket: TcpStream) {}

    /// Of the threads that serve sessions.
    fn stack_size(&self) -> usize {
        crate::SMALL_STACK
    }

    /// Asks the workload to end in good order. Gives false if nothing is running.
    fn stop(&self) -> bool {
        false
    }

    /// Ends the process without running the workload's exit handlers.
    fn terminate(&self, status: i32) -> ! {
        std::process::exit(status)
    }
}

fn lacks(ability: &str) -> Fault {
    Fault::failed(format!("a {} enclave {ability}", crate::enclave().identity.kind))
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
