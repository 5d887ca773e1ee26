//! The native image, and the clients for Rust, C and C++.

mod clients;
mod crashes;
mod dependencies;
mod direct;
mod examples;
mod guards;
mod languages;
mod linux;
mod modules;
mod programs;

use std::fs;
use std::process::Command;

use donjon_client::{Client, Options};
use donjon_tests::{Machine, Outcome, built, checkout};

/// A machine on which code is built and deployed.
#[derive(Default)]
struct Rig(Machine);

impl std::ops::Deref for Rig {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl Rig {
    /// With an enclave `app` that holds `code/probe.c`.
    fn probing() -> Self {
        let rig = Self::default();
        rig.shell("cc $MODULE $CODE/probe.c -o probe.so").ok();
        rig.line("start native --name app").ok();
        rig.line("deploy app probe.so").ok();
        rig
    }

    fn shell(&self, script: &str) -> Outcome {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.path("")).env("DONJON_HOME", self.home());
        shell
            .env("TOP", checkout())
            .env("CODE", checkout().join("tests/suite/tests/native_image/code"));
        let include = checkout().join("include");
        shell.env("MODULE", format!("-shared -fPIC -Wall -Wextra -Werror -I{}", include.display()));
        shell.env("LIBDONJON", built("libdonjon.so"));
        shell.env("PKG_CONFIG_PATH", self.path("prefix/lib/pkgconfig"));
        Outcome::of(&mut shell, b"")
    }

    /// As a caller, with the token that `start` left.
    fn options(&self, name: &str) -> Options {
        let folder = self.home().join("enclaves").join(name);
        let token = fs::read_to_string(folder.join("local.token")).unwrap();
        Options::with_token(&token).at(&folder.join("socket").to_string_lossy())
    }

    fn client(&self) -> Client {
        self.options("app").connect().unwrap()
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: donjon_client::Result<T>, message: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(message), "wanted `{message}`: {error}");
}
