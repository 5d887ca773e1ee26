//! The emulator that this library is loaded into, as the core sees it.

use std::net::TcpStream;
use std::path::Path;
use std::sync::OnceLock;

use donjon_beam_driver::{Beam, Emulator, Launch, Program, escript_header, modules};
use donjon_beam_launch::{Command, Variables};
use donjon_core::{ClusterEvent, Deployment, Image, Invocation, PartBatches, PeerNode, Responder};
use donjon_protocol::fault::Fault;
use donjon_protocol::tls::Tls;
use donjon_workload::workspace;

use crate::agent::AGENT;
use crate::peers::PEERS;
use crate::{libc, support};

pub static EMULATOR: ThisEmulator = ThisEmulator { launch: OnceLock::new() };
/// For a core in this same process.
pub static BEAM: Beam = Beam::new(&EMULATOR);

pub struct ThisEmulator {
    /// The command line and environment, which the main thread waits for if the core is here.
    pub launch: OnceLock<(Vec<String>, Variables)>,
}

impl Image for ThisEmulator {
    fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        workspace::unpack(id, parts)
    }

    fn discard(&self, id: u64) {
        workspace::discard(id);
    }

    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        donjon_sgx_files::observe_data_folder()
    }

    fn call(&self, call: Invocation, responder: Responder) {
        AGENT.call(call, responder);
    }

    fn cluster_event(&self, event: ClusterEvent) {
        PEERS.hear(event);
    }

    fn connected(&self, peer: PeerNode, socket: TcpStream, tls: Option<Tls>) {
        PEERS.adopt(peer, socket, tls);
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

impl Emulator for ThisEmulator {
    fn publish(&self, id: u64) -> Result<(), Fault> {
        workspace::publish(id)
    }

    fn start(&self, launch: Launch) -> Result<(), Fault> {
        let Launch { program, variables, arguments, member } = launch;
        modules::lay_out().map_err(workspace::fault)?;
        let command = match program {
            Program::Node => Command::node(variables)?,
            Program::Release(root) => Command::release(&root, variables)?,
            Program::File(file) => match escript_header(&file)? {
                Some(header) => Command::escript(&file, &header, variables)?,
                None => Command::module(&file, variables)?,
            },
        };
        let launch = command.finish(member.as_deref(), &arguments)?;
        if launch.line.iter().any(|word| word.contains('\0')) {
            return Err(Fault::failed("an argument holds a zero byte"));
        }
        support::prepare(&launch).map_err(workspace::fault)?;
        self.launch.get_or_init(|| (launch.line, launch.variables));
        Ok(())
    }

    fn exists(&self, path: &str) -> bool {
        Path::new(path).exists()
    }
}
