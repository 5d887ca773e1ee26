//! Other programs: running them, and what they have used.

use std::fs;
use std::process::{Child, Command};

use donjon_tests::{Outcome, children_of};

pub fn run(command: &mut Command) -> String {
    Outcome::of(command, b"").ok()
}

/// It is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The number in a line of a file such as `/proc/PID/status`, while the file is there.
pub fn proc_field(path: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}

/// A size in `/proc/PID/status`, in bytes.
pub fn memory(pid: u32, field: &str) -> Option<f64> {
    proc_field(&format!("/proc/{pid}/status"), field).map(|kilobytes| kilobytes as f64 * 1024.0)
}

/// Of a process's living threads and of its children's, in the kernel and out of it.
pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let reports = threads.flat_map(|it| fs::read_to_string(it.path().join("schedstat")));
    let own: f64 = reports.filter_map(|it| it.split(' ').next()?.parse::<f64>().ok()).sum();
    own / 1e9 + children_of(pid).into_iter().map(cpu_seconds).sum::<f64>()
}
