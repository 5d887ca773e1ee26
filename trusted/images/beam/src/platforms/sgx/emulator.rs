//! Starts the emulator for a core that is in the same process.

use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use donjon_beam_driver::{Beam, Emulator, EmulatorLaunch, NodeProgram, escript_header, modules};
use donjon_core::Core;
use donjon_protocol::fault::Fault;
use donjon_sgx_beam_launch::{CommandBuilder, EmulatorCommand, inetrc};
use donjon_workload::workspace;

use super::network::expect_udp_sockets;
use super::refusals;
use crate::emulator::{EMULATOR, ThisEmulator};

pub static BEAM: Beam = Beam::new(&EMULATOR);
/// The main thread waits for this, and then calls the emulator's `main`.
pub static COMMAND: OnceLock<EmulatorCommand> = OnceLock::new();

impl Emulator for ThisEmulator {
    fn publish(&self, id: u64) -> Result<(), Fault> {
        workspace::publish(id)
    }

    fn start(&self, launch: EmulatorLaunch) -> Result<(), Fault> {
        let EmulatorLaunch { program, variables, arguments, member } = launch;
        modules::lay_out().map_err(workspace::fault)?;
        let command = match program {
            NodeProgram::Node => CommandBuilder::node(variables)?,
            NodeProgram::Release(root) => CommandBuilder::release(&root, variables)?,
            NodeProgram::File(file) => match escript_header(&file)? {
                Some(header) => CommandBuilder::escript(&file, &header, variables)?,
                None => CommandBuilder::module(&file, variables)?,
            },
        };
        let command = command.finish(member.as_deref(), &arguments)?;
        if command.line.iter().any(|word| word.contains('\0')) {
            return Err(Fault::failed("an argument holds a zero byte"));
        }
        prepare(self.core.get(), &command).map_err(workspace::fault)?;
        COMMAND.get_or_init(|| command);
        Ok(())
    }

    fn exists(&self, path: &str) -> bool {
        Path::new(path).exists()
    }
}

/// Logs what the workload will not get, and writes its resolver's settings.
fn prepare(core: &Core, command: &EmulatorCommand) -> io::Result<()> {
    command.notices.iter().for_each(|notice| refusals::log(notice));
    expect_udp_sockets(command.udp_at_boot);
    let resolver = core.host.resolver();
    fs::write(inetrc::FALLBACK, inetrc::text(resolver, ""))?;
    fs::write(inetrc::PATH, inetrc::text(resolver, &command.inetrc))
}
