//! Passes what the core asks of an image on to the sandbox.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use donjon_beam_driver::{Emulator, EmulatorLaunch};
use donjon_core::{
    Admission, CallHandler, ClusterEvent, ClusterNode, CodeLoader, CommandHandler, Core,
    Deployment, DirectCalls, Image, Invocation, Lifecycle, PartBatches, PeerNode, ProgramRunner,
    Responder, Unpacker, WorkloadSandbox,
};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_workload::messages::{ControlMessage, ImageRequest, ValueResult};

use super::{SandboxSupervisor, broken};
use crate::init::messages::InitRequest;

impl SandboxSupervisor {
    /// The jobs of an image whose own program runs in the sandbox. That program refuses those that
    /// it does not do.
    pub fn image(&'static self) -> Image {
        Image::new(self)
            .with_loader(self)
            .with_runner(self)
            .with_calls(self)
            .with_commands(self)
            .with_node(self)
            .with_direct_calls(self)
    }

    /// An emulator starts only once its files are laid out, and takes nothing but calls.
    fn is_beam(&self) -> bool {
        self.core.get().identity.kind == Kind::Beam
    }

    /// For the image's own program. What it has written is sealed before the answer is given.
    fn request(&self, request: ImageRequest) -> ValueResult {
        let worker = self.started(None)?;
        let outcome = self.outcome(&worker, worker.request(request));
        self.data.sync().and(outcome)
    }
}

impl Lifecycle for SandboxSupervisor {
    fn attach(&self, core: &'static Core) {
        self.core.set(core);
    }

    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        match self.is_beam() {
            true => Ok(()),
            false => {
                let worker = self.started(None)?;
                let _ = self
                    .data
                    .change_flag()
                    .map(|flag| worker.order_with(&ControlMessage::Changes, flag));
                self.outcome(&worker, worker.request(ImageRequest::Boot(deployments.into())))
                    .map(drop)
            }
        }
    }

    fn stack_size(&self) -> usize {
        super::STACK
    }
}

impl Unpacker for SandboxSupervisor {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        if self.is_beam() {
            return self.init()?.unpack(id, parts);
        }
        let worker = self.started(None)?;
        self.boot.lock().unpublished.insert(id);
        self.outcome(&worker, worker.unpack(id, parts)).map(drop)
    }

    /// A failure means that the workload is ending, and then all its files go anyway.
    fn discard(&self, id: u64) {
        let _ = match self.is_beam() {
            true => self.init().and_then(|it| it.ask(&InitRequest::Discard(id))),
            false => self.request(ImageRequest::Discard(id)),
        };
    }
}

impl CodeLoader for SandboxSupervisor {
    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        let answer = self.request(ImageRequest::Load(deployment.clone()))?;
        self.boot.lock().is_outdated = answer == Value::Bool(true);
        Ok(())
    }

    fn wants_restart(&self) -> bool {
        self.boot.lock().is_outdated
    }
}

impl ProgramRunner for SandboxSupervisor {
    fn run(&self, program: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        let answer = self.running()?.request(ImageRequest::Run(program.clone(), arguments.into()));
        // The program may have ended before its answer was sent.
        answer.unwrap_or(Ok(Value::Null)).map(drop)
    }
}

impl CallHandler for SandboxSupervisor {
    fn call(&self, call: Invocation, responder: Responder) {
        if !self.is_beam() {
            return responder.respond(self.request(ImageRequest::Call(call)));
        }
        match self.running() {
            Ok(worker) => worker.begin(call, responder, broken),
            Err(why) => responder.respond(Err(why)),
        }
    }
}

impl CommandHandler for SandboxSupervisor {
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        match self.request(ImageRequest::Command(message.to_vec().into()))? {
            Value::Bytes(answer) => Ok(answer),
            _ => Err(Fault::failed("the workload's answer makes no sense")),
        }
    }
}

impl ClusterNode for SandboxSupervisor {
    fn cluster_event(&self, event: ClusterEvent) {
        if let ClusterEvent::Roster(members, _) = &event {
            self.relays.keep_only(members);
        }
        self.tell_node(move |worker| worker.order(&ControlMessage::Cluster(event)));
    }

    fn connected(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        let Some(tls) = tls else { return };
        self.tell_node(|worker| {
            self.core.get().deployed.note_contact();
            let relay = self.relays.add(self.core.get(), peer.key, socket, tls)?;
            worker.order_with(&ControlMessage::Connected(peer), relay)
        });
    }
}

impl SandboxSupervisor {
    /// A node that is not ready asks for the roster when it is, and its peers dial again.
    fn tell_node(&self, tell: impl FnOnce(&super::WorkerProcess) -> std::io::Result<()>) {
        let _ = self.running().ok().filter(|it| it.is_ready()).map(|worker| tell(&worker));
    }
}

impl DirectCalls for SandboxSupervisor {
    fn admit(&self, admission: Admission, socket: UnixStream) -> Result<(), Fault> {
        self.running()?.order_with(&ControlMessage::Admit(admission), socket).map_err(Fault::failed)
    }

    fn settle(&self, closed: Vec<u64>) {
        let (worker, must_close) = (self.boot.lock().worker.clone(), !closed.is_empty());
        if let Some(worker) = worker
            && !worker.settle(closed)
            && must_close
        {
            self.kill_worker(&worker);
        }
    }
}

impl Emulator for SandboxSupervisor {
    fn publish(&self, id: u64) -> Result<(), Fault> {
        self.data.publish(self.core.get(), self.init()?, id)
    }

    fn install_release(&self, id: u64) -> Result<String, Fault> {
        match self.init()?.ask(&InitRequest::Install(id, self.core.get().deployed.proven()))? {
            Value::Text(folder) => Ok(folder),
            _ => Err(Fault::failed("the sandbox's answer makes no sense")),
        }
    }

    fn start(&self, launch: EmulatorLaunch) -> Result<(), Fault> {
        self.started(Some(launch)).map(drop)
    }

    fn exists(&self, path: &str) -> bool {
        WorkloadSandbox::exists(self, path)
    }
}
