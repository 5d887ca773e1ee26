//! A system that a test may change: its own processes, network, `/etc`, `/var` and `/run`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Every process in it ends when this is dropped.
pub struct Namespaces(Child);

impl Namespaces {
    /// Takes root.
    pub fn boot() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        unshare.args(["bash", "-c", include_str!("boot.sh")]);
        let mut first = Self(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let mut said = String::new();
        BufReader::new(first.0.stdout.take().unwrap()).read_line(&mut said).unwrap();
        // Without the private mounts, the test would change the real system.
        assert_eq!(said, "ready\n");
        first
    }

    /// Runs its further arguments inside, as root and with no environment.
    pub fn enter(&self) -> Command {
        let pid = self.0.id();
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--target", &pid.to_string(), "--mount", "--net"]);
        nsenter.arg(format!("--pid=/proc/{pid}/ns/pid_for_children")).env_clear();
        nsenter
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}
