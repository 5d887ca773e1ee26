//! The [`Image`] that the core drives.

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
use crate::code::{check, install, is_module, modules, publish, start_of};
use crate::exit::CRASH_DUMP;
use crate::peers::PEERS;
use crate::support::{self, INETRC};
use crate::{enclave, libc};

const NAMELESS: &str = "nonode@nohost";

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
        let variables = environment([program]);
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
        donjon_files::observe_data_folder();
        self.is_empty.get_or_init(|| deployments.is_empty());
        // An empty enclave starts no node, so that its first release need not wait for one to stop.
        let Some(first) = deployments.first() else { return self.ensure_member() };
        deployments.iter().try_for_each(|deployment| publish(deployment.id))?;
        let variables = environment(deployments);
        let command = match first.contents.has_release() {
            true => Command::release(&workspace::area(first.id, Area::Release), variables)?,
            false => Command::node(variables)?,
        };
        self.start(command, &[])?;
        AGENT.wait_until_attached();
        for deployment in deployments.iter().filter(|it| !modules(it).is_empty()) {
            // After a change of runtime the owner must still be able to deploy what does load.
            if let Err(fault) = check(deployment).and_then(|()| install(deployment, false)) {
                enclave().remark(&fault.message);
            }
        }
        Ok(())
    }

    fn load(&self, deployment: &Deployment) -> Result<(), Fault> {
        self.ensure_node()?;
        check(deployment)?;
        publish(deployment.id)?;
        install(deployment, true)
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
            self.start(Command::node(environment([]))?, &[])?;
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
        support::lay_out().map_err(workspace::fault)?;
        self.started_as_member.get_or_init(|| node.is_some());
        self.launch.get_or_init(|| (line, variables));
        Ok(())
    }
}

fn environment<'a>(deployments: impl IntoIterator<Item = &'a Deployment>) -> Variables {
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
