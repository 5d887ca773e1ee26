//! The [`Image`] that the core drives.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::OnceLock;

use donjon_beam_launch::{self as launch, Command, Variables};
use donjon_core::{Call, Deployment, Image, Parts, Responder, folder, workspace};
use donjon_protocol::cluster::Member;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_protocol::value::Value;
use donjon_protocol::workload::Area;
use parking_lot::Mutex;

use crate::agent::AGENT;
use crate::peers::PEERS;
use crate::{enclave, libc};

const CRASH_DUMP: &str = "/tmp/erl_crash.dump";
const NAMELESS: &str = "nonode@nohost";
const INETRC: &str = "/work/inetrc";

macro_rules! module {
    ($name:literal) => {
        (concat!($name, ".beam"), include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".beam")))
    };
}

const MODULES: [(&str, &[u8]); 8] = [
    module!("donjon_agent"),
    module!("donjon_cbor"),
    module!("donjon_code"),
    module!("donjon_cluster"),
    module!("donjon_dist"),
    module!("donjon_link"),
    module!("donjon_shell"),
    module!("donjon_enclave"),
];

pub static BEAM: Beam =
    Beam { launch: OnceLock::new(), is_empty: OnceLock::new(), started_as_member: OnceLock::new() };

pub struct Beam {
    /// The emulator's command line and environment, which the main thread waits for.
    pub launch: OnceLock<(Vec<String>, Variables)>,
    /// Whether it booted with nothing deployed.
    is_empty: OnceLock<bool>,
    started_as_member: OnceLock<bool>,
}

impl Image for Beam {
    fn unpack(&self, id: u64, parts: Parts) -> Result<(), Fault> {
        workspace::unpack(id, parts)
    }

    fn discard(&self, id: u64) {
        workspace::discard(id);
    }

    fn run(&self, program: &Deployment, arguments: &[String]) -> Result<(), Fault> {
        publish(program.id)?;
        let variables = self.environment([program]);
        let command = match &modules(program)[..] {
            [] if program.contents.has_release() => {
                Command::release(&workspace::area(program.id, Area::Release), variables)?
            }
            [file] => match start_of(file)? {
                start if start.starts_with("#!") || !is_module(file) => {
                    Command::escript(file, &start, variables)?
                }
                _ => Command::module(file, variables)?,
            },
            _ => return Err(Fault::failed("a run takes one program")),
        };
        self.start(command, arguments)
    }

    fn boot(&self, deployments: &[Deployment]) -> Result<(), Fault> {
        libc::observe_data_folder();
        self.is_empty.get_or_init(|| deployments.is_empty());
        // An empty enclave starts no node, so that its first release need not wait for one to stop.
        let Some(first) = deployments.first() else { return self.ensure_member() };
        deployments.iter().try_for_each(|deployment| publish(deployment.id))?;
        let variables = self.environment(deployments);
        let command = match first.contents.has_release() {
            true => Command::release(&workspace::area(first.id, Area::Release), variables)?,
            false => Command::node(variables)?,
        };
        self.start(command, &[])?;
        AGENT.wait_until_attached();
        for deployment in deployments.iter().filter(|it| !modules(it).is_empty()) {
            // After a change of runtime the owner must still be able to deploy what does load.
            if let Err(fault) = check(deployment).and_then(|()| self.install(deployment, false)) {
                enclave().remark(&fault.message);
            }
        }
        Ok(())
    }

    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        self.ensure_node()?;
        check(deployment)?;
        publish(deployment.id)?;
        self.install(deployment, true)
    }

    fn call(&self, call: Call, responder: Responder) {
        match self.ensure_node() {
            Ok(()) => AGENT.call(call, responder),
            Err(fault) => responder.respond(Err(fault)),
        }
    }

    /// The owner's shell.
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let Ok(Value::List(arguments)) = decode(message) else {
            return Err(Fault::failed("that is no message for the shell"));
        };
        self.ensure_node()?;
        AGENT.ask("donjon_shell:exchange", arguments).map(|answer| encode(&answer))
    }

    /// Mnesia's files belong to a node's name, so a node that has one keeps it.
    fn node(&self) -> Result<Option<String>, Fault> {
        let name = enclave().identity.name.as_ref().map_or("", |name| name.as_str());
        enclave().wait_until_booted()?;
        let running =
            self.launch.get().map(|_| AGENT.ask("erlang:node", Vec::new())).transpose()?;
        match running {
            Some(Value::Atom(node)) if node != NAMELESS => Ok(Some(node)),
            _ if Path::new(folder::PATH).join(format!("Mnesia.{NAMELESS}")).exists() => {
                Err(Fault::failed(format!(
                    "`{name}` has Mnesia files of a node without a name, which a member could not \
                     open; form the cluster first, and deploy after that"
                )))
            }
            _ => Ok(Some(format!("{}@donjon", name.replace('.', "_")))),
        }
    }

    fn roster_changed(&self) {
        PEERS.roster_changed();
        if let Err(fault) = self.ensure_member() {
            enclave().remark(&fault.message);
        }
    }

    fn wants_restart(&self) -> bool {
        enclave().cluster.node().is_some() && self.started_as_member.get() == Some(&false)
    }

    fn welcome(&self, member: &Member, socket: TcpStream, tls: Tls) {
        PEERS.welcome(member, socket, tls);
    }

    fn dialled(&self, ticket: u64, socket: TcpStream) {
        PEERS.dialled(ticket, socket);
    }

    /// Unoptimised, the deepest value takes more stack to decode than the default.
    #[cfg(debug_assertions)]
    fn stack_size(&self) -> usize {
        2 << 20
    }

    fn stop(&self) -> bool {
        AGENT.stop()
    }

    fn terminate(&self, status: i32) -> ! {
        libc::terminate(status)
    }
}

impl Beam {
    fn environment<'a>(&self, deployments: impl IntoIterator<Item = &'a Deployment>) -> Variables {
        let defaults = [
            ("HOME", folder::PATH),
            ("LANG", "C.UTF-8"),
            ("PATH", "/bin"),
            ("TMPDIR", "/tmp"),
            ("ERL_CRASH_DUMP_BYTES", "16000000"),
            ("ERL_INETRC", INETRC),
        ];
        let mut variables = Variables::from(defaults.map(|(name, it)| (name.into(), it.into())));
        variables.extend(deployments.into_iter().flat_map(|it| workspace::variables(it.id)));
        variables
    }

    /// A member with nothing deployed still runs a node, if its runtime has an OTP for one.
    fn ensure_member(&self) -> Result<(), Fault> {
        let is_wanted = enclave().cluster.node().is_some() && Path::new(launch::OTP).exists();
        match is_wanted && self.is_empty.get() == Some(&true) {
            true => self.ensure_node(),
            false => Ok(()),
        }
    }

    fn ensure_node(&self) -> Result<(), Fault> {
        if self.launch.get().is_none() {
            self.start(Command::node(self.environment([]))?, &[])?;
        }
        AGENT.wait_until_attached();
        Ok(())
    }

    fn start(&self, command: Command, arguments: &[String]) -> Result<(), Fault> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = STARTING.lock();
        if self.launch.get().is_some() {
            return Ok(());
        }
        let node = enclave().cluster.node();

        let (line, mut variables) =
            command.finish(enclave().identity.platform, node.as_deref(), arguments)?;
        if line.iter().any(|word| word.contains('\0')) {
            return Err(Fault::failed("an argument holds a zero byte"));
        }
        variables.insert("ERL_CRASH_DUMP".into(), CRASH_DUMP.into());
        for (name, code) in MODULES {
            let file = workspace::create(&Path::new(launch::AGENT).join(name));
            file.and_then(|mut file| file.write_all(code)).map_err(workspace::fault)?;
        }
        fs::write(INETRC, inetrc(enclave().resolver())).map_err(workspace::fault)?;
        self.started_as_member.get_or_init(|| node.is_some());
        self.launch.get_or_init(|| (line, variables));
        Ok(())
    }

    /// Loads what [`check`] has passed.
    fn install(&self, deployment: &Deployment, with_variables: bool) -> Result<(), Fault> {
        let folder = match modules(deployment).is_empty() {
            true => Value::Null,
            false => Value::Text(workspace::area(deployment.id, Area::Code)),
        };
        let variables = workspace::variables(deployment.id);
        let variables = variables.into_iter().filter(|_| with_variables);
        let variables = variables.map(|(name, value)| (Value::Text(name), Value::Text(value)));
        AGENT.ask("donjon_code:load", vec![folder, Value::Map(variables.collect())]).map(drop)
    }
}

fn publish(id: u64) -> Result<(), Fault> {
    workspace::publish(id, |work| libc::unobserved(work))
}

fn check(deployment: &Deployment) -> Result<(), Fault> {
    let files: Vec<_> = modules(deployment).into_iter().map(Value::Text).collect();
    if !files.is_empty() {
        AGENT.ask("donjon_code:check", vec![Value::List(files)])?;
    }
    Ok(())
}

/// The paths of a deployment's code, without its release and its include files.
fn modules(deployment: &Deployment) -> Vec<String> {
    let names = deployment.contents.code.keys();
    let names = names.filter(|name| !name.contains('/') && !has_extension(name, "hrl"));
    names.map(|name| format!("{}/{name}", workspace::area(deployment.id, Area::Code))).collect()
}

fn is_module(file: &str) -> bool {
    has_extension(file, "erl") || has_extension(file, "beam")
}

fn has_extension(file: &str, extension: &str) -> bool {
    Path::new(file).extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn start_of(file: &str) -> Result<String, Fault> {
    let mut start = Vec::new();
    let read = File::open(file).and_then(|file| file.take(4096).read_to_end(&mut start));
    read.map(|_| String::from_utf8_lossy(&start).into()).map_err(workspace::fault)
}

/// The `native` method would start a program, and only TCP can be filtered by port.
fn inetrc(resolver: Option<u16>) -> String {
    let lookup = resolver.map_or("{lookup, [file]}.".into(), |port| {
        format!("{{lookup, [file, dns]}}. {{usevc, true}}. {{nameserver, {{127,0,0,1}}, {port}}}.")
    });
    // Without UDP, OTP cannot ask for the host's name. It takes these, and would search that domain.
    let names = format!(r#"["localhost", "{}", "nohost", "nohost.nodomain"]"#, libc::HOST_NAME);
    format!(
        r#"{{resolv_conf, ""}}. {{hosts_file, ""}}. clear_search. {{domain, ""}}. {lookup}
           {{host, {{127,0,0,1}}, {names}}}. {{host, {{0,0,0,0,0,0,0,1}}, {names}}}.
        "#
    )
}

/// Runs when the emulator ends.
pub fn exited(status: u8) -> ! {
    let dump = fs::read(CRASH_DUMP).ok();
    if dump.is_some() {
        // To write it the emulator has frozen its threads, and one may hold a lock of ours.
        enclave().end_if_stuck();
    }
    let header =
        String::from_utf8_lossy(dump.as_deref().map_or(&[], |it| &it[..it.len().min(512)]));
    let out_of_memory = header.lines().any(|line| {
        line.starts_with("Slogan: ")
            && line.contains("_alloc: Cannot ")
            && line.contains("allocate")
    });
    let cause = out_of_memory.then(|| enclave().identity.limits.memory_fault());
    libc::record_streams();
    enclave().exited(status, dump.as_deref(), cause)
}
