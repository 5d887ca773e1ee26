//! One function for each command. One with many arguments has them beside it.

mod access;
pub mod call;
mod copy;
pub mod deploy;
mod evidence;
mod exec;
mod help;
pub mod hosting;
pub mod key;
pub mod lifecycle;
pub mod logs;
mod machine;
mod members;
mod metrics;
pub mod node;
pub mod run;
mod shell;
pub mod site;
pub mod state;
mod status;
pub mod system;
pub mod verify;

use std::process::ExitCode;

use anyhow::Result;
use donjon_protocol::identity::Name;

use crate::arguments::{Cli, Command};
use crate::cluster;
use crate::context::Context;

pub fn dispatch(cli: Cli) -> Result<ExitCode> {
    let context = &Context::new(cli.json)?;
    let _turn = enclave_to_change(&cli.command).map(|name| context.turn(name)).transpose()?;
    match cli.command {
        Command::Run(run) => return run::run(context, run),
        Command::Deploy { name, changes, code } => deploy::deploy(context, &name, &changes, &code),
        Command::Call(call) => call::call(context, call),
        Command::Logs(logs) => logs.run(context),
        Command::Rollback { name, with_data, force } => {
            deploy::roll_back(context, &name, with_data, force)
        }
        Command::Restart { name } => deploy::restart(context, &name),
        Command::Exec { name, program, .. } => return exec::exec(context, &name, program),
        Command::Cp { source, target, .. } => copy::copy(context, &source, &target),

        Command::Key(arguments) => key::run(context, arguments),
        Command::System(arguments) => system::run(context, arguments),
        Command::Node(arguments) => node::run(context, arguments),
        Command::State(arguments) => state::run(context, arguments),
        Command::Metrics { name } => metrics::metrics(context, &name),

        Command::Start { enclave, remote, listen } => {
            lifecycle::start(context, &enclave, &remote, listen)
                .and_then(|()| cluster::settle(context, &enclave.name))
                .and_then(|()| site::after_start(context, &enclave.name))
        }
        Command::Pack { enclave, out } => {
            lifecycle::pack(context, &enclave.name, &enclave.launch, &out, Some(enclave.kind))
        }
        Command::Upgrade(upgrade) => upgrade.run(context),
        Command::Backup(backup) => backup.run(context),
        Command::Restore(restore) => restore.run(context),
        Command::Unlock { name, consent } => lifecycle::unlock(context, &name, &consent)
            .and_then(|()| cluster::settle(context, &name)),
        Command::Stop { name } => lifecycle::stop(context, &name),
        Command::Rm { name, forget, force } => lifecycle::remove(context, &name, forget, force),

        Command::Shell { name, erlang } => return shell::shell(context, &name, erlang),
        Command::Join { name, member } => cluster::join(context, &name, &member),
        Command::Cluster { name } => members::list(context, &name),
        Command::Sync { name } => members::sync(context, &name),
        Command::Expel { name } => members::expel(context, &name),

        Command::Connect { name, address, trust, token } => {
            access::connect(context, &name, address, &trust, token)
        }
        Command::Grant { name, caller, allow, out } => {
            cluster::changing(context, &name, |context, name| {
                access::grant(context, name, &caller, allow, &out)
            })
        }
        Command::Grants { name } => access::grants(context, &name),
        Command::Revoke { name, caller } => access::revoke(context, &name, &caller),
        Command::Audit { name, out } => access::audit(context, &name, out.as_deref()),

        Command::Launch { bundle, listen, allow_socket } => {
            hosting::launch(context, &bundle, &listen, allow_socket)
        }
        Command::Reside(reside) => hosting::reside(context, &reside),
        Command::Serve(serve) => hosting::serve(context, serve),

        Command::Attest { name, out } => evidence::attest(context, &name, &out),
        Command::Measure { bundle } => evidence::measure(context, &bundle),
        Command::Verify(verify) => verify::verify(context, &verify),

        Command::Status { name } => status::status(context, &name),
        Command::Ps => machine::ps(context),
        Command::Doctor => machine::doctor(context),
        Command::Whoami { host } => machine::whoami(context, host),
        Command::Passphrase { new, remove } => machine::passphrase(context, new.as_deref(), remove),

        Command::Completions { shell } => help::completions(shell),
        Command::Man { folder } => help::man(&folder),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// The one whose turn the command has from start to end. Others take it for a step, or not at all.
fn enclave_to_change(command: &Command) -> Option<&Name> {
    match command {
        Command::Start { enclave, .. } | Command::Pack { enclave, .. } => Some(&enclave.name),
        Command::Upgrade(lifecycle::Upgrade { name, .. })
        | Command::Restore(lifecycle::Restore { name, .. })
        | Command::Unlock { name, .. }
        | Command::Stop { name }
        | Command::Rm { name, .. }
        | Command::Connect { name, .. }
        | Command::Join { name, .. } => Some(name),
        _ => None,
    }
}
