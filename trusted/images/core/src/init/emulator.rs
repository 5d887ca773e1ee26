//! The last step before `beam.smp`, after a release's script and `erlexec` have run.
//!
//! `libdonjon_start.so` sends each start of an emulator through here, with its arguments in
//! variables. The workload's main emulator gets Donjon's modules, and the others are left alone.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use donjon_beam_launch::{AGENT, EmulatorArguments};
use donjon_core::folder;
use donjon_protocol::encoding::{decode, encode};
use minicbor::{Decode, Encode};

/// The first argument that selects this role. The second is the emulator's path.
pub const ROLE: &str = "emulator";
/// The prefix of the variables that hold concealed arguments, as in `libdonjon_start.so`.
const ARGUMENT: &str = "DONJON_ARGUMENT_";
const ROLE_FILE: &str = "/work/agent/role";

/// What the main emulator is for.
#[derive(Encode, Decode)]
pub struct EmulatorRole {
    /// The node's name in its cluster.
    #[n(0)]
    pub member: Option<String>,
    #[n(1)]
    pub takes_calls: bool,
}

impl EmulatorRole {
    pub fn save(&self) -> io::Result<()> {
        fs::write(ROLE_FILE, encode(self))
    }
}

/// Passes arguments in variables, so that they do not show in `/proc`. `libdonjon_start.so` puts
/// them back.
pub fn conceal(command: &mut Command, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) {
    command.envs((0..).map(|number| format!("{ARGUMENT}{number}")).zip(arguments));
}

/// Returns only if the emulator cannot be started.
pub fn start() -> io::Error {
    command().map_or_else(|error| error, |mut command| command.exec())
}

fn command() -> io::Result<Command> {
    let mut words = std::env::args_os().skip(2);
    let mut command = Command::new(words.next().ok_or(io::ErrorKind::InvalidInput)?);
    let words: Vec<OsString> = words.collect();
    let mut arguments = EmulatorArguments::new(words);
    if is_main(&arguments) {
        let role: EmulatorRole = decode(&fs::read(ROLE_FILE)?).map_err(io::Error::other)?;
        arguments.adapt(role.member.as_deref(), role.takes_calls).map_err(io::Error::other)?;
        // relx's script changes to the release's folder, where Mnesia's files would not last.
        if is_deployed(&std::env::current_dir()?) {
            command.current_dir(folder::PATH).env("PWD", folder::PATH);
        }
    }
    conceal(&mut command, arguments.into_words());
    Ok(command)
}

fn is_deployed(path: &Path) -> bool {
    path.starts_with("/work") || path.starts_with(super::release::root())
}

/// A start script also runs short-lived emulators, to query them. The main emulator is the one that
/// takes over the script's own process, or else the one that boots the release.
fn is_main(arguments: &EmulatorArguments) -> bool {
    let is_first = rustix::process::getppid().is_some_and(|it| it.is_init())
        && rustix::process::getpgrp() == rustix::process::getpid();
    let is_plain =
        |boot: &Path| ["start_clean", "no_dot_erlang"].iter().any(|it| boot.ends_with(it));
    is_first
        || arguments
            .boot_script()
            .is_some_and(|boot| is_deployed(&boot) && !boot.starts_with(AGENT) && !is_plain(&boot))
}
