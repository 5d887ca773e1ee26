//! An enclave with a site, the authority that certifies it, and both ends of a connection.

mod authority;
pub mod backend;
pub mod peer;
mod program;
mod watch;

use std::ops::Deref;
use std::process::Command;

use donjon_tests::manual::Page;
use donjon_tests::{Machine, Outcome, free_port};

pub use program::{Program, without_network};

/// The guide's first block of code that holds `words`.
#[track_caller]
pub fn guide(words: &str) -> String {
    Page::read("docs/tls.md").block(words)
}

/// The guide's site, with more lines.
pub fn site(backend: u16, lines: &str) -> String {
    let file = guide("[[site]]").replace("8080", &backend.to_string());
    format!("{}{lines}\n", file.split_once('\n').unwrap().1)
}

/// The enclave `web`, whose key `web` is certified for example.org by `chain.pem`.
pub struct Front {
    machine: Machine,
    pub port: u16,
}

impl Deref for Front {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Front {
    /// With an authority, and no enclave yet.
    pub fn bare() -> Self {
        let front = Self { machine: Machine::default(), port: free_port() };
        front.make_authority();
        front
    }

    /// With nothing deployed yet.
    pub fn new() -> Self {
        let front = Self::bare();
        front.run("donjon start tls --name web").ok();
        front.run("donjon key gen web --type p256 --in web").ok();
        front.run("donjon key csr web --dns example.org --in web --out chain.csr").ok();
        front.issue("chain", "example.org");
        front
    }

    pub fn serving(backend: u16, lines: &str) -> Self {
        let front = Self::new();
        front.deploy(&site(backend, lines)).ok();
        front
    }

    /// `text` is all of the file but its first line, which says where to listen.
    pub fn deploy(&self, text: &str) -> Outcome {
        self.file("site.toml", format!("listen = \"127.0.0.1:{}\"\n{text}", self.port));
        self.run("donjon deploy web site.toml")
    }

    /// A line of words, without a shell. No program can hang a test for good.
    pub fn program(&self, line: &str) -> Command {
        let words: Vec<_> = line.split_whitespace().collect();
        if words[0] == "donjon" {
            return self.command(&words[1..]);
        }
        let mut command = Command::new("timeout");
        command.arg("600").args(words).current_dir(self.path("")).env("HOME", self.path(""));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.program(line), b"")
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `target` is a host name, with or without a path.
    pub fn curl(&self, target: &str, options: &str) -> Outcome {
        let route = format!("--noproxy * --connect-to ::127.0.0.1:{}", self.port);
        self.run(&format!("curl -sS --cacert root.pem {route} {options} https://{target}"))
    }

    /// Sends one request, and reads until the server closes.
    pub fn s_client(&self, options: &str) -> Outcome {
        let line = format!(
            "openssl s_client -connect 127.0.0.1:{} -CAfile root.pem -verify_return_error \
             -ign_eof {options}",
            self.port
        );
        Outcome::of(&mut self.program(&line), b"GET / HTTP/1.0\r\n\r\n")
    }

    pub fn metric(&self, name: &str) -> u64 {
        self.run("donjon metrics web --json").json()[name].as_u64().unwrap()
    }

    pub fn log(&self) -> String {
        self.run("donjon logs web").ok()
    }
}
