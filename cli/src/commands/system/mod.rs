//! `donjon system`: a key store for this machine's servers, under a user of its own.

mod files;
mod install;
mod service;
mod software;
mod users;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use donjon_protocol::grant::Permit;
use donjon_protocol::identity::Name;

use crate::context::Context;
use crate::options::Launch;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Set up or upgrade the store, its service, a group's token and the PKCS#11 module
    Install(Box<Install>),
    /// Run the installed store in the foreground, where there is no systemd
    Run {
        /// As it was given to `donjon system install`
        #[arg(long, default_value = "keys", value_parser = service::name)]
        name: Name,
        /// Leave the terminal's session
        #[arg(long, hide = true)]
        detach: bool,
    },
}

#[derive(Args)]
struct Install {
    /// Of the store, and of its PKCS#11 token
    #[arg(long, default_value = "keys", value_parser = service::name)]
    name: Name,
    /// Whose members may use the keys [default: as before, or else www-data]
    #[arg(long)]
    group: Option<Name>,
    /// What they may do [default: as before, or else sign:* decrypt:*]
    #[arg(long, value_name = "OPERATION:PATTERN", num_args = 1..)]
    allow: Vec<Permit>,
    /// The PKCS#11 module [default: the package's, or libdonjon_pkcs11.so beside this command]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// What hardware evidence to accept, in TOML
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    launch: Launch,
}

pub fn run(context: &Context, arguments: Arguments) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "`donjon system` takes root; run it with sudo");
    match arguments.action {
        Action::Install(options) => install::install(context, &options),
        Action::Run { name, detach } => service::Service::new(&name).run(detach),
    }
}

pub fn uninstall(name: &Name) -> Result<()> {
    service::Service::new(name).uninstall()
}
