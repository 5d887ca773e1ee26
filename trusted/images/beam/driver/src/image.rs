//! The [`Image`] that the core drives.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use donjon_core::{
    CallHandler, ClusterEvent, ClusterNode, CodeLoader, CommandHandler, Core, CoreHandle,
    Deployment, Image, Invocation, Lifecycle, PartBatches, PeerNode, ProgramRunner, ReleaseRunner,
    Responder, Unpacker, folder,
};
use donjon_protocol::deploy::{Check, Release};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_protocol::workload::{Area, Part};
use donjon_workload::workspace;
use parking_lot::Mutex;

use crate::code::modules;
use crate::{Emulator, EmulatorLaunch, LOGIN_VARIABLES, NodeProgram, crash_dump};

const NAMELESS: &str = "nonode@nohost";
/// What a node without a release boots from.
const PLAIN_BOOT_SCRIPT: &str = "/otp/bin/no_dot_erlang.boot";
const OWN_CALL_LIMIT: Duration = Duration::from_secs(600);
/// The time limit on questions whose answers `status` can do without.
const QUESTION_LIMIT: Duration = Duration::from_secs(2);

pub struct Beam {
    core: CoreHandle,
    emulator: &'static dyn Emulator,
    boot: Mutex<NodeBoot>,
    /// The variables of each deployment that is unpacked.
    variables: Mutex<BTreeMap<u64, Vec<(String, String)>>>,
}

struct NodeBoot {
    /// Whether it booted with nothing deployed.
    is_empty: bool,
    /// `None` until the emulator has been started.
    started_as_member: Option<bool>,
    /// The folder of its release.
    release: Option<String>,
    /// Why the modules of the newest deployment did not load.
    rejection: Option<Fault>,
}

const NOT_BOOTED: NodeBoot =
    NodeBoot { is_empty: false, started_as_member: None, release: None, rejection: None };

impl Lifecycle for Beam {
    fn attach(&self, core: &'static Core) {
        self.core.set(core);
        self.emulator.attach(core);
    }

    fn ended(&self) {
        *self.boot.lock() = NOT_BOOTED;
        self.variables.lock().clear();
    }

    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        self.emulator.boot(deployments)?;
        self.boot.lock().is_empty = deployments.is_empty();
        // An empty enclave starts no node, so that its first release need not wait for one to stop.
        let Some(newest) = deployments.last() else { return self.ensure_member() };
        let program =
            self.boot.lock().release.clone().map_or(NodeProgram::Node, NodeProgram::Release);
        self.start(program, deployments, &[])?;
        self.ask("erlang:node", Vec::new())?;
        for deployment in deployments.iter().filter(|it| !modules(it).is_empty()) {
            // After a change of runtime the owner must still be able to deploy what does load.
            if let Err(fault) =
                self.check(deployment).and_then(|()| self.load_checked(deployment, &[]))
            {
                self.core.get().logs.remark(&fault.message);
                self.boot.lock().rejection = (deployment.id == newest.id).then_some(fault);
            }
        }
        Ok(())
    }

    /// In an unoptimised build, decoding the deepest value takes more stack than the default.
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

impl Unpacker for Beam {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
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
}

impl CodeLoader for Beam {
    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        // The files come first, since a module may include one of them, or a parse transform may
        // read one.
        self.emulator.publish(deployment.id)?;
        self.ensure_node()?;
        self.check(deployment)?;
        self.load_checked(deployment, &self.variables_of(deployment))
    }

    fn wants_restart(&self) -> bool {
        self.core.get().cluster.node().is_some()
            && self.boot.lock().started_as_member == Some(false)
    }
}

impl ProgramRunner for Beam {
    fn run(&self, deployment: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        self.emulator.publish(deployment.id)?;
        let program = match &modules(deployment)[..] {
            [] if deployment.contents.has_release() => {
                NodeProgram::Release(self.emulator.install_release(deployment.id)?)
            }
            [file] => NodeProgram::File(file.clone()),
            _ => return Err(Fault::failed("a run takes one program")),
        };
        self.start(program, std::slice::from_ref(deployment), arguments)
    }
}

impl ReleaseRunner for Beam {
    fn install(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        if self.core.get().attester.lowest_cpusvn().is_some() {
            crate::code::check_none_in(folder::PATH)?;
        }
        deployments.iter().try_for_each(|deployment| self.emulator.publish(deployment.id))?;
        let first = deployments.first().filter(|it| it.contents.has_release());
        self.boot.lock().release =
            first.map(|it| self.emulator.install_release(it.id)).transpose()?;
        Ok(())
    }

    fn prove(&self, patience: Duration, check: Option<&Check>) -> Result<(), Fault> {
        self.boot.lock().rejection.clone().map_or(Ok(()), Err)?;
        let milliseconds = vec![(patience.as_millis() as i64).into()];
        let has_started =
            self.ask("donjon_health:await_started", milliseconds)? == Value::Bool(true);
        if !has_started && !patience.is_zero() {
            self.core.get().logs.remark(&format!(
                "the release's -s or -eval code still runs after {patience:?}, and is left to"
            ));
        }
        let Some(Check { is_tls, host, port, path }) = check.cloned() else { return Ok(()) };
        let request =
            vec![Value::Bool(is_tls), Value::Text(host), i64::from(port).into(), Value::Text(path)];
        self.ask("donjon_health:check", request).map(drop)
    }

    fn release(&self) -> Option<Release> {
        self.boot.lock().release.as_ref()?;
        match &self.ask_within("donjon_health:release", Vec::new(), QUESTION_LIMIT).ok()? {
            Value::List(words) => match &words[..] {
                [Value::Text(name), Value::Text(version)] => {
                    let [name, version] = [name, version].map(|it| it.chars().take(100).collect());
                    Some(Release { name, version })
                }
                _ => None,
            },
            _ => None,
        }
    }
}

impl CallHandler for Beam {
    fn call(&self, call: Invocation, responder: Responder) {
        match self.ensure_node() {
            Ok(()) => self.emulator.call(call, responder),
            Err(fault) => responder.respond(Err(fault)),
        }
    }
}

impl CommandHandler for Beam {
    /// The owner's shell.
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let Ok(Value::List(arguments)) = decode(message) else {
            return Err(Fault::failed("that is no message for the shell"));
        };
        self.ensure_node()?;
        self.ask("donjon_shell:exchange", arguments).map(|answer| encode(&answer))
    }
}

impl ClusterNode for Beam {
    /// Mnesia's files belong to a node's name, so a node that has one keeps it.
    fn node_name(&self) -> Result<Option<String>, Fault> {
        let name = self.core.get().identity.name.as_ref().map_or("", |name| name.as_str());
        self.core.get().state.wait_until_booted()?;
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
            self.core.get().logs.remark(&fault.message);
        }
    }

    fn connected(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        self.emulator.connected(peer, socket, tls);
    }
}

impl Beam {
    pub const fn new(emulator: &'static dyn Emulator) -> Self {
        Self {
            core: CoreHandle::new(),
            emulator,
            boot: Mutex::new(NOT_BOOTED),
            variables: Mutex::new(BTreeMap::new()),
        }
    }

    pub const fn image(&'static self) -> Image {
        Image::new(self)
            .with_loader(self)
            .with_runner(self)
            .with_releases(self)
            .with_calls(self)
            .with_commands(self)
            .with_node(self)
    }

    /// A member with nothing deployed still runs a node, if its runtime has an OTP for one.
    fn ensure_member(&self) -> Result<(), Fault> {
        let is_idle =
            matches!(*self.boot.lock(), NodeBoot { is_empty: true, started_as_member: None, .. });
        if is_idle
            && self.core.get().cluster.node().is_some()
            && self.emulator.exists(PLAIN_BOOT_SCRIPT)
        {
            self.ensure_node()?;
            self.ask("erlang:node", Vec::new())?;
        }
        Ok(())
    }

    fn ensure_node(&self) -> Result<(), Fault> {
        self.start(NodeProgram::Node, &[], &[])
    }

    /// Does nothing if the emulator has been started.
    fn start(
        &self,
        program: NodeProgram,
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
        if !matches!(program, NodeProgram::Release(_)) && !self.emulator.exists(PLAIN_BOOT_SCRIPT) {
            return Err(Fault::failed(
                "this runtime came from a release and has no OTP of its own; \
                 deploy that release first, or give --runtime an OTP folder",
            ));
        }
        // An enclave of one process has no user and no shell.
        let login = &LOGIN_VARIABLES[..if self.core.get().image.sandbox.is_some() { 7 } else { 4 }];
        let mut variables =
            BTreeMap::from_iter(login.iter().map(|&(name, it)| (name.into(), it.into())));
        variables.insert("ERL_CRASH_DUMP_BYTES".into(), crash_dump::MAX_SIZE.to_string());
        variables.extend(deployments.iter().flat_map(|it| self.variables_of(it)));
        variables.insert("ERL_CRASH_DUMP".into(), crash_dump::PATH.into());
        let member = self.core.get().cluster.node();
        let is_member = member.is_some();
        self.emulator.start(EmulatorLaunch {
            program,
            variables,
            arguments: arguments.into(),
            member,
        })?;
        boot.started_as_member = Some(is_member);
        Ok(())
    }

    fn variables_of(&self, deployment: &Deployment) -> Vec<(String, String)> {
        self.variables.lock().get(&deployment.id).cloned().unwrap_or_default()
    }

    /// Calls one of the image's own functions, and waits for it.
    fn ask(&self, function: &str, arguments: Vec<Value>) -> Result<Value, Fault> {
        self.ask_within(function, arguments, OWN_CALL_LIMIT)
    }

    fn ask_within(
        &self,
        function: &str,
        arguments: Vec<Value>,
        limit: Duration,
    ) -> Result<Value, Fault> {
        let (sender, answer) = mpsc::channel();
        let timeout = Some(limit);
        let (function, own_code_only) = (function.into(), false);
        let call = Invocation { function, arguments, may_run_code: true, timeout, own_code_only };
        self.emulator.call(call, Responder::new(move |result| drop(sender.send(result))));
        // A node that has frozen cannot enforce the limit, so the wait has one of its own.
        answer.recv_timeout(2 * limit).map_err(|_| Fault::failed("the node does not answer"))?
    }

    fn check(&self, deployment: &Deployment) -> Result<(), Fault> {
        let files: Vec<_> = modules(deployment).into_iter().map(Value::Text).collect();
        if !files.is_empty() {
            self.ask("donjon_code:check", vec![Value::List(files)])?;
        }
        Ok(())
    }

    /// Loads what `check` has passed, and sets the variables.
    fn load_checked(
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
