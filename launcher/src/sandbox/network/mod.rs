//! The network of a sandbox. The workload never holds a socket of the host's: all is relayed.
//!
//! ```text
//!   workload's namespace          gateway's namespace         host's namespace
//!   workload's socket ── eth0 ──▶ proxy socket ◀── relay ──▶ host socket ──▶ peer
//! ```
//!
//! A *proxy socket* has the address of the peer outside, so the workload sees true addresses. One
//! for a loopback address lies in the workload's own namespace.
//!
//! The relay learns of `connect`, `bind` and `listen` through seccomp. Security does not rest on
//! that: a call that slips past seccomp reaches only these two namespaces, and each rule is checked
//! on the address that the relay itself uses on the host. `docs/network.md` has the rest.

mod connections;
mod datagrams;
mod dials;
mod distribution;
mod flows;
mod handover;
mod host;
mod icmp;
mod link;
mod listeners;
mod lookups;
mod name_server;
mod names;
mod namespaces;
mod netlink;
mod notifications;
mod offer;
mod policy;
mod ports;
mod reactor;
mod refusals;
mod relay;
mod sockets;
#[allow(unsafe_code)]
mod sys;

use std::io;
use std::os::fd::OwnedFd;
use std::panic::AssertUnwindSafe;
use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::control::Traffic;
use rustix::process::{Resource, Rlimit};

pub use self::link::serve;
pub use self::namespaces::GATEWAY;
pub use self::netlink::{LOOPBACK, Netlink};
pub use self::offer::{Routes, is_offered};
pub use self::policy::NetworkPolicy;
use self::reactor::{Mailbox, Message};
use super::message_socket::MessageSocket;
use crate::{Result, Step};

/// The longest wait for a flush. It takes this long only if a peer is slow to read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A VM may be emulated, and its network with it.
const FLUSH_TIMEOUT_IN_VM: Duration = Duration::from_secs(10);

/// The relay runs for as long as its process does.
#[derive(Clone)]
pub struct Network {
    relay: Mailbox,
    flush_timeout: Duration,
}

impl Network {
    /// Sets what the network lets through. `done` is dropped once the setting is in effect. This
    /// waits until the relay has taken the message, since a hostile core could otherwise fill the
    /// relay's mailbox.
    pub fn route(&self, traffic: Traffic, done: Vec<OwnedFd>) {
        let (taken, is_taken) = mpsc::channel();
        self.relay.post(Message::Route(traffic, done, taken));
        let _ = is_taken.recv();
    }

    /// Once the workload has ended, waits until what it sent has been passed on to the host.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        self.relay.post(Message::Flush(done));
        let _ = flushed.recv_timeout(self.flush_timeout);
    }
}

/// The caller is in the host's network namespace, and has every capability in the user namespace
/// that owns the workload's. `notifications` is the workload's seccomp listener, and the launcher
/// runs [`serve`] on the other end of `launcher`.
pub(super) fn start(
    policy: NetworkPolicy,
    workload_netns: OwnedFd,
    notifications: OwnedFd,
    launcher: MessageSocket,
) -> Result<Network> {
    // Each connection takes two descriptors.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let host = host::HostThread::start(policy.guest)?;
    let flush_timeout = if policy.guest.is_some() { FLUSH_TIMEOUT_IN_VM } else { FLUSH_TIMEOUT };
    let (sender, started) = mpsc::channel();
    crate::spawn("relay", move || {
        match relay::NetworkRelay::new(
            policy,
            host,
            link::LauncherClient(launcher),
            workload_netns,
            notifications,
        ) {
            Err(error) => drop(sender.send(Err(error))),
            Ok(relay) => {
                let _ = sender.send(Ok(Network { relay: relay.mailbox(), flush_timeout }));
                // The sandbox is not left running with no network.
                let _ = std::panic::catch_unwind(AssertUnwindSafe(|| relay.run()));
                std::process::exit(126)
            }
        }
    })?;
    started.recv().map_err(io::Error::other).step("start the network")?
}

/// How many descriptors the keeper may have. Visitors must leave some for measuring the sandbox.
fn descriptors() -> usize {
    rustix::process::getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize)
}
