//! What the core asks of an image.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use donjon_protocol::crypto::Digest;
use donjon_protocol::deploy::{Check, Release};
use donjon_protocol::fault::Fault;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Contents, Part};
use minicbor::{Decode, Encode};
use zeroize::Zeroizing;

use crate::{ClusterEvent, DirectCalls, PeerNode, WorkloadSandbox, folder};

/// The parts of one workload, with their paths already checked.
pub type PartBatches<'a> = &'a mut dyn Iterator<Item = Result<Vec<Part>, Fault>>;

/// What one `deploy` or `run` brought.
#[derive(Clone, Encode, Decode)]
pub struct Deployment {
    #[n(0)]
    pub id: u64,
    #[n(1)]
    pub contents: Contents,
}

/// When a run ends, or a workload in the core's process, the image calls [`crate::Enclave::exited`].
pub trait Image: Sync {
    /// Where the workload runs, if that is apart from the core.
    fn sandbox(&self) -> Option<&dyn WorkloadSandbox> {
        None
    }

    /// Whether the workload's process takes calls straight from local callers.
    fn direct_calls(&self) -> Option<&dyn DirectCalls> {
        None
    }

    /// The workload in the sandbox has ended. Another boot may follow.
    fn ended(&self) {}

    /// Lays out a deployment, and runs none of it.
    fn unpack(&self, _id: u64, _parts: PartBatches) -> Result<(), Fault> {
        Err(lacks("takes no code"))
    }

    /// Frees what `unpack` laid out.
    fn discard(&self, _id: u64) {}

    /// Starts the program of a `run`.
    fn run(&self, _program: &Deployment, _arguments: &[String]) -> Result<(), Fault> {
        Err(lacks("runs no program"))
    }

    /// A file that a run has left in its working directory.
    fn result(&self, name: &str) -> Option<Box<dyn Read + '_>> {
        Some(Box::new(std::fs::File::open(format!("{}/{name}", folder::PATH)).ok()?))
    }

    /// Puts the files of a named enclave's deployments where they belong, before `boot`.
    fn install(&self, _deployments: &[Deployment]) -> Result<(), Fault> {
        Ok(())
    }

    /// Fails unless all that has just booted is up, and passes the check. Start-up code that is
    /// still running after `patience` is taken to be meant so.
    fn prove(&self, _patience: Duration, _check: Option<&Check>) -> Result<(), Fault> {
        Ok(())
    }

    /// What the running release says that it is.
    fn release(&self) -> Option<Release> {
        None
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
    fn call(&self, _call: Invocation, responder: Responder) {
        responder.respond(Err(lacks("has no functions to call")));
    }

    /// The request has been permitted.
    fn key(&self, _request: KeyRequest, _user: &KeyUser) -> Result<KeyAnswer, Fault> {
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

    fn cluster_event(&self, _event: ClusterEvent) {}

    /// Takes the connection to another node, which has proved its key. Without `tls`, the core
    /// does the encryption. It must not block.
    fn connected(&self, _peer: PeerNode, _socket: TcpStream, _tls: Option<Tls>) {}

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
    match crate::started() {
        Some(enclave) => Fault::failed(format!("a {} enclave {ability}", enclave.identity.kind)),
        None => Fault::failed(format!("this enclave {ability}")),
    }
}

#[derive(Encode, Decode)]
pub struct Invocation {
    #[n(0)]
    pub function: String,
    #[n(1)]
    pub arguments: Vec<Value>,
    /// Whether the caller could as well deploy code. If not, arguments must stay mere data.
    #[n(2)]
    pub may_run_code: bool,
    #[n(3)]
    pub timeout: Option<Duration>,
    /// Whether only a wildcard permits the call. That covers none of the runtime's own modules.
    #[n(4)]
    pub own_code_only: bool,
}

/// What a key store needs of the core to serve one request.
pub struct KeyUser<'a> {
    /// Whether the caller may know of the key with this label.
    pub sees: &'a dyn Fn(&str) -> bool,
    /// To be called once the key is found, and before it is used or changed.
    pub record_use: &'a dyn Fn() -> Result<(), Fault>,
}

/// Answers one call, from any thread.
pub struct Responder(Box<dyn FnOnce(Result<Value, Fault>) + Send>);

impl Responder {
    pub fn new(respond: impl FnOnce(Result<Value, Fault>) + Send + 'static) -> Self {
        Self(Box::new(respond))
    }

    pub fn respond(self, result: Result<Value, Fault>) {
        self.0(result);
    }
}
