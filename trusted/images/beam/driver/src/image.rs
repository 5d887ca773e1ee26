//! The [`Image`] that the core drives.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use donjon_core::{
    Call, ClusterEvent, Deployment, Image, Parts, Peer, Responder, Sandbox, enclave, folder,
};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Area, Part};
use donjon_workload::workspace;
use parking_lot::Mutex;

use crate::code::modules;
use crate::{Emulator, Launch, Program, crash_dump};

const NAMELESS: &str = "nonode@nohost";
/// What a node without a release boots from.
const PLAIN_BOOT_SCRIPT: &str = "/otp/bin/no_dot_erlang.boot";
const OWN_CALL_LIMIT: Duration = Duration::from_secs(600);

pub struct Beam {
    emulator: &'static dyn Emulator,
    boot: Mutex<Boot>,
    /// Of each deployment that is laid out.
    variables: Mutex<BTreeMap<u64, Vec<(String, String)>>>,
}

struct Boot {
    /// Whether it booted with nothing deployed.
    is_empty: bool,
    /// `None` until the emulator has been started.
    started_as_member: Option<bool>,
}

const NOT_BOOTED: Boot = Boot { is_empty: false, started_as_member: None };

impl Image for Beam {
    fn sandbox(&self) -> Option<&dyn Sandbox> {
        self.emulator.sandbox()
    }

    fn ended(&self) {
        *self.boot.lock() = NOT_BOOTED;
        self.variables.lock().clear();
    }

    fn unpack(&self, id: u64, parts: Parts) -> Result<(), Fault> {
        let mut variables = Vec::new();
        let mut parts = parts.inspect(|batch| {
            for part in batch.iter().flatten() {
                if let Part::Variable(name, value) = part {
                    variables.push((name.clone(), value.clone()));
                }
            }
        });
        self.emulator.unpack(id, &mut parts)?;
        self.variables.lock().insert(id, variables);
        Ok(())
    }

    fn discard(&self, id: u64) {
        self.variables.lock().remove(&id);
        self.emulator.discard(id);
    }

    fn run(&self, deployment: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        self.emulator.publish(deployment.id)?;
        let program = match &modules(deployment)[..] {
            [] if deployment.contents.has_release() => release(deployment),
            [file] => Program::File(file.clone()),
            _ => return Err(Fault::failed("a run takes one program")),
        };
        self.start(program, std::slice::from_ref(deployment), arguments)
    }

    fn result(&self, name: &str) -> Option<Box<dyn Read + '_>> {
        self.emulator.result(name)
    }

    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        self.emulator.boot(deployments)?;
        if enclave().lowest_cpusvn().is_some() {
            crate::code::check_none_in(folder::PATH)?;
        }
        self.boot.lock().is_empty = deployments.is_empty();
        // An empty enclave starts no node, so that its first release need not wait for one to stop.
        let Some(first) = deployments.first() else { return self.ensure_member() };
        deployments.iter().try_for_each(|deployment| self.emulator.publish(deployment.id))?;
        let program = if first.contents.has_release() { release(first) } else { Program::Node };
        self.start(program, deployments, &[])?;
        self.ask("erlang:node", Vec::new())?;
        for deployment in deployments.iter().filter(|it| !modules(it).is_empty()) {
            // After a change of runtime the owner must still be able to deploy what does load.
            if let Err(fault) = self.check(deployment).and_then(|()| self.install(deployment, &[]))
            {
                enclave().remark(&fault.message);
            }
        }
        Ok(())
    }

    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        // First, for a module may include one of them, or a transform may read it.
        self.emulator.publish(deployment.id)?;
        self.ensure_node()?;
        self.check(deployment)?;
        self.install(deployment, &self.variables_of(deployment))
    }

    fn wants_restart(&self) -> bool {
        enclave().cluster.node().is_some() && self.boot.lock().started_as_member == Some(false)
    }

    fn call(&self, call: Call, responder: Responder) {
        match self.ensure_node() {
            Ok(()) => self.emulator.call(call, responder),
            Err(fault) => responder.respond(Err(fault)),
        }
    }

    /// The owner's shell.
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let Ok(Value::List(arguments)) = decode(message) else {
            return Err(Fault::failed("that is no message for the shell"));
        };
        self.ensure_node()?;
        self.ask("donjon_shell:exchange", arguments).map(|answer| encode(&answer))
    }

    /// Mnesia's files belong to a node's name, so a node that has one keeps it.
    fn node(&self) -> Result<Option<String>, Fault> {
        let name = enclave().identity.name.as_ref().map_or("", |name| name.as_str());
        enclave().wait_until_booted()?;
        let is_started = self.boot.lock().started_as_member.is_some();
        match is_started.then(|| self.ask("erlang:node", Vec::new())).transpose()? {
            Some(Value::Atom(node)) if node != NAMELESS => Ok(Some(node)),
            _ if self.emulator.exists(&format!("{}/Mnesia.{NAMELESS}", folder::PATH)) => {
                Err(Fault::failed(format!(
                    "`{name}` has Mnesia files of a node without a name, which a member could not \
                     open; form the cluster first, and deploy after that"
                )))
            }
            _ => Ok(Some(format!("{}@donjon", name.replace('.', "_")))),
        }
    }

    fn cluster_event(&self, event: ClusterEvent) {
        self.emulator.cluster_event(event);
        if let Err(fault) = self.ensure_member() {
            enclave().remark(&fault.message);
        }
    }

    fn connected(&self, peer: Peer, socket: TcpStream, tls: Option<Tls>) {
        self.emulator.connected(peer, socket, tls);
    }

    /// Unoptimised, the deepest value takes more stack to decode than the default.
    #[cfg(debug_assertions)]
    fn stack_size(&self) -> usize {
        2 << 20
    }

    fn stop(&self) -> bool {
        self.emulator.stop()
    }

    fn terminate(&self, status: i32) -> ! {
        self.emulator.terminate(status)
    }
}

impl Beam {
    pub const fn new(emulator: &'static dyn Emulator) -> Self {
        Self { emulator, boot: Mutex::new(NOT_BOOTED), variables: Mutex::new(BTreeMap::new()) }
    }

    /// A member with nothing deployed still runs a node, if its runtime has an OTP for one.
    fn ensure_member(&self) -> Result<(), Fault> {
        let is_idle = matches!(*self.boot.lock(), Boot { is_empty: true, started_as_member: None });
        if is_idle && enclave().cluster.node().is_some() && self.emulator.exists(PLAIN_BOOT_SCRIPT)
        {
            self.ensure_node()?;
            self.ask("erlang:node", Vec::new())?;
        }
        Ok(())
    }

    fn ensure_node(&self) -> Result<(), Fault> {
        self.start(Program::Node, &[], &[])
    }

    /// Does nothing if the emulator has been started.
    fn start(
        &self,
        program: Program,
        deployments: &[Deployment],
        arguments: &[String],
    ) -> Result<(), Fault> {
        let mut boot = self.boot.lock();
        if boot.started_as_member.is_some() {
            return Ok(());
        }
        if arguments.iter().any(|word| word.contains('\0')) {
            return Err(Fault::failed("an argument holds a zero byte"));
        }
        if !matches!(program, Program::Release(_)) && !self.emulator.exists(PLAIN_BOOT_SCRIPT) {
            return Err(Fault::failed(
                "this runtime came from a release and has no OTP of its own; \
                 deploy that release first, or give --runtime an OTP folder",
            ));
        }
        let dump_size = crash_dump::MAX_SIZE.to_string();
        let defaults = [
            ("HOME", folder::PATH),
            ("LANG", "C.UTF-8"),
            ("PATH", "/bin"),
            ("TMPDIR", "/tmp"),
            ("ERL_CRASH_DUMP_BYTES", &dump_size),
        ];
        let mut variables = BTreeMap::from(defaults.map(|(name, it)| (name.into(), it.into())));
        if self.emulator.sandbox().is_some() {
            let login = [("USER", "donjon"), ("LOGNAME", "donjon"), ("SHELL", "/bin/sh")];
            variables.extend(login.map(|(name, it)| (name.into(), it.into())));
        }
        variables.extend(deployments.iter().flat_map(|it| self.variables_of(it)));
        variables.insert("ERL_CRASH_DUMP".into(), crash_dump::PATH.into());
        let member = enclave().cluster.node();
        let is_member = member.is_some();
        self.emulator.start(Launch { program, variables, arguments: arguments.into(), member })?;
        boot.started_as_member = Some(is_member);
        Ok(())
    }

    fn variables_of(&self, deployment: &Deployment) -> Vec<(String, String)> {
        self.variables.lock().get(&deployment.id).cloned().unwrap_or_default()
    }

    /// Calls one of the image's own functions, and waits for it.
    fn ask(&self, function: &str, arguments: Vec<Value>) -> Result<Value, Fault> {
        let (sender, answer) = mpsc::channel();
        let timeout = Some(OWN_CALL_LIMIT);
        let (function, own_code_only) = (function.into(), false);
        let call = Call { function, arguments, may_run_code: true, timeout, own_code_only };
        self.emulator.call(call, Responder::new(move |result| drop(sender.send(result))));
        answer.recv().map_err(Fault::failed)?
    }

    fn check(&self, deployment: &Deployment) -> Result<(), Fault> {
        let files: Vec<_> = modules(deployment).into_iter().map(Value::Text).collect();
        if !files.is_empty() {
            self.ask("donjon_code:check", vec![Value::List(files)])?;
        }
        Ok(())
    }

    /// Loads what `check` has passed, and sets the variables.
    fn install(
        &self,
        deployment: &Deployment,
        variables: &[(String, String)],
    ) -> Result<(), Fault> {
        let folder = match modules(deployment).is_empty() {
            true => Value::Null,
            false => Value::Text(workspace::area(deployment.id, Area::Code)),
        };
        let variables =
            variables.iter().map(|(name, it)| (name.as_str().into(), it.as_str().into()));
        self.ask("donjon_code:load", vec![folder, Value::Map(variables.collect())]).map(drop)
    }
}

fn release(deployment: &Deployment) -> Program {
    Program::Release(workspace::area(deployment.id, Area::Release))
}
