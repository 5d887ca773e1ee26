//! A switch with three hosts on it. Nothing here can reach, or be reached from, anywhere else.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use donjon_tests::Outcome;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// While it lasts, the thread that made it is on the switch, as is all that the thread starts.
pub struct Network {
    outside: File,
    switch: File,
    hosts: Vec<File>,
}

const OWNER: &str = "192.0.2.100";

pub fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn ip(lines: &str) {
    Outcome::of(Command::new("ip").args(["-batch", "-"]), lines.as_bytes()).ok();
}

/// Only its descriptor keeps a namespace alive, so nothing is left behind, however the test ends.
fn namespace(prepare: impl FnOnce(&str)) -> File {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let name = format!("donjon-cluster-{}-{number}", std::process::id());
    ip(&format!("netns add {name}"));
    let namespace = File::open(format!("/run/netns/{name}")).unwrap();
    prepare(&name);
    ip(&format!("netns delete {name}"));
    namespace
}

impl Network {
    pub fn new() -> Self {
        let outside = File::open("/proc/thread-self/ns/net").unwrap();
        let mut network = Self { outside, switch: namespace(|_| ()), hosts: Vec::new() };
        enter(&network.switch);
        // The bridge gets a fixed MAC address, or the address would change as hosts are plugged in.
        ip(&format!(
            "link add switch address 02:00:00:00:00:01 up type bridge
             address add {OWNER}/24 dev switch\nlink set lo up"
        ));
        for host in 0..3 {
            network.hosts.push(namespace(|name| {
                ip(&format!(
                    "link add port{host} up master switch type veth peer name wire netns {name}"
                ))
            }));
            let own = address(host);
            let lines = format!("address add {own}/24 dev wire\nlink set wire up\nlink set lo up");
            network.on(host, || ip(&lines));
        }
        network
    }

    /// What `work` starts runs on that host.
    pub fn on<T>(&self, host: usize, work: impl FnOnce() -> T) -> T {
        enter(&self.hosts[host]);
        let result = work();
        enter(&self.switch);
        result
    }

    fn filter(&self, host: usize, incoming: &str, outgoing: &str) {
        let rules = format!(
            "flush ruleset\ntable inet cut {{
                 chain incoming {{ type filter hook input priority 0; {incoming}\n}}
                 chain outgoing {{ type filter hook output priority 0; {outgoing}\n}}
             }}\n"
        );
        self.on(host, || Outcome::of(Command::new("nft").args(["-f", "-"]), rules.as_bytes())).ok();
    }

    /// Cuts the host off from everybody. Its packets are dropped without an error.
    pub fn cut_off(&self, host: usize) {
        self.filter(host, "iifname wire drop", "oifname wire drop");
    }

    /// The other hosts still reach it.
    pub fn shut_owner_out(&self, host: usize) {
        self.filter(host, &format!("ip saddr {OWNER} tcp flags syn reject with tcp reset"), "");
    }

    pub fn heal(&self, host: usize) {
        self.filter(host, "", "");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        enter(&self.outside);
    }
}
