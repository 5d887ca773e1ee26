//! A system that a test may change: its own processes, network, `/etc`, `/var` and `/run`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use donjon_tests::{Outcome, Platform, eventually, executable, platform, skip};

use crate::guide;

pub const RESTART_STORE: &str = "systemctl restart donjon-store@keys.service";

pub struct System {
    namespaces: Child,
}

impl System {
    pub fn without_systemd() -> Option<Self> {
        if !rustix::process::geteuid().is_root() {
            skip("it takes root to install a store");
            return None;
        }
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        unshare.args(["bash", "-c", include_str!("boot.sh")]);
        let mut namespaces = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        BufReader::new(namespaces.stdout.take().unwrap()).read_line(&mut said).unwrap();
        let system = Self { namespaces };
        // Or else what follows would change the real system.
        assert_eq!(said, "ready\n");
        Some(system)
    }

    /// With a stand-in for `systemctl`.
    pub fn new() -> Option<Self> {
        let system = Self::without_systemd()?;
        system.write("/run/bin/systemctl", include_str!("systemctl.sh"));
        system.sh("chmod +x /run/bin/systemctl; mkdir -p /run/systemd/system").ok();
        Some(system)
    }

    pub fn with_store() -> Option<Self> {
        Self::new().inspect(|system| drop(system.sh("donjon system install").ok()))
    }

    fn command(&self, script: &str) -> Command {
        let pid = self.namespaces.id();
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &pid.to_string(), "--mount", "--net"]);
        nsenter.arg(format!("--pid=/proc/{pid}/ns/pid_for_children"));
        nsenter.args(["bash", "-c", &[include_str!("prelude.sh"), script].concat()]);
        let path = format!("/run/bin:{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        nsenter.env_clear().env("PATH", path).env("HOME", "/run/root").env("DONJON", executable());
        let kept = ["PYTHONPATH", "DONJON_IMAGES"].map(|it| Some((it, std::env::var_os(it)?)));
        nsenter.envs(kept.into_iter().flatten());
        // This network reaches no source of collateral, so hardware is left to other tests.
        if platform() != Platform::Process {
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
        drop(self.namespaces.stdin.take());
        let _ = self.namespaces.wait();
    }
}
