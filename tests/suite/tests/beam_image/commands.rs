//! The commands around the work: `ps`, `logs`, `stop`, `rm`, `whoami` and `doctor`.

use donjon_tests::{DEBIAN_OTP, Machine, Platform, eventually, is_alive, platform};
use serde_json::json;

use crate::node::{NAME, Node};

#[test]
fn an_enclave_is_listed_stopped_resumed_and_removed() {
    let node = Node::start(DEBIAN_OTP, &[]);
    let machine = &node.machine;
    let start = || machine.donjon(&["start", "beam", "--name", NAME]).ok();
    let await_end = |pid| eventually("the process ends", || (!is_alive(pid)).then_some(()));
    node.add_probe();

    let (pid, line) = (machine.pid(NAME), machine.ps_entry(NAME));
    assert!(is_alive(pid));
    let (platform, evidence) = match platform() {
        Platform::Process => ("process", "simulated"),
        Platform::Vm => ("vm", "simulated"),
        Platform::Gramine => ("sgx", "simulated"),
        Platform::Hardware => ("sgx", "hardware"),
    };
    let cells = [NAME, "beam", platform, evidence, "running"];
    assert_eq!(["name", "kind", "platform", "evidence", "state"].map(|key| &line[key]), cells);
    let table = machine.donjon(&["ps"]).ok();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..5], cells);

    start();
    assert_eq!(machine.pid(NAME), pid, "starting what runs must not restart it");

    machine.donjon(&["stop", NAME]).ok();
    await_end(pid);
    let line = machine.ps_entry(NAME);
    assert_eq!([&line["state"], &line["pid"]], [&json!("stopped"), &json!(null)]);
    node.call("probe:echo", &["1"]).fails(1, "donjon start");

    start();
    assert_eq!(node.call("probe:echo", &["1"]).json(), 1);
    let pid = machine.pid(NAME);
    machine.donjon(&["rm", NAME]).ok();
    await_end(pid);
    assert_eq!(machine.donjon(&["ps", "--json"]).json(), json!([]));

    start();
    node.call("probe:echo", &["1"]).fails(1, "no module probe");
}

#[test]
fn logs_hold_both_streams_and_the_logger() {
    let node = Node::start(DEBIAN_OTP, &[]);
    node.add_probe();
    let printed = node.eval(
        r#"io:format("to output~n"), io:format(standard_error, "to errors~n", []),
        logger:error("to the logger")"#,
    );
    assert_eq!(printed, "ok");
    for text in ["to output", "to errors", "to the logger"] {
        node.await_log(text);
    }
    let lines = node.machine.donjon(&["logs", "--json", NAME]).ok();
    let pieces = lines.lines().map(|line| line.parse::<serde_json::Value>().unwrap());
    let text: String = pieces.map(|piece| piece["text"].as_str().unwrap().to_owned()).collect();
    assert!(text.contains("to the logger"), "{text}");
}

#[test]
fn an_unknown_name_is_named() {
    let machine = Machine::default();
    machine.file("app.erl", "-module(app).");
    for arguments in [
        &["call", "ghost", "erlang:node"][..],
        &["deploy", "ghost", "app.erl"],
        &["logs", "ghost"],
        &["stop", "ghost"],
        &["rm", "ghost"],
    ] {
        machine.donjon(arguments).fails(1, "ghost");
    }
}

#[test]
fn whoami_prints_one_lasting_key_for_each_home() {
    let machine = Machine::default();
    let key = machine.whoami();
    assert_eq!(key.lines().count(), 1);
    assert_eq!(machine.whoami(), key);
    assert_eq!(machine.donjon(&["whoami", "--json"]).json()["key"], key);
    assert_ne!(machine.host_key(), key);
    assert_ne!(Machine::default().whoami(), key);
}

#[test]
fn doctor_reports_on_each_platform() {
    let machine = Machine::default();
    let findings = machine.donjon(&["doctor", "--json"]).json();
    let findings = findings.as_array().unwrap();
    let table = machine.donjon(&["doctor"]).ok();
    for platform in ["process", "vm", "sgx"] {
        assert!(findings.iter().any(|it| it["platform"] == platform), "{findings:#?}");
    }
    for finding in findings {
        assert!(table.contains(finding["subject"].as_str().unwrap()), "{table}");
        assert!(finding["platform"] != "process" || finding["status"] != "missing", "{finding}");
    }
}

#[test]
fn wrong_usage_exits_with_2_and_starts_nothing() {
    let machine = Machine::default();
    machine.file("app.erl", "-module(app).");
    for (line, message) in [
        ("frobnicate", "frobnicate"),
        ("run", "FILE"),
        ("run --memory lots app.erl", "--memory"),
        ("run --timeout soon app.erl", "--timeout"),
        ("run --allow-listen 70000 app.erl", "--allow-listen"),
        ("run --platform abacus app.erl", "--platform"),
        ("run --platform process --simulate app.erl", "--simulate"),
        ("start beam", "--name"),
        ("start cobol --name app", "cobol"),
        ("start beam --name ../app", "--name"),
        ("call app", "FUNCTION"),
        ("call app app:main bare-word", "argument 1 is not JSON"),
    ] {
        let arguments: Vec<_> = line.split(' ').collect();
        assert_eq!(machine.donjon(&arguments).fails(2, message).stdout, "");
    }
    assert_eq!(machine.donjon(&["ps", "--json"]).json(), json!([]));
}
