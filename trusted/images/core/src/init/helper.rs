//! This program as the first step of an `exec`, and as the inner end of a `cp`.

use std::io::{self, BufWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use donjon_protocol::exec::{Exec, PIECE};

use crate::container::{self, Environment};
use crate::interpreter;

/// The first argument that selects this role. The second is one of the tasks below.
pub const ROLE: &str = "helper";
const PROGRAM: &str = "program";
const PROGRAM_AT_TERMINAL: &str = "terminal";
const COPY_OUT: &str = "out";
const COPY_IN: &str = "in";
/// A copy's paths travel in these variables, since the host shows arguments to all its users.
const PATH: &str = "DONJON_COPY_PATH";
const NAME: &str = "DONJON_COPY_NAME";

/// Makes `command`, which starts this program, do `exec`.
pub fn instruct(command: &mut Command, exec: Exec) {
    command.arg(ROLE);
    match exec {
        Exec::Program(words, None) => command.arg(PROGRAM).args(words),
        Exec::Program(words, Some(it)) => command
            .arg(PROGRAM_AT_TERMINAL)
            .args(words)
            .env("TERM", it.kind)
            .envs(it.description.map(|it| ("TERMINFO", it))),
        Exec::CopyOut(path) => command.arg(COPY_OUT).env(PATH, path),
        Exec::CopyIn(path, name) => command.arg(COPY_IN).env(PATH, path).env(NAME, name),
    };
}

pub fn run() -> io::Result<()> {
    let mut words = std::env::args().skip(2);
    let [path, name] = [PATH, NAME].map(|it| std::env::var_os(it).unwrap_or_default());
    rustix::process::setsid()?;
    let environment = Environment::inherited();
    if environment.is_some() {
        container::enter()?;
        // A copy is made as root, as Docker makes it.
        std::env::set_current_dir(donjon_core::folder::PATH)?;
    }
    match words.next().unwrap_or_default().as_str() {
        COPY_OUT => {
            let stream = BufWriter::with_capacity(PIECE, unbuffered(io::stdout())?);
            let skipped = |path: &Path| eprintln!("donjon: {path:?} is no file, and is left out");
            return donjon_transfer::send(Path::new(&path), stream, skipped);
        }
        COPY_IN => {
            let received =
                donjon_transfer::receive(io::stdin().lock(), Path::new(&path), &name, drop);
            return received.map_err(with_read_only_hint);
        }
        PROGRAM_AT_TERMINAL => rustix::process::ioctl_tiocsctty(io::stdin())?,
        _ => {}
    }
    let program = words.next().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(&program);
    if let Some(environment) = &environment {
        command.env_clear().envs(std::env::vars().filter(|(name, _)| name.starts_with("TERM")));
        let user = environment.prepare(&mut command)?;
        user.take_streams().and_then(|()| user.assume())?;
    }
    let error = command.args(words).exec();
    let is_missing = error.kind() == io::ErrorKind::NotFound;
    let advice = match (is_missing, program.contains(' ')) {
        _ if interpreter::is_missing(&command, &error) => interpreter::ADVICE,
        (true, true) => "; leave out the quotes, or give the line to `sh -c`",
        (true, false) if environment.is_none() => {
            "; `donjon upgrade --with PROGRAM` adds a program"
        }
        _ => "",
    };
    eprintln!("donjon: cannot run {program:?} in the enclave: {error}{advice}");
    // As a shell would.
    std::process::exit(if is_missing { 127 } else { 126 })
}

/// A read-only file in `/data` is most likely one that a deployment has provided.
fn with_read_only_hint(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::ReadOnlyFilesystem {
        return error;
    }
    let hint = "what `donjon deploy --file` gave, only that replaces";
    io::Error::new(error.kind(), format!("{error}; {hint}"))
}

/// Rust's standard output is buffered by line, which only slows an archive down.
fn unbuffered(output: io::Stdout) -> io::Result<std::fs::File> {
    Ok(std::os::fd::AsFd::as_fd(&output).try_clone_to_owned()?.into())
}
