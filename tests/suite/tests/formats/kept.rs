//! The folders of `tests/formats`, each copied to a machine of its own.

use std::fs;
use std::net::TcpListener;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use donjon_local_files::Home;
use donjon_session::record::Record;
use donjon_tests::{Machine, Outcome, checkout, eventually};

pub fn folder() -> PathBuf {
    checkout().join("tests/formats")
}

pub fn releases() -> Vec<PathBuf> {
    let all = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let mut releases: Vec<_> = all.filter(|path| path.join("home").is_dir()).collect();
    releases.sort();
    assert!(releases.first().is_some_and(|first| first.ends_with("0.1.0")), "{releases:?}");
    releases
}

pub fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The backend of the kept site. Whoever holds it may use the other ports that are kept too.
pub fn backend() -> TcpListener {
    eventually("the kept ports are free", || TcpListener::bind("127.0.0.1:30444").ok())
}

pub struct Kept(Machine);

impl Deref for Kept {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Kept {
    pub fn each() -> impl Iterator<Item = Self> {
        releases().into_iter().map(|release| {
            let machine = Machine::default();
            let mut copy = Command::new("cp");
            copy.args(["-rT", "--no-preserve=mode"]).arg(release).arg(machine.path(""));
            Outcome::of(&mut copy, b"").ok();
            Self(machine)
        })
    }

    /// Leaves out the releases from before there was such an enclave.
    pub fn each_with(enclave: &str) -> Vec<Self> {
        let all = Self::each().filter(|it| it.home().join("enclaves").join(enclave).exists());
        let all: Vec<_> = all.collect();
        assert!(!all.is_empty(), "no release has kept `{enclave}`");
        all
    }

    pub fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap().trim().into()
    }

    /// `line` is split at its spaces.
    pub fn run(&self, line: &str) -> Outcome {
        self.run_in("home", line)
    }

    pub fn run_in(&self, home: &str, line: &str) -> Outcome {
        Outcome::of(&mut self.command_in(home, line), b"")
    }

    pub fn command_in(&self, home: &str, line: &str) -> Command {
        let mut command = self.command(&line.split(' ').collect::<Vec<_>>());
        command.env("DONJON_HOME", self.path(home));
        command
    }

    pub fn record(&self, name: &str) -> Record {
        Record::require(&Home::at(&self.home()).unwrap(), &name.parse().unwrap()).unwrap()
    }

    /// The new limit makes it another measurement even for the release that stored the state, so
    /// only the owner's key can open it.
    pub fn upgrade(&self, name: &str) {
        let before = self.record(name).packed.unwrap();
        let report = self.run(&format!("upgrade {name} --memory 900M --json")).json();
        assert_ne!(report["measurement"].as_str().unwrap(), hex::encode(&*before.measurement));
    }
}
