//! Receipts and pins of programs with modules.

use donjon_tests::Outcome;

use crate::machine_with;

const FILES: [(&str, &str); 7] = [
    (
        "main.lua",
        "local n = require 'named' + require(arg[1]) + io.read 'n' + io.open 'given':read 'n'\nprint(n) io.open('out', 'w'):write(n)",
    ),
    ("named.lua", "return 1"),
    ("computed.lua", "return 20"),
    ("input", "300"),
    ("given", "4000"),
    ("output", "4321\n"),
    ("out", "4321"),
];

#[test]
fn a_change_to_anything_fails_the_receipt() {
    let owner = machine_with(&FILES[..5]);
    let mut run = owner.command(&[
        "run",
        "--receipt",
        "r",
        "--file",
        "given",
        "--fetch",
        "out",
        "main.lua",
        "computed",
    ]);
    assert_eq!(Outcome::of(&mut run, b"300").ok(), "4321");

    let (third_party, receipt) =
        (machine_with(&FILES), std::fs::read_to_string(owner.path("r")).unwrap());
    third_party.file("r", &receipt);
    let claims =
        "--code main.lua --arg computed --file given --input input --output output --fetched out";
    let line = format!("verify r --json --trust-simulated {} {claims}", owner.host_key());
    let verify = || third_party.line(&line);
    let hash = donjon_protocol::crypto::Digest::of(b"return 20").to_string();
    assert_eq!(verify().json()["modules"][1], format!("{hash} module:computed"));

    for (name, text) in FILES {
        third_party.file(name, format!("{text} "));
        verify().fails(3, "the receipt is for other");
        third_party.file(name, text);
    }
    third_party.file("r", receipt.replace(&hash, &"0".repeat(64)));
    verify().fails(3, "the receipt is for other code");
    let mut hiding: serde_json::Value = serde_json::from_str(&receipt).unwrap();
    hiding["modules"].as_object_mut().unwrap().remove("module:computed").unwrap();
    third_party.file("r", hiding.to_string());
    verify().fails(3, "the receipt is for other code");
}

#[test]
fn a_pinned_run_is_given_no_further_module() {
    let script = "print(require('plugins.' .. arg[1]), (pcall(require, arg[2])))";
    let machine = machine_with(&[
        ("main.lua", script),
        ("plugins/a.lua", "return 'a'"),
        ("extra.lua", ""),
        ("other.lua", ""),
    ]);
    assert_eq!(machine.line("run main.lua a extra").ok(), "a\ttrue");
    assert_eq!(machine.line("run --pin main.lua main.lua a extra").ok(), "a\tfalse");
    machine.line("run --pin main.lua other.lua").fails(3, "pinned to other code");
    machine.line("run --pin main.lua --file extra.lua main.lua a extra").fails(3, "no --file");
}

#[test]
fn a_pinned_enclave_takes_nothing_from_its_owner() {
    let script = "local rate = require 'rate' return { price = function(n) return n * rate end, hidden = print }";
    let machine = machine_with(&[
        ("app.lua", script),
        ("rate.lua", "return 3"),
        ("globals.json", "{}"),
        ("result", "21"),
    ]);
    machine.line("start lua --name app --pin app.lua --expose price").ok();
    assert_eq!(machine.line("call --receipt r app price 7").ok(), "21");
    let verify = "verify r --json --code app.lua --function price --arg 7 --output result";
    assert_eq!(machine.line(verify).json()["pinned"], true);

    machine.file("rate.lua", "return 4");
    machine.line(verify).fails(3, "other code");
    for line in [
        "deploy app app.lua",
        "state import app globals.json",
        "state snapshot app",
        "state export app",
        "call app hidden",
        "call app app.hidden",
    ] {
        machine.line(line).fails(3, "pin");
    }
    assert_eq!(machine.line("call app price 7").ok(), "21");
}

#[test]
fn under_a_pin_no_file_is_a_module() {
    let script = "io.open('planted.lua', 'w'):close() print((pcall(require, 'planted')))";
    let machine = machine_with(&[("main.lua", script)]);
    assert_eq!(machine.line("run main.lua").ok(), "true");
    assert_eq!(machine.line("run --pin main.lua main.lua").ok(), "false");
}
