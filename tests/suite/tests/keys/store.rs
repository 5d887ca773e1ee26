//! A machine with a key store, and a shell on it.

use std::process::Command;

use donjon_admin::{Enclave, Opening};
use donjon_local_files::Home;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_session::record::{Record, Token};
use donjon_session::{Error, Session};
use donjon_tests::{Machine, Outcome, executable};

pub struct Store {
    pub machine: Machine,
}

impl Store {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        Self::on(Machine::default(), options)
    }

    pub fn on(machine: Machine, options: &[&str]) -> Self {
        machine.donjon(&[&["start", "keys", "--name", "keys"], options].concat()).ok();
        machine.file("message", "what was agreed\n");
        Self { machine }
    }

    /// The script ends at the first command that fails.
    pub fn sh(&self, script: &str) -> Outcome {
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", &format!("donjon() {{ \"$0\" \"$@\"; }}\n{script}")]);
        shell.arg(executable()).current_dir(self.machine.path(""));
        Outcome::of(shell.env("DONJON_HOME", self.machine.home()), b"")
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.machine.path(name)).unwrap()
    }

    pub fn labels(&self) -> Vec<String> {
        labels(&mut self.owner())
    }

    pub fn owner(&self) -> Session {
        self.session(None)
    }

    /// The token is left in `NAME.token`.
    pub fn caller(&self, name: &str, permits: &str) -> Session {
        self.sh(&format!("set -f; donjon grant keys {name} --allow {permits} --out {name}.token"))
            .ok();
        self.again(name)
    }

    /// Another session of a caller.
    pub fn again(&self, name: &str) -> Session {
        let text = String::from_utf8(self.read(&format!("{name}.token"))).unwrap();
        self.session(Some(Token::from_text(&text).unwrap()))
    }

    fn session(&self, token: Option<Token>) -> Session {
        let (home, name) = (Home::at(&self.machine.home()).unwrap(), "keys".parse().unwrap());
        let record = Record { token, ..Record::require(&home, &name).unwrap() };
        let key = || Ok(self.machine.owner_key());
        Enclave::new(&home, &name, record, key).unwrap().open(Opening::Never).unwrap()
    }
}

pub fn labels(session: &mut Session) -> Vec<String> {
    session.keys().unwrap().into_iter().map(|key| key.label).collect()
}

#[track_caller]
pub fn fault<T: std::fmt::Debug>(result: Result<T, Error>) -> Fault {
    match result {
        Err(Error::Enclave(fault)) => fault,
        other => panic!("the enclave should have refused: {other:?}"),
    }
}

#[track_caller]
pub fn kind<T: std::fmt::Debug>(result: Result<T, Error>) -> FaultKind {
    fault(result).kind
}
