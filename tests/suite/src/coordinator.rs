//! A machine that runs `donjon coordinator`.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{Daemon, Machine, free_port};

pub struct CoordinatorHost {
    daemon: Option<Daemon>,
    pub machine: Machine,
    pub address: String,
    metrics: String,
    /// Further options, for the next start.
    pub options: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
}

impl CoordinatorHost {
    /// It is running, with these owners as its users.
    pub fn of(owners: &[&Machine]) -> Self {
        let mut host = Self::on(Machine::default(), "127.0.0.1", owners);
        host.start();
        host
    }

    /// It is not running yet.
    pub fn on(machine: Machine, ip: &str, owners: &[&Machine]) -> Self {
        machine.file("users", Vec::from_iter(owners.iter().map(|it| it.whoami())).join("\n"));
        let (address, metrics) =
            (format!("{ip}:{}", free_port()), format!("127.0.0.1:{}", free_port()));
        Self { daemon: None, machine, address, metrics, options: Vec::new(), variables: Vec::new() }
    }

    pub fn key(&self) -> String {
        self.machine.line("whoami --coordinator").ok()
    }

    /// What follows `--coordinator`.
    pub fn name(&self) -> String {
        format!("{}@{}", self.key(), self.address)
    }

    /// Kills it first, if it runs.
    pub fn start(&mut self) {
        self.kill();
        let words = [
            "coordinator",
            "--users",
            "users",
            "--listen",
            &self.address,
            "--metrics",
            &self.metrics,
        ];
        let mut command = self.machine.command(&words);
        command.args(&self.options).envs(self.variables.clone());
        self.daemon = Some(Daemon::start(command, self.machine.path("log")));
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().pid()
    }

    /// Since its last start.
    pub fn log(&self) -> String {
        self.daemon.as_ref().unwrap().log()
    }

    pub fn metric(&self, name: &str) -> u64 {
        let (mut socket, mut page) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut page).unwrap();
        let start = format!("donjon_coordinator_{name} ");
        page.lines().find_map(|line| line.strip_prefix(&start)).expect(&page).parse().unwrap()
    }
}
