//! Input past a limit is refused, and costs little memory. `docs/limits.md` states each limit.

mod archives;
mod files;
mod frozen;
mod nesting;
mod requests;

use std::process::Command;

use donjon_client::record::Record;
use donjon_client::{Enclave, Opening, Session, owner};
use donjon_home::Home;
use donjon_tests::{Machine, Outcome};

/// `donjon` with the words of `line`, which dies if it allocates more than `megabytes`.
fn within(megabytes: u64, machine: &Machine, line: &str) -> Command {
    let inner = machine.command(&line.split(' ').collect::<Vec<_>>());
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={}", megabytes << 20));
    command.arg(inner.get_program()).args(inner.get_args()).current_dir(machine.path(""));
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

fn run_within(megabytes: u64, machine: &Machine, line: &str) -> Outcome {
    Outcome::of(&mut within(megabytes, machine, line), b"")
}

/// The owner's, or that of the token which this machine has connected with.
fn session(machine: &Machine, name: &str) -> Session {
    let (home, name) = (Home::at(&machine.home()).unwrap(), name.parse().unwrap());
    let key = || owner::load_or_make(&home, || unreachable!("it has no passphrase"));
    let enclave = Enclave::new(&home, &name, Record::require(&home, &name).unwrap(), key);
    enclave.unwrap().open(Opening::Never).unwrap()
}
