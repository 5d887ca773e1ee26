//! Network namespaces: two that are joined by one wire and to nothing else, and one with no wire.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::Outcome;

/// The names of the namespaces, for [`crate::Machine::of_user`]. Making them takes root.
pub struct Networks {
    pub owner: String,
    pub host: String,
    pub offline: String,
}

fn ip(arguments: &str) -> Outcome {
    Outcome::of(Command::new("ip").args(arguments.split(' ')), b"")
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// When it is dropped, the thread goes back to the network that it came from.
pub struct NetworkGuard(File);

impl Drop for NetworkGuard {
    fn drop(&mut self) {
        enter(&self.0);
    }
}

impl Networks {
    pub const HOST_IP: &str = "192.0.2.2";

    /// Moves this thread, and so all that it starts, into the host's network.
    pub fn enter_host(&self) -> NetworkGuard {
        let before = NetworkGuard(File::open("/proc/thread-self/ns/net").unwrap());
        enter(&File::open(format!("/run/netns/{}", self.host)).unwrap());
        before
    }

    fn all(&self) -> [&String; 3] {
        [&self.owner, &self.host, &self.offline]
    }
}

impl Default for Networks {
    fn default() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let (pid, number) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let [owner, host, offline] =
            ["owner", "host", "offline"].map(|it| format!("donjon-{it}-{pid}-{number}"));
        let networks = Self { owner, host, offline };
        for name in networks.all() {
            ip(&format!("netns add {name}")).ok();
        }
        let Self { owner, host, .. } = &networks;
        ip(&format!("-n {owner} link add wire type veth peer name wire netns {host}")).ok();
        for (side, address) in [(owner, "192.0.2.1"), (host, Self::HOST_IP)] {
            ip(&format!("-n {side} address add {address}/24 dev wire")).ok();
            ip(&format!("-n {side} link set wire up")).ok();
            ip(&format!("-n {side} link set lo up")).ok();
        }
        networks
    }
}

impl Drop for Networks {
    fn drop(&mut self) {
        for name in self.all() {
            ip(&format!("netns delete {name}"));
        }
    }
}
