//! Other programs: running them, and what they have used.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use donjon_tests::{Outcome, children_of};
use rustix::process::{Signal, set_parent_process_death_signal, setsid};

pub fn run(command: &mut Command) -> String {
    Outcome::of(command, b"").ok()
}

/// Linux schedules each session as a group, and an enclave has its own. In the benchmark's session,
/// a peer would share its time with the load.
#[allow(unsafe_code)]
pub fn in_own_session(command: &mut Command) -> &mut Command {
    // The terminal's Ctrl-C no longer reaches it.
    let leave = || Ok(setsid().and_then(|_| set_parent_process_death_signal(Some(Signal::TERM)))?);
    // SAFETY: the closure only makes two system calls.
    unsafe { command.pre_exec(leave) }
}

/// It is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(in_own_session(command).spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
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

/// In bytes, with each shared page divided among all that map it.
pub fn proportional_memory(processes: &[u32]) -> f64 {
    let sizes =
        processes.iter().flat_map(|pid| proc_field(&format!("/proc/{pid}/smaps_rollup"), "Pss"));
    sizes.sum::<u64>() as f64 * 1024.0
}

/// A process and then its descendants. `/proc` is read only once, since the caller may be timing
/// something else.
pub fn with_descendants(pid: u32) -> Vec<u32> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let all = names.filter_map(|name| name.to_str()?.parse::<u32>().ok());
    let parents: Vec<_> = all
        .filter_map(|it| Some((it, proc_field(&format!("/proc/{it}/status"), "PPid")?)))
        .collect();
    let (mut found, mut next) = (vec![pid], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(parents.iter().filter(|it| it.1 == u64::from(parent)).map(|it| it.0));
        next += 1;
    }
    found
}

pub fn parent_of(pid: u32) -> u32 {
    proc_field(&format!("/proc/{pid}/status"), "PPid").expect("the process is running") as u32
}

/// The CPU time of the living threads of a process and its children, in user and kernel mode.
pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let reports = threads.flat_map(|it| fs::read_to_string(it.path().join("schedstat")));
    let own: f64 = reports.filter_map(|it| it.split(' ').next()?.parse::<f64>().ok()).sum();
    own / 1e9 + children_of(pid).into_iter().map(cpu_seconds).sum::<f64>()
}

/// Of all that this process has waited for.
pub fn cpu_seconds_of_ended_children() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(13).take(2);
    let ticks: f64 = ticks.map(|it| it.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}
