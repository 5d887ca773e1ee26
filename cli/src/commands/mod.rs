//! One function for each command.

mod access;
mod hosting;
pub mod key;
mod lifecycle;
mod machine;
pub mod node;
mod site;
pub mod state;
pub mod system;
mod verify;
mod work;

use std::process::ExitCode;

use anyhow::Result;

use crate::arguments::{Cli, Command};
use crate::context::Context;

pub fn dispatch(cli: Cli) -> Result<ExitCode> {
    let context = &Context::new(cli.json)?;
    match cli.command {
        Command::Run(run) => return work::run(context, run),
        Command::Deploy { name, give, code } => site::before_deploy(context, &name, &code)
            .and_then(|()| work::deploy(context, &name, &give, &code)),
        Command::Call(call) => work::call(context, call),
        Command::Logs { name, follow, crash } => work::logs(context, &name, follow, crash),

        Command::Key(arguments) => key::run(context, arguments),
        Command::System(arguments) => system::run(context, arguments),
        Command::Node(arguments) => node::run(context, arguments),
        Command::State(arguments) => state::run(context, arguments),
        Command::Metrics { name } => site::metrics(context, &name),

        Command::Start { enclave, remote, listen } => {
            lifecycle::start(context, &enclave, &remote, listen)
        }
        Command::Pack { enclave, out } => {
            lifecycle::pack(context, &enclave.name, &enclave.launch, &out, Some(enclave.kind))
        }
        Command::Upgrade { name, launch, out: Some(out), .. } => {
            lifecycle::pack(context, &name, &launch, &out, None)
        }
        Command::Upgrade { name, launch, remote, out: None } => {
            lifecycle::upgrade(context, &name, &launch, &remote)
        }
        Command::Unlock { name, restore } => lifecycle::unlock(context, &name, restore),
        Command::Stop { name } => lifecycle::stop(context, &name),
        Command::Rm { name, forget } => lifecycle::remove(context, &name, forget),

        Command::Connect { name, address, trust, token } => {
            access::connect(context, &name, address, &trust, token)
        }
        Command::Grant { name, caller, allow, out } => {
            access::grant(context, &name, &caller, allow, &out)
        }
        Command::Grants { name } => access::grants(context, &name),
        Command::Revoke { name, caller } => access::revoke(context, &name, &caller),
        Command::Audit { name, out } => access::audit(context, &name, out.as_deref()),

        Command::Launch { bundle, listen, allow_socket } => {
            hosting::launch(context, &bundle, &listen, allow_socket)
        }
        Command::Reside { name, listen } => hosting::reside(context, &name, listen.as_deref()),
        Command::Serve(serve) => hosting::serve(context, serve),

        Command::Attest { name, out } => verify::attest(context, &name, &out),
        Command::Measure { bundle } => verify::measure(context, &bundle),
        Command::Verify(verify) => verify::verify(context, &verify),

        Command::Ps => machine::ps(context),
        Command::Doctor => machine::doctor(context),
        Command::Whoami { host } => machine::whoami(context, host),
        Command::Passphrase { new, remove } => machine::passphrase(context, new.as_deref(), remove),
    }
    .map(|()| ExitCode::SUCCESS)
}
