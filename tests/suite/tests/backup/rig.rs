//! An owner with the enclave `app`, and the hosts that it runs on.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use donjon_local_files::Home;
use donjon_session::record::Record;
use donjon_tests::{Daemon, Machine, Outcome, Process, free_port};

#[derive(Default)]
pub struct Owner(Machine);

impl Deref for Owner {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Owner {
    /// With `notes` deployed to `app`, and the note "saved". `options` are for `start`.
    pub fn with_notes(self, options: &str) -> Self {
        self.line(&format!("start lua --name app {options}")).ok();
        self.deploy_notes();
        self
    }

    pub fn deploy_notes(&self) {
        self.donjon(&["deploy", "app", &self.file("notes.lua", include_str!("notes.lua"))]).ok();
        self.write("saved");
    }

    /// Another machine, with nothing but this owner's key.
    pub fn afresh(&self) -> Self {
        let fresh = Self::default();
        fs::create_dir(fresh.home()).unwrap();
        fs::copy(self.home().join("owner.pem"), fresh.home().join("owner.pem")).unwrap();
        fresh
    }

    #[track_caller]
    pub fn write(&self, note: &str) {
        self.line(&format!(r#"call app notes.write "note" "{note}""#)).ok();
    }

    pub fn ask_for_note(&self) -> Outcome {
        self.line(r#"call app notes.read "note""#)
    }

    #[track_caller]
    pub fn note(&self) -> String {
        self.ask_for_note().json().as_str().unwrap().into()
    }

    /// Gives the file's path.
    #[track_caller]
    pub fn back_up(&self) -> String {
        self.line("backup app --out app.backup").ok();
        self.path("app.backup")
    }

    pub fn restore(&self, file: &str, options: &str) -> Outcome {
        self.line(&format!("restore app {file} {options}"))
    }

    /// Returns once the enclave has fixed what the backup holds. The backup then waits for a
    /// reader.
    pub fn begin_backup(&self) -> (Process, Vec<u8>) {
        let mut command = self.command(&["backup", "app", "--out", "/dev/stdout"]);
        let (mut backup, mut start) = (Process::piped(&mut command), vec![0; 16]);
        backup.0.stdout.as_mut().unwrap().read_exact(&mut start).unwrap();
        (backup, start)
    }

    pub fn spawn(&self, line: &str) -> Process {
        let words = Vec::from_iter(line.split_whitespace());
        Process::spawn(self.command(&words).stdin(Stdio::null()).stderr(Stdio::null()))
    }

    pub fn folder(&self) -> PathBuf {
        self.home().join("enclaves/app")
    }

    pub fn record(&self) -> Record {
        Record::require(&Home::at(&self.home()).unwrap(), &"app".parse().unwrap()).unwrap()
    }

    /// Another machine, connected to the enclave at `address` with a new token.
    pub fn caller(&self, name: &str, address: &str, host: &Machine) -> Owner {
        self.line(&format!("grant app {name} --allow call:* --out {name}.token")).ok();
        let (caller, token) = (Owner::default(), self.path(&format!("{name}.token")));
        let trust = format!("--trust-simulated {}", host.host_key());
        caller.line(&format!("connect app {address} --token {token} {trust}")).ok();
        caller
    }
}

/// A machine that runs `serve` or `launch`.
pub struct Host {
    pub daemon: Option<Daemon>,
    pub machine: Machine,
    pub address: String,
    pub arguments: String,
}

impl Host {
    fn new(machine: Machine, arguments: String) -> Self {
        let mut host = Self { daemon: None, machine, address: free_address(), arguments };
        host.start();
        host
    }

    pub fn serving(owner: &Owner, options: &str) -> Self {
        let machine = Machine::default();
        machine.file("users", owner.whoami());
        Self::new(machine, format!("serve --users users {options}"))
    }

    pub fn launching(bundle: &str) -> Self {
        Self::new(Machine::default(), format!("launch {bundle}"))
    }

    /// Any earlier process is killed.
    pub fn start(&mut self) {
        self.daemon = None;
        let line = format!("{} --listen {}", self.arguments, self.address);
        self.daemon = Some(self.machine.daemon(&Vec::from_iter(line.split_whitespace())));
    }

    pub fn trust(&self) -> String {
        format!("--trust-simulated {}", self.machine.host_key())
    }

    pub fn on(&self) -> String {
        format!("--on {} {}", self.address, self.trust())
    }

    /// Where a server keeps `app`.
    pub fn folder_of(&self, owner: &Owner) -> PathBuf {
        let user = hex::encode(owner.owner_key().public_key().0);
        self.machine.home().join(format!("users/{user}/enclaves/app"))
    }
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

pub fn names_in(folder: impl AsRef<Path>) -> BTreeSet<String> {
    donjon_local_files::names_in(folder.as_ref()).unwrap().into_iter().collect()
}

pub fn copy_folder(from: &Path, to: &Path) {
    donjon_local_files::remove_folder(to).unwrap();
    Outcome::of(Command::new("cp").arg("-a").args([from, to]), b"").ok();
}

pub fn flip(path: impl AsRef<Path>, offset: u64) {
    use std::os::unix::fs::FileExt;
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}
