//! A running `donjon serve`, and its users.

use std::any::Any;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use donjon_session::Address;
use donjon_session::host_client::HostClient;
use donjon_tests::{
    Daemon, Machine, Outcome, Process, enclaves_of, eventually, free_port, is_alive, signal,
};
use parking_lot::RwLock;

use crate::metrics::Metrics;

/// Guards the machine's cores. A test with many clients would starve a test that ran beside it.
static CORES: RwLock<()> = RwLock::new(());

pub struct Server {
    daemon: Option<Daemon>,
    pub machine: Machine,
    pub port: u16,
    pub metrics_port: u16,
    pub key: String,
    pub options: Vec<String>,
    _cores: Box<dyn Any + Sync>,
}

impl Server {
    pub fn new(options: &[&str]) -> Self {
        Self::on(Machine::default(), options)
    }

    /// Waits until no other test has a server, and keeps other tests from starting one.
    pub fn alone() -> Self {
        Self::with(Box::new(CORES.write()), Machine::default(), &[])
    }

    pub fn on(machine: Machine, options: &[&str]) -> Self {
        Self::with(Box::new(CORES.read_recursive()), machine, options)
    }

    fn with(_cores: Box<dyn Any + Sync>, machine: Machine, options: &[&str]) -> Self {
        machine.file("users", "");
        let (key, options) = (machine.host_key(), options.iter().map(|it| (*it).into()).collect());
        let (port, metrics_port) = (free_port(), free_port());
        let mut server = Self { daemon: None, machine, port, metrics_port, key, options, _cores };
        server.start();
        server
    }

    pub fn start(&mut self) {
        let (address, metrics) = (self.address(), format!("127.0.0.1:{}", self.metrics_port));
        let serve = ["serve", "--listen", &address, "--users", "users", "--metrics", &metrics];
        let options = self.options.iter().map(String::as_str);
        let mut command = self.machine.command(&Vec::from_iter(serve.into_iter().chain(options)));
        // The newest OTP is left out, although a machine's `PATH` usually has it.
        command.env("PATH", std::env::var_os("PATH").unwrap());
        self.daemon = Some(Daemon::start(command, self.machine.path("serve.log")));
    }

    /// Sends SIGTERM, and gives the exit status.
    pub fn terminate(&mut self) -> Option<i32> {
        self.daemon.take().unwrap().terminate()
    }

    /// SIGKILL for the server and each enclave. The server is frozen first, so that it starts none.
    pub fn kill_everything(&mut self) {
        signal(self.pid(), "STOP");
        let enclaves = self.enclaves();
        assert!(!enclaves.is_empty());
        enclaves.iter().for_each(|pid| signal(*pid, "KILL"));
        self.daemon = None;
        eventually("the enclaves die", || (!enclaves.iter().any(|it| is_alive(*it))).then_some(()));
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().pid()
    }

    /// The processes of its enclaves, spares included.
    pub fn enclaves(&self) -> Vec<u32> {
        enclaves_of(self.pid()).into_iter().filter(|pid| is_alive(*pid)).collect()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn host_client(&self) -> HostClient {
        HostClient::connect(&Address::Remote(self.address())).unwrap()
    }

    pub fn metrics(&self) -> Metrics {
        Metrics::scrape(self.metrics_port)
    }

    pub fn admit(&self, key: impl std::fmt::Display) {
        let mut users = fs::File::options().append(true).open(self.machine.path("users")).unwrap();
        writeln!(users, "{key}").unwrap();
    }

    pub fn stranger(&self) -> User {
        let machine = Machine::default();
        machine.file("job.erl", include_str!("job.erl"));
        User { key: machine.whoami(), machine, address: self.address(), host: self.key.clone() }
    }

    pub fn user(&self) -> User {
        let user = self.stranger();
        self.admit(&user.key);
        user
    }

    pub fn folder_of(&self, user: &User, name: &str) -> PathBuf {
        let account = hex::encode(user.owner_key().public_key().0);
        self.machine.home().join("users").join(account).join("enclaves").join(name)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let (true, Some(daemon)) = (std::thread::panicking(), &self.daemon) {
            eprintln!("the server's log:\n{}", daemon.log());
        }
    }
}

/// An owner's machine, with `job.erl` in its folder.
pub struct User {
    machine: Machine,
    pub key: String,
    /// What it gives to `--on`.
    pub address: String,
    host: String,
}

impl Deref for User {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl User {
    /// `run` or `start`, on the server.
    pub fn remotely(&self, verb: &str, arguments: &[&str]) -> Command {
        let remote = [verb, "--on", &self.address, "--trust-simulated", &self.host];
        self.command(&[&remote, arguments].concat())
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.remotely("run", arguments), b"")
    }

    pub fn start(&self, name: &str, options: &[&str]) -> Outcome {
        Outcome::of(self.remotely("start", &["beam", "--name", name]).args(options), b"")
    }

    /// Starts a named enclave, and deploys `job` to it.
    pub fn start_job(&self, name: &str) {
        self.start(name, &[]).ok();
        self.donjon(&["deploy", name, "job.erl"]).ok();
    }

    #[track_caller]
    pub fn assert_answers(&self, name: &str) {
        assert_eq!(self.donjon(&["call", name, "job:echo", "7"]).ok(), "7");
    }

    /// Returns once the program is running.
    pub fn begin_endless_run(&self) -> Process {
        let mut run = Process::piped(&mut self.remotely("run", &["job.erl", "wait"]));
        let mut line = String::new();
        BufReader::new(run.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "waiting\n");
        run
    }
}
