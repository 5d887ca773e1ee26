//! Watches an enclave until it ends, and ends it at a limit.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};

use donjon_protocol::control::{GUEST_MARK, Notice, SHUTDOWN_GRACE};
use donjon_protocol::fault::Fault;
use donjon_protocol::text::Escaped;

use super::{ABORT_GRACE, Ending, Instance};
use crate::readable;
use crate::sandbox::Sandbox;

/// The longest that an aborted enclave gets to tell its clients why it ends. On a busy machine it
/// needs more than [`ABORT_GRACE`]. It gets the extra time only while its memory has grown by no
/// more than [`GROWTH_DURING_GRACE`] since the abort.
const LONGEST_ABORT_GRACE: Duration = Duration::from_secs(5);
const GROWTH_DURING_GRACE: u64 = 64 << 20;
/// In bytes a second. Memory is checked again before an enclave that grows at this rate could reach
/// its limit.
const FASTEST_GROWTH: f64 = 4e9;

impl Instance {
    /// Enforces the memory limit, and keeps what the sandbox or Gramine says if it cannot start.
    /// A hypervisor is its keeper's child, and so has no `child`.
    pub(super) fn watch(
        &self,
        child: Option<Child>,
        diagnostics: PipeReader,
        scratch: Option<Box<dyn Send>>,
    ) {
        let limits = &self.limits;
        let (mut output, mut diagnostics) = (Vec::new(), Some(diagnostics));
        loop {
            let used = self.own_memory();
            // Any other failure, such as a lack of descriptors, is temporary, and memory is checked
            // again soon.
            let is_hidden = |error: &io::Error| {
                matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
            };
            if used.as_ref().is_err_and(is_hidden) && !self.has_exited() {
                self.abort(Fault::host(
                    "ended, since /proc hides its memory (hidepid), which must be limited",
                ));
            }
            let headroom = used.map_or(Some(0), |used| self.resident_limit.checked_sub(used));
            // On SGX hardware this counts only what lies outside the enclave, whose size is fixed.
            if headroom.is_none() {
                self.abort(limits.memory_fault());
            }
            let pause = (headroom.unwrap_or(0) as f64 / FASTEST_GROWTH).clamp(0.01, 1.0);
            let sandbox_exited = self.sandbox.as_ref().map_or(self.exited(), Sandbox::exited);
            let watched = [self.exited(), sandbox_exited].into_iter();
            let watched = watched.chain(diagnostics.as_ref().map(AsFd::as_fd));
            let ready = readable(watched, Some(Duration::from_secs_f64(pause)));
            if let (Some(true), Some(pipe)) = (ready.get(2), &mut diagnostics) {
                let mut buffer = [0; 1024];
                match pipe.read(&mut buffer) {
                    Ok(length @ 1..) if output.len() < 4096 => output.extend(&buffer[..length]),
                    _ => diagnostics = None,
                }
            } else if ready[0] {
                break;
            } else if ready[1] {
                // The sandbox has ended. The core notices that too, and gets time to tell its
                // clients.
                self.kill_after(LONGEST_ABORT_GRACE);
                break;
            }
        }
        self.sandbox.iter().for_each(Sandbox::remove);
        let mut how = match (self.limit.get(), child.map(|mut child| child.wait())) {
            (Some(limit), _) => format!("was {limit}"),
            (None, None) => "ended".into(),
            (None, Some(Ok(status))) => match status.signal() {
                Some(signal) => format!("was killed by signal {signal}"),
                None => format!("exited with status {}", status.code().unwrap_or_default()),
            },
            (None, Some(Err(error))) => format!("was lost: {error}"),
        };
        let output = String::from_utf8_lossy(&output);
        let output = if self.is_hypervisor { explain_end_of_vm(&output) } else { output.into() };
        if !output.trim().is_empty() {
            how += &format!(": {}", Escaped(&output.trim().replace('\n', "; ")));
        }
        drop((scratch, self.serving.try_lock_for(SHUTDOWN_GRACE)));
        self.ending.get_or_init(|| Ending { phase: *self.phase.lock(), how });
    }

    pub(super) fn serve_keeper(&self) {
        let Some(sandbox) = &self.sandbox else { return };
        sandbox.serve(|notice| match notice {
            Notice::Abort(limit) => self.abort(limit),
            // A core that leaves its notices unread loses them.
            notice => _ = self.connector.try_notify(&notice),
        });
    }

    /// The resident memory of the enclave's process, and of all processes in its sandbox.
    pub fn resident_memory(&self) -> io::Result<u64> {
        Ok(self.own_memory()? + self.workload_sandbox().map_or(0, Sandbox::resident_memory))
    }

    /// Where the process is a hypervisor, its memory cannot be held against the workload's limit.
    pub(crate) fn hypervisor_limit(&self) -> Option<u64> {
        self.is_hypervisor.then_some(self.resident_limit)
    }

    /// The processor time of the enclave's process and its sandbox, including processes that have
    /// ended there.
    pub(crate) fn cpu_time(&self) -> Duration {
        let ticks_of = |pid: u32| {
            let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            // After the name, which may hold anything: utime, stime, cutime and cstime.
            Some(
                stat.rsplit_once(") ")?
                    .1
                    .split(' ')
                    .skip(11)
                    .take(4)
                    .flat_map(str::parse::<u64>)
                    .sum::<u64>(),
            )
        };
        let processes =
            self.workload_sandbox().into_iter().flat_map(Sandbox::processes).chain([self.pid]);
        let ticks: u64 = processes.filter_map(ticks_of).sum();
        Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
    }

    fn own_memory(&self) -> io::Result<u64> {
        let counts = std::fs::read_to_string(format!("/proc/{}/statm", self.pid))?;
        let pages = counts.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok());
        Ok(pages.ok_or(io::ErrorKind::NotFound)? * rustix::param::page_size() as u64)
    }

    pub fn abort(&self, limit: Fault) {
        let _ = self.limit.set(limit.clone());
        if self.connector.try_notify(&Notice::Abort(limit)) {
            self.await_exit_after_abort();
        }
        self.kill_after(Duration::ZERO);
    }

    fn await_exit_after_abort(&self) {
        let most = self.own_memory().map_or(0, |used| used + GROWTH_DURING_GRACE);
        let (deadline, mut pause) = (Instant::now() + LONGEST_ABORT_GRACE, ABORT_GRACE);
        while !readable([self.exited()], Some(pause))[0]
            && Instant::now() < deadline
            && self.own_memory().is_ok_and(|used| used <= most)
        {
            pause = Duration::from_millis(10);
        }
    }
}

/// The hypervisor's own output is mixed with that of the VM's serial port. If the VM's init has
/// spoken, nothing else matters.
fn explain_end_of_vm(output: &str) -> String {
    let of_init = output.lines().filter_map(|line| Some(line.split_once(GUEST_MARK)?.1.trim()));
    // Firmware draws with escape sequences, and reports each step of a boot that goes well.
    let is_progress = |line: &&str| line.contains('\x1b') || line.starts_with("BdsDxe: ");
    let others = output.lines().map(str::trim).filter(|it| !it.is_empty() && !is_progress(it));
    match (Vec::from_iter(of_init), Vec::from_iter(others)) {
        (lines, _) | (_, lines) if !lines.is_empty() => lines.join("\n"),
        _ => "its VM was killed, or its kernel failed".into(),
    }
}
