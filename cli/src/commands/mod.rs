//! The commands. One that has many arguments declares them in its own file.

mod access;
pub mod backup;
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
pub mod state;
mod status;
pub mod system;
pub mod verify;

use std::process::ExitCode;

use anyhow::Result;
use donjon_owner::lifecycle::{remove, stop};
use donjon_owner::membership;

use crate::arguments::{Cli, Command};
use crate::context::Context;

pub fn dispatch(cli: Cli) -> Result<ExitCode> {
    let context = &Context::new(cli.json)?;
    match cli.command {
        Command::Run(run) => return run::run(context, run),
        Command::Deploy { name, changes, code } => {
            donjon_owner::deploy::deploy(context, &name, &changes.changes()?, &code)
        }
        Command::Call(call) => call::call(context, call),
        Command::Logs(logs) => logs.run(context),
        Command::Rollback { name, with_data, force } => {
            donjon_owner::deploy::roll_back(context, &name, with_data, force)
        }
        Command::Restart { name } => donjon_owner::deploy::restart(context, &name),
        Command::Exec { name, program, .. } => return exec::exec(context, &name, program),
        Command::Cp { source, target, .. } => copy::copy(context, &source, &target),

        Command::Key(arguments) => key::run(context, arguments),
        Command::System(arguments) => system::run(context, arguments),
        Command::Node(arguments) => node::run(context, arguments),
        Command::State(arguments) => state::run(context, arguments),
        Command::Metrics { name } => metrics::metrics(context, &name),

        Command::Start { enclave, remote, listen } => enclave.start(context, remote, listen),
        Command::Pack { enclave, out } => enclave.pack(context, &out),
        Command::Upgrade(upgrade) => upgrade.run(context),
        Command::Backup(backup) => backup.run(context),
        Command::Restore(restore) => restore.run(context),
        Command::Unlock { name, consent } => consent.unlock(context, &name),
        Command::Stop { name } => stop(context, &name),
        Command::Rm { name, forget, force } => {
            remove(context, &name, forget, force, || system::uninstall(&name))
        }

        Command::Shell { name, erlang } => return shell::shell(context, &name, erlang),
        Command::Join { name, member } => membership::join(context, &name, &member),
        Command::Cluster { name } => members::list(context, &name),
        Command::Sync { name } => members::sync(context, &name),
        Command::Expel { name } => members::expel(context, &name),

        Command::Connect { name, address, trust, token } => {
            access::connect(context, &name, address, trust, token)
        }
        Command::Grant { name, caller, allow, out } => {
            membership::changing(context, &name, |context, name| {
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
