//! A private system with a stand-in for systemd, in which scripts run as root.

use std::process::Command;

use donjon_tests::{Namespaces, Outcome, eventually, executable, platform};

use crate::guide;

pub const RESTART_STORE: &str = "systemctl restart donjon-store@keys.service";

pub struct System {
    namespaces: Namespaces,
}

impl System {
    pub fn without_systemd() -> Self {
        Self { namespaces: Namespaces::boot() }
    }

    /// With a stand-in for `systemctl`.
    pub fn new() -> Self {
        let system = Self::without_systemd();
        system.write("/run/bin/systemctl", include_str!("systemctl.sh"));
        system.sh("chmod +x /run/bin/systemctl; mkdir -p /run/systemd/system").ok();
        system
    }

    pub fn with_store() -> Self {
        let system = Self::new();
        system.sh("donjon system install").ok();
        system
    }

    /// With a store whose group may sign with the keys of [`crate::site::SITES`].
    pub fn for_sites() -> Self {
        let system = Self::new();
        system.sh("donjon system install --allow sign:rsa sign:ec").ok();
        system
    }

    fn command(&self, script: &str) -> Command {
        let mut nsenter = self.namespaces.enter();
        nsenter.args(["bash", "-c", &[include_str!("prelude.sh"), script].concat()]);
        let path = format!("/run/bin:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        nsenter.env("PATH", path).env("HOME", "/run/root").env("DONJON", executable());
        let kept = ["PYTHONPATH", "DONJON_IMAGES"].map(|it| Some((it, std::env::var_os(it)?)));
        nsenter.envs(kept.into_iter().flatten());
        // This network reaches no source of collateral, so hardware is left to other tests.
        if platform().is_sgx() {
            nsenter.env("LAUNCH", "--platform sgx --simulate");
        }
        nsenter
    }

    pub fn sh(&self, script: &str) -> Outcome {
        Outcome { command: script.into(), ..Outcome::of(&mut self.command(script), b"") }
    }

    /// Waits until `script` succeeds, and gives what it printed.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        eventually(script, || Some(self.sh(script)).filter(|it| it.status == 0)).ok()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let script = format!(r#"mkdir -p "$(dirname {path})"; cat >{path}"#);
        Outcome::of(&mut self.command(&script), contents.as_ref()).ok();
    }

    /// Puts a block of the guide where its first line says.
    pub fn configure(&self, configuration: &str) {
        self.write(guide::path_of(configuration), configuration);
    }

    /// Of the host and the enclave that `donjon-keys` runs.
    pub fn store_processes(&self) -> String {
        self.sh("pgrep -u donjon-keys").ok()
    }
}

impl Drop for System {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "/run/journal /var/log/donjon-store-* /var/log/nginx/error.log /run/*.log";
            eprintln!("{}", self.sh(&format!("tail -n 20 {logs}")).stdout);
        }
    }
}
