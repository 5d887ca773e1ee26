//! A user, a server and a third party, each in a network of their own.

use std::fs;

use donjon_test_needs::needs;
use donjon_tests::{Machine, Networks, Outcome};

use crate::write;

const SERVER: &str = "192.0.2.2:7000";
const PROGRAM: [(&str, &str); 3] = [
    ("main.lua", "print(require('formats.' .. arg[1])(require 'words'(io.read 'a')))"),
    ("words.lua", "return function(text) return select(2, text:gsub('%S+', '')) end"),
    ("formats/plain.lua", "return function(count) return count .. ' words' end"),
];

#[needs(root)]
#[test]
fn a_third_party_verifies_a_pinned_run_on_a_server_offline() {
    let networks = Networks::default();
    let [user, host, third_party] =
        [(61_700, &networks.owner), (61_701, &networks.host), (61_702, &networks.offline)]
            .map(|(uid, network)| Machine::of_user(uid, Some(network)));
    host.file("users", user.whoami());
    let (server, trust) =
        (host.daemon(&["serve", "--listen", SERVER, "--users", "users"]), host.host_key());

    write(&user, &PROGRAM);
    user.file("computed.lua", "print(require(arg[1])('a b'))");
    let run = format!("run --on {SERVER} --trust-simulated {trust}");
    assert_eq!(user.line(&format!("{run} computed.lua words")).ok(), "2");
    let line = format!("{run} --pin main.lua --receipt receipt main.lua plain");
    let words: Vec<_> = line.split(' ').collect();
    assert_eq!(Outcome::of(&mut user.command(&words), b"one two three").ok(), "3 words");
    drop(server);

    write(&third_party, &PROGRAM);
    write(&third_party, &[("input", "one two three"), ("output", "3 words\n")]);
    third_party.file("receipt", fs::read(user.path("receipt")).unwrap());
    let claims = "--code main.lua --arg plain --input input --output output";
    let verify = format!("verify receipt --json --trust-simulated {trust} {claims}");
    let report = third_party.line(&verify).json();
    assert_eq!((&report["pinned"], &report["stateful"]), (&true.into(), &false.into()));
    assert_eq!(report["matches"], serde_json::json!(["code", "arguments", "input", "output"]));
    third_party.file("formats/plain.lua", "return function() return '3 words' end");
    third_party.line(&verify).fails(3, "the receipt is for other code");
}
