//! The two installed OTPs that bound the supported range.

use std::path::PathBuf;
use std::process::Command;

use donjon_tests::{DEBIAN_OTP, Machine, Outcome, newest_otp};

pub struct Otp {
    /// As in the names of the test releases.
    name: &'static str,
    /// For `--runtime`.
    pub folder: String,
    root: PathBuf,
}

impl Otp {
    pub fn debian() -> Self {
        Self { name: "debian", folder: DEBIAN_OTP.into(), root: DEBIAN_OTP.into() }
    }

    pub fn newest() -> Self {
        let folder = newest_otp();
        Self { name: "newest", root: PathBuf::from(&folder).join("lib/erlang"), folder }
    }

    /// Such as 25.
    pub fn major(&self) -> u32 {
        let entries = std::fs::read_dir(self.root.join("releases")).unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).max().unwrap()
    }

    /// `project` is `shop` or `ledger`, and `variant` is `erts` or `bare`.
    pub fn release(&self, project: &str, variant: &str) -> String {
        donjon_tests::release(&format!("{project}-{}-{variant}", self.name))
    }

    /// Runs one of OTP's own programs, outside any enclave.
    pub fn tool(&self, machine: &Machine, name: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(format!("{}/bin/{name}", self.folder));
        Outcome::of(command.args(arguments).current_dir(machine.path("")), b"").ok()
    }

    pub fn run_command(&self, machine: &Machine, arguments: &[&str]) -> Command {
        machine.command(&[&["run", "--runtime", &self.folder], arguments].concat())
    }

    pub fn run(&self, machine: &Machine, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.run_command(machine, arguments), b"")
    }
}
