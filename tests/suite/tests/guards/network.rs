//! Two network namespaces, joined by one wire and to nothing else.

use std::fs::{self, File};
use std::process::Command;

use donjon_tests::{Outcome, eventually};

use crate::Background;
use crate::search::holds;

pub const HOST_IP: &str = "192.0.2.2";

pub struct Network {
    pub owner: String,
    pub host: String,
}

fn ip(arguments: &str) -> Outcome {
    Outcome::of(Command::new("ip").args(arguments.split(' ')), b"")
}

fn inside(namespace: &str) -> Command {
    let mut command = Command::new("ip");
    command.args(["netns", "exec", namespace]);
    command
}

impl Network {
    pub fn new() -> Self {
        let [owner, host] =
            ["owner", "host"].map(|it| format!("donjon-{it}-{}", std::process::id()));
        let network = Self { owner, host };
        let Self { owner, host } = &network;
        ip(&format!("netns add {owner}")).ok();
        ip(&format!("netns add {host}")).ok();
        ip(&format!("-n {owner} link add wire type veth peer name wire netns {host}")).ok();
        for (side, address) in [(owner, "192.0.2.1"), (host, HOST_IP)] {
            ip(&format!("-n {side} address add {address}/24 dev wire")).ok();
            ip(&format!("-n {side} link set wire up")).ok();
            ip(&format!("-n {side} link set lo up")).ok();
        }
        network
    }

    /// Records the wire and the host's loopback into `file`, from when it returns.
    pub fn record(&self, file: &str) -> Background {
        let log = format!("{file}.log");
        let mut tcpdump = inside(&self.host);
        tcpdump.args("tcpdump -i any -n -U -B 32768 -Z root -w -".split(' '));
        tcpdump.stdout(File::create(file).unwrap()).stderr(File::create(&log).unwrap());
        let mut tcpdump = Background::start(&mut tcpdump);
        eventually("tcpdump listens", || {
            let said = fs::read_to_string(&log).unwrap();
            assert!(tcpdump.0.try_wait().unwrap().is_none(), "{said}");
            said.contains("listening on").then_some(())
        });
        tcpdump
    }

    /// All that was recorded so far. Text sent in clear marks the end, and shows that it is seen.
    pub fn recorded(&self, file: &str, port: u16) -> Vec<u8> {
        const END: &str = "this-went-in-clear";
        let send = format!("echo {END} > /dev/tcp/{HOST_IP}/{port}");
        Outcome::of(inside(&self.owner).args(["bash", "-c", &send]), b"").ok();
        eventually("tcpdump sees clear text", || fs::read(file).ok().filter(|it| holds(it, END)))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for side in [&self.owner, &self.host] {
            ip(&format!("netns delete {side}"));
        }
    }
}
