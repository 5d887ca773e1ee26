//! Starts the workload's main process, and sees to it that nothing outlives that.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use donjon_protocol::encoding::read_frame;
use donjon_protocol::fault::Fault;
use donjon_workload::messages::CONTROL_DESCRIPTOR;
use donjon_workload::socket;
use rustix::io::FdFlags;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

use super::messages::{Exit, Kill};

pub struct Processes {
    core: Arc<UnixStream>,
}

impl Processes {
    pub fn new(core: UnixStream) -> Result<Self, Fault> {
        let core = Arc::new(core);
        let orders = core.clone();
        donjon_core::spawn("donjon-kill", move || {
            while let Ok(Kill) = read_frame(&*orders, 16) {
                kill_all();
            }
            // With its first process, the kernel ends the whole sandbox.
            std::process::exit(0)
        })?;
        Ok(Self { core })
    }

    pub fn start(&self, mut command: Command, control: OwnedFd) -> Result<u32, Fault> {
        let name = command.get_program().to_string_lossy().into_owned();
        let failed = |error: std::io::Error| Fault::failed(format!("cannot start {name}: {error}"));
        let inherited = rustix::io::fcntl_dupfd_cloexec(control, CONTROL_DESCRIPTOR)
            .and_then(|it| rustix::io::fcntl_setfd(&it, FdFlags::empty()).map(|()| it));
        let _inherited = inherited.map_err(|error| failed(error.into()))?;
        // The thread comes first, for the workload may use up the limit on threads.
        let (core, (started, main)) = (self.core.clone(), std::sync::mpsc::channel());
        donjon_core::spawn("donjon-reaper", move || {
            let _ = main.recv().map(|main| socket::send(&core, &reap(main)));
        })?;
        let child = command.process_group(0).spawn().map_err(failed)?;
        let _ = started.send(Pid::from_child(&child));
        Ok(child.id())
    }
}

/// Also reaps the orphans that come to this process meanwhile.
fn reap(main: Pid) -> Exit {
    let ended = std::iter::from_fn(wait_for_any).find(|(pid, _)| *pid == main);
    kill_all();
    while wait_for_any().is_some() {}
    let status = ended.map(|(_, status)| status);
    match status.and_then(WaitStatus::terminating_signal) {
        Some(signal) => Exit::Signal(signal as u8),
        None => Exit::Status(status.and_then(WaitStatus::exit_status).unwrap_or(1) as u8),
    }
}

/// `None` when there are no children.
fn wait_for_any() -> Option<(Pid, WaitStatus)> {
    rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).ok()?
}

fn kill_all() {
    // That is `kill(-1)`, which spares the caller. It fails only if there is no other process.
    let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
}
