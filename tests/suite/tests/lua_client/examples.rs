//! The three examples, by the commands of their READMEs.

use std::fs;

use donjon_tests::{Daemon, Machine, Outcome, free_port};

use crate::{lua, machine_with, program, run, start};

fn shell(machine: &Machine, line: &str) -> Outcome {
    run(machine, "sh", &["-c", line])
}

#[test]
fn the_filter_keeps_the_packets_that_tcpdump_keeps() {
    let machine = machine_with("examples/filter");
    run(&machine, "lua5.4", &["generate.lua"]).ok();
    assert_eq!(fs::read_to_string(machine.path("rules.txt")).unwrap().lines().count(), 100);
    start(&machine, "filter", &["--file", "rules.txt", "filter.lua"]);
    let theirs = r#"tcpdump -O -r - -w - "$(sed 's/.*/(&)/; 2,$s/^/or /' rules.txt)""#;
    shell(&machine, &format!("{theirs} < capture.pcap > expected.pcap")).ok();

    fs::remove_file(machine.path("rules.txt")).unwrap();
    shell(
        &machine,
        "lua5.4 main.lua < capture.pcap > matches.pcap && cmp matches.pcap expected.pcap",
    )
    .ok();
    let count = |file| shell(&machine, &format!("tcpdump --count -r - < {file}")).ok();
    assert_eq!(count("capture.pcap"), "32000 packets");
    assert_ne!(count("matches.pcap"), "0 packets");
    shell(&machine, "head -c 1000 capture.pcap | lua5.4 main.lua").fails(1, "middle of a packet");
}

#[test]
fn packet_protection_matches_rfc_8439() {
    let machine = machine_with("examples/packets");
    assert_eq!(machine.donjon(&["run", "vectors.lua"]).ok().matches(" matches").count(), 11);

    let key = hex::encode([7; 32]);
    machine.file("key.env", format!("PACKET_KEY={key}\n"));
    start(&machine, "packets", &["--env-file", "key.env", "packets.lua"]);
    assert_eq!(
        run(&machine, "lua5.4", &["main.lua", "40"]).ok(),
        "40 packets came back\nunder another header:\tnil\tthe packet is forged or damaged"
    );
    let opened_outside = r#"
        local protect = donjon.wrap("packets", { deploy = false }).protect
        local packet = protect("header", "text")
        assert(packet ~= protect("header", "text"))
        print(require("aead").open(("\7"):rep(32), packet:sub(1, 12), "header", packet:sub(13)))"#;
    assert_eq!(lua(&machine, "lua5.4", opened_outside).ok(), "text");
}

#[test]
fn wrk_runs_its_hooks_in_the_enclave() {
    let (machine, port) = (machine_with("examples/wrk"), free_port().to_string());
    start(&machine, "hooks", &["hooks.lua"]);
    fs::remove_file(machine.path("hooks.lua")).unwrap();
    let mut server = program(&machine, "escript");
    server.args(["server.escript", &port]);
    let _server = Daemon::start(server, machine.path("server.log"));

    // On a busy machine, a few seconds can pass without a request.
    let line = format!(
        "wrk --threads 2 --connections 8 --duration 10s --script script.lua http://127.0.0.1:{port}"
    );
    let report = shell(&machine, &line).ok();
    let (before, _) = report.split_once(" requests in ").expect(&report);
    let count = before.split_whitespace().last().unwrap();
    assert!(report.ends_with(&format!("judged {count} of {count} answers: 0 wrong")), "{report}");
    assert_ne!(count, "0", "{report}");
    let control = r#"local hooks = donjon.wrap("hooks")
        hooks.responses({ 200, 500, 200 }, { "/pay/1", "/pay/2", "?" })
        print(hooks.done({ requests = 3 }))"#;
    assert_eq!(lua(&machine, "luajit", control).ok(), "judged 3 of 3 answers: 2 wrong");
}
