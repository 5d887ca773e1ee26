//! The parent of a container's command. To the core it is the workload's main process: it passes
//! the stop signal on, runs the health check, and exits with the command's status.

use std::fs;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use donjon_core::{CommandHandler, Deployment, Image, Lifecycle};
use donjon_protocol::container::HealthCheck;
use donjon_protocol::deploy::Check;
use donjon_protocol::encoding::decode;
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use rustix::process::{DumpableBehavior, Pid, Signal};

use super::health::HealthMonitor;
use super::{Environment, evidence, readiness};
use crate::interpreter;

/// The first argument that selects this role.
pub const ROLE: &str = "container";
/// A container that does not serve after this long counts as booted all the same.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// The wait for a new image's port ends this long before the core's limit, so that it can say why.
const TRIAL_MARGIN: Duration = Duration::from_secs(20);

#[derive(Encode, Decode)]
pub enum MonitorRequest {
    #[n(0)]
    Start(#[n(0)] Launch),
    /// Waits a while for the health check to pass, or without one for a published port to be open.
    #[n(1)]
    AwaitServing,
    /// Fails unless the health check and this check pass. With neither, a published port must open.
    #[n(2)]
    Prove(#[n(0)] Option<Check>),
}

#[derive(Encode, Decode)]
pub struct Launch {
    #[n(0)]
    pub words: Vec<String>,
    #[n(1)]
    pub environment: Environment,
    #[n(2)]
    pub stop_signal: Option<u8>,
    #[n(3)]
    pub health_check: Option<HealthCheck>,
}

static IMAGE: Image = Image::new(&MONITOR).with_commands(&MONITOR);
static MONITOR: ContainerMonitor =
    ContainerMonitor { command: OnceLock::new(), health: OnceLock::new() };

struct ContainerMonitor {
    /// The process, and the signal that asks it to end.
    command: OnceLock<(Pid, Signal)>,
    health: OnceLock<HealthMonitor>,
}

pub fn run() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    super::enter()?;
    evidence::serve()?;
    donjon_workload::attach(&IMAGE);
    loop {
        std::thread::park();
    }
}

impl Lifecycle for ContainerMonitor {
    fn boot(&self, _: &[Deployment]) -> Result<(), Fault> {
        Ok(())
    }

    fn stop(&self) -> bool {
        let Some(&(pid, signal)) = self.command.get() else { return false };
        donjon_core::spawn("donjon-stop", move || ask_to_end(pid, signal)).is_ok()
    }
}

/// An entry script may swallow the signal and go on to become the server. So each program that the
/// process becomes gets it once.
fn ask_to_end(pid: Pid, signal: Signal) {
    let mut asked = None;
    loop {
        let program = Some(fs::read(format!("/proc/{}/comm", pid.as_raw_pid())).ok());
        if asked != program {
            let _ = rustix::process::kill_process(pid, signal);
            asked = program;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl CommandHandler for ContainerMonitor {
    fn command(&self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        match decode(message).map_err(Fault::failed)? {
            MonitorRequest::Start(launch) => start(launch)?,
            MonitorRequest::AwaitServing => match self.health.get() {
                Some(health) => _ = health.await_verdict(START_PATIENCE),
                None => _ = readiness::await_listener(START_PATIENCE),
            },
            MonitorRequest::Prove(check) => {
                match self.health.get() {
                    Some(health) => health.await_verdict(Duration::MAX)?,
                    None if check.is_none() => readiness::await_listener(trial_patience())?,
                    None => {}
                }
                check.map_or(Ok(()), |check| readiness::await_answer(&check))?;
            }
        }
        Ok(Vec::new())
    }
}

/// How much longer than `START_PATIENCE` a new image may take to open a port.
fn trial_patience() -> Duration {
    donjon_core::boot_limit(donjon_workload::identity().platform) - START_PATIENCE - TRIAL_MARGIN
}

fn start(Launch { words, environment, stop_signal, health_check }: Launch) -> Result<(), Fault> {
    let signal = stop_signal.map_or(Some(Signal::TERM), |it| Signal::from_named_raw(it.into()));
    let is_run = donjon_workload::identity().name.is_none();
    let started = match signal {
        Some(signal) => spawn(&words, &environment, |command| {
            command.stdin(if is_run { Stdio::inherit() } else { Stdio::null() });
        })
        .map(|child| (child, signal)),
        None => Err(io::Error::other("the image's STOPSIGNAL is a real-time signal; name another")),
    };
    let (mut child, signal) = started.unwrap_or_else(|error| {
        eprintln!("donjon: {error}");
        // As a shell would.
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        donjon_workload::exited(status, None)
    });
    MONITOR.command.get_or_init(|| (Pid::from_child(&child), signal));
    donjon_core::spawn("donjon-wait", move || {
        donjon_workload::exited(child.wait().map_or(1, shell_status), None)
    })?;
    let Some(check) = health_check else { return Ok(()) };
    let health = MONITOR.health.get_or_init(|| HealthMonitor::new(check, environment));
    donjon_core::spawn("donjon-health", || health.run())
}

pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|it| it + 128)).unwrap_or(1) as u8
}

/// Starts a program as the image's user, in a process group of its own.
pub fn spawn(
    words: &[String],
    environment: &Environment,
    set_streams: impl FnOnce(&mut Command),
) -> io::Result<Child> {
    let nothing = || io::Error::other("the image has neither an ENTRYPOINT nor a CMD to run");
    let (program, arguments) = words.split_first().ok_or_else(nothing)?;
    let mut command = Command::new(program);
    set_streams(command.args(arguments).env_clear().process_group(0));
    let user = environment.prepare(&mut command)?;
    // A thread that has become the user cannot become root again.
    let spawned = std::thread::scope(|scope| {
        let start = || user.assume().and_then(|()| command.spawn());
        let thread = std::thread::Builder::new().spawn_scoped(scope, start)?;
        thread.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    });
    spawned.map_err(|error| {
        let advice =
            if interpreter::is_missing(&command, &error) { interpreter::ADVICE } else { "" };
        io::Error::new(error.kind(), format!("cannot run {program:?}: {error}{advice}"))
    })
}
