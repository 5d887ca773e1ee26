//! The process that holds a sandbox from outside, and takes it down when the launcher hangs up.

use std::os::fd::{AsFd, OwnedFd};

use minicbor::{Decode, Encode};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions};

use super::channel::Channel;
use super::init::{self, Built};
use super::{Plan, network, sys, volume};
use crate::{Result, Step, jail};

pub const PROGRAM_NAME: &str = "donjon-keeper";

/// What a keeper tells its launcher.
#[derive(Encode, Decode)]
pub enum Event {
    /// With it come init's pidfd, the socket to init, the network's link, and the FUSE connection
    /// if there is one.
    #[n(0)]
    Built {
        #[n(0)]
        init: u32,
    },
    #[n(1)]
    Failed(#[n(0)] String),
}

/// In a process that was started as a keeper, does a keeper's work and exits.
pub fn run_if_asked() {
    if std::env::args_os().next().is_none_or(|name| name != PROGRAM_NAME) {
        return;
    }
    let kept = jail::sys::close_inherited_descriptors().step("close inherited descriptors");
    let Err(error) = kept.and_then(|()| keep()) else { std::process::exit(0) };
    let told = launcher().is_ok_and(|it| it.send(&Event::Failed(error.to_string()), &[]).is_ok());
    if !told {
        eprintln!("{error}");
    }
    std::process::exit(126)
}

fn launcher() -> Result<Channel> {
    std::io::stdin().as_fd().try_clone_to_owned().map(Channel).step("reach the launcher")
}

fn keep() -> Result<()> {
    rustix::process::setsid().step("leave the terminal")?;
    let _ = rustix::thread::set_name(c"donjon-keeper");
    let (plan, _): (Plan, _) = launcher()?.receive().step("hear from the launcher")?;
    jail::root::enter_user_namespace(sys::unshare_user_namespace)
        .map_err(jail::root::namespaces_refused)?;

    let (to_init, to_keeper) = Channel::pair().step("make a socket")?;
    let Some((pid, process)) = sys::fork_init().map_err(jail::root::namespaces_refused)? else {
        drop(to_init);
        init::run(&plan, &to_keeper)
    };
    drop(to_keeper);
    let mut init = Init { pid, process, volume: None };
    sys::ignore_requests_to_end();
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .step("close the memory")?;

    let Built { socket, mount_namespace, network_namespace, notifications, volume } =
        Built::receive(&to_init)?;
    init.volume = volume.as_ref().map(|(_, number)| (mount_namespace, *number));
    let (link, launchers_end) = Channel::pair().step("make a socket")?;
    let network = network::start(plan.network, network_namespace, notifications, link)?;
    let launcher = launcher()?;
    let mut descriptors = vec![init.process.as_fd(), socket.as_fd(), launchers_end.as_fd()];
    descriptors.extend(volume.as_ref().map(|(connection, _)| connection.as_fd()));
    let built = Event::Built { init: pid.as_raw_pid() as u32 };
    launcher.send(&built, &descriptors).step("report to the launcher")?;
    drop((socket, launchers_end, volume));

    let mut ends =
        [PollFd::new(&launcher, PollFlags::RDHUP), PollFd::new(&init.process, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut ends, None)).step("watch the sandbox")?;
    drop(init);
    network.flush();
    Ok(())
}

/// Dropping it ends every process of the sandbox, and waits for that.
struct Init {
    pid: Pid,
    process: OwnedFd,
    /// The namespace that has the FUSE mount, and the number of its connection.
    volume: Option<(OwnedFd, u32)>,
}

impl Drop for Init {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        if let Some((namespace, number)) = &self.volume {
            // Without it, the connection still ends with the last process that holds it.
            let _ = volume::abort(namespace, *number);
        }
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}
