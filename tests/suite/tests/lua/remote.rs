//! A user, a server and a third party, each in a network of their own.

use std::fs;
use std::process::Command;

use donjon_tests::{Machine, Outcome, skip};

use crate::{donjon, write};

const SERVER: &str = "192.0.2.2:7000";
const PROGRAM: [(&str, &str); 3] = [
    ("main.lua", "print(require('formats.' .. arg[1])(require 'words'(io.read 'a')))"),
    ("words.lua", "return function(text) return select(2, text:gsub('%S+', '')) end"),
    ("formats/plain.lua", "return function(count) return count .. ' words' end"),
];

/// The user's, the server's, and one that has no wire.
struct Networks([String; 3]);

fn ip(arguments: &str) -> Outcome {
    Outcome::of(Command::new("ip").args(arguments.split(' ')), b"")
}

impl Networks {
    fn new() -> Self {
        let networks =
            Self(["user", "host", "none"].map(|it| format!("lua-{it}-{}", std::process::id())));
        networks.0.iter().for_each(|name| drop(ip(&format!("netns add {name}")).ok()));
        let [user, host, _] = &networks.0;
        ip(&format!("-n {user} link add wire type veth peer name wire netns {host}")).ok();
        for (side, address) in [(user, "192.0.2.1"), (host, "192.0.2.2")] {
            ip(&format!("-n {side} address add {address}/24 dev wire")).ok();
            ip(&format!("-n {side} link set wire up")).ok();
            ip(&format!("-n {side} link set lo up")).ok();
        }
        networks
    }
}

impl Drop for Networks {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(ip(&format!("netns delete {name}"))));
    }
}

#[test]
fn a_third_party_verifies_a_pinned_run_on_a_server_offline() {
    if !rustix::process::geteuid().is_root() {
        return skip("it takes root to make users and networks");
    }
    let networks = Networks::new();
    let [user, host, third_party] =
        [0, 1, 2].map(|it| Machine::of_user(61_700 + it as u32, Some(&networks.0[it])));
    host.file("users", user.whoami());
    let (server, trust) =
        (host.daemon(&["serve", "--listen", SERVER, "--users", "users"]), host.host_key());

    write(&user, &PROGRAM);
    user.file("computed.lua", "print(require(arg[1])('a b'))");
    let run = format!("run --on {SERVER} --trust-simulated {trust}");
    assert_eq!(donjon(&user, &format!("{run} computed.lua words")).ok(), "2");
    let line = format!("{run} --pin main.lua --receipt receipt main.lua plain");
    let words: Vec<_> = line.split(' ').collect();
    assert_eq!(Outcome::of(&mut user.command(&words), b"one two three").ok(), "3 words");
    drop(server);

    write(&third_party, &PROGRAM);
    write(&third_party, &[("input", "one two three"), ("output", "3 words\n")]);
    third_party.file("receipt", fs::read(user.path("receipt")).unwrap());
    let claims = "--code main.lua --arg plain --input input --output output";
    let verify = format!("verify receipt --json --trust-simulated {trust} {claims}");
    let report = donjon(&third_party, &verify).json();
    assert_eq!((&report["pinned"], &report["stateful"]), (&true.into(), &false.into()));
    assert_eq!(report["matches"], serde_json::json!(["code", "arguments", "input", "output"]));
    third_party.file("formats/plain.lua", "return function() return '3 words' end");
    donjon(&third_party, &verify).fails(3, "the receipt is for other code");
}
