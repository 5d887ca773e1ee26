//! The enclave `app`, with code from `code/`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use donjon_tests::{Machine, Outcome, checkout, kill};
use serde_json::Value;

pub struct App {
    machine: Machine,
    start: String,
}

impl std::ops::Deref for App {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl App {
    /// Not started yet.
    pub fn of(kind: &str, options: &str) -> Self {
        Self { machine: Machine::default(), start: format!("start {kind} --name app {options}") }
    }

    /// Running `code/NAME.c`, which is compiled with these flags.
    pub fn native(name: &str, flags: &str, options: &str) -> Self {
        let app = Self::of("native", &format!("--timeout 0 {options}"));
        app.shell(&format!("cc $MODULE $CODE/{name}.c -o {name}.so {flags}")).ok();
        app.start();
        app.line(&format!("deploy app {name}.so")).ok();
        app
    }

    pub fn shell(&self, script: &str) -> Outcome {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.path(""));
        let include = checkout().join("include");
        shell
            .env("CODE", checkout().join("tests/suite/tests/data_folder/code"))
            .env("INCLUDE", &include);
        shell.env("MODULE", format!("-shared -fPIC -O1 -Wall -Werror -I{}", include.display()));
        Outcome::of(&mut shell, b"")
    }

    #[track_caller]
    pub fn start(&self) {
        self.line(&self.start).ok();
    }

    #[track_caller]
    pub fn stop_and_start(&self) {
        self.line("stop app").ok();
        self.start();
    }

    /// Kills the core. A stop and a start are quicker than waiting for the launcher to restart it.
    #[track_caller]
    pub fn crash(&self) {
        self.ps_entry("app")["pid"].as_u64().into_iter().for_each(|pid| kill(pid as u32));
        self.stop_and_start();
    }

    pub fn call(&self, function: &str, arguments: Value) -> Outcome {
        let arguments: Vec<_> =
            arguments.as_array().unwrap().iter().map(Value::to_string).collect();
        let words = ["call", "app", function].into_iter().chain(arguments.iter().map(|it| &it[..]));
        self.donjon(&Vec::from_iter(words))
    }

    pub fn sealed(&self) -> PathBuf {
        self.home().join("enclaves/app/sealed")
    }

    pub fn disk_use(&self) -> u64 {
        disk_use(&self.sealed())
    }
}

fn disk_use(path: &Path) -> u64 {
    let inner = fs::read_dir(path).into_iter().flatten().flatten();
    let own = fs::metadata(path).map_or(0, |it| it.blocks() * 512);
    own + inner.map(|entry| disk_use(&entry.path())).sum::<u64>()
}
