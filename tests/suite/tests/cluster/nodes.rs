//! What members do together, and how they find each other again.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use donjon_protocol::crypto::Nonce;
use donjon_test_needs::needs;
use donjon_tests::{Process, eventually};
use serde_json::json;

use crate::farm::{Farm, NAMES, Owner};

/// `names` are in order, and have `member.erl`.
pub fn assert_distribution_works(owner: &Owner, names: &[&str]) {
    let nodes: Vec<_> = names.iter().map(|name| format!("{name}@donjon")).collect();
    for function in ["rpc", "groups", "monitors"] {
        assert_eq!(owner.eval(names[0], &format!("member:{function}()")), json!(nodes));
    }
    assert_eq!(owner.eval(names[0], "member:names()"), json!(vec![&nodes[0]; nodes.len()]));
    assert_eq!(owner.eval(names[1], "member:flood()"), 2008);
}

fn assert_wire_is_unreadable(farm: &Farm) {
    let (secret, control) = (Nonce::random().to_string(), Nonce::random().to_string());
    let (capture, log) = (farm.path("capture"), farm.path("tcpdump.log"));
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args(["-Z", "root", "-B", "16384", "-Uni", "port1", "-w", &capture]);
    let _tcpdump = Process(tcpdump.stderr(File::create(&log).unwrap()).spawn().unwrap());
    eventually("tcpdump listens", || fs::read_to_string(&log).unwrap().find("listening on"));

    // A new connection, so that the handshake is seen too.
    farm.eval("a", "member:reconnect(b@donjon, 1)");
    let send = format!(r#"rpc:call(b@donjon, erlang, size, [binary:copy(<<"{secret}">>, 4000)])"#);
    eventually("it arrives", || (farm.eval("a", &send) == secret.len() * 4000).then_some(()));
    TcpStream::connect(&farm.hosts[1].address).unwrap().write_all(control.as_bytes()).unwrap();

    let has = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|it| it == text.as_bytes());
    let seen = eventually("the control, sent last and in clear, is captured", || {
        fs::read(&capture).ok().filter(|seen| has(seen, &control))
    });
    assert!(seen.len() > secret.len() * 4000, "the term went another way");
    assert!(!has(&seen, &secret) && !has(&seen, "a@donjon"));
}

#[needs(root)]
#[test]
fn unchanged_code_runs_on_three_hosts_and_a_lost_member_rejoins_with_no_owner() {
    let mut farm = Farm::of_nodes();
    assert_eq!(farm.members("c"), NAMES);
    assert_distribution_works(&farm, &NAMES);
    farm.eval("a", "member:replicate(), member:put(tea, 1), member:watch()");
    for name in NAMES {
        assert_eq!(
            farm.eval(name, "Tea = member:get(tea), ok = mnesia:sync_log(), Tea"),
            json!([1])
        );
    }

    farm.kill(2);
    farm.await_mesh(&["a", "b"]);
    farm.eval("b", "member:put(tea, 2)");
    farm.network.shut_owner_out(2);
    farm.serve(2, &[]);
    farm.await_peers("a", &["b", "c"]);
    farm.await_peers("b", &["a", "c"]);
    farm.line("call c erlang:node").fails(1, "cannot reach");
    eventually("c has its code back, and the write that it missed", || {
        (farm.eval("a", "rpc:call(c@donjon, member, get, [tea])") == json!([2])).then_some(())
    });
    assert_eq!(farm.eval("a", "member:losses()"), json!(["c@donjon"]));

    assert_wire_is_unreadable(&farm);
}

#[needs(root)]
#[test]
fn members_reconnect_after_a_silent_partition_and_keep_no_descriptor() {
    let farm = Farm::of_nodes();
    let [enclave] = farm.enclaves(0)[..] else { panic!("the host has one enclave") };
    let descriptors = || fs::read_dir(format!("/proc/{enclave}/fd")).unwrap().count();
    let before = descriptors();
    farm.eval("a", "member:reconnect(b@donjon, 30)");

    for name in NAMES {
        farm.eval(name, "net_kernel:set_net_ticktime(3, 0)");
    }
    farm.network.cut_off(2);
    farm.await_mesh(&["a", "b"]);
    farm.network.heal(2);
    farm.await_mesh(&NAMES);

    eventually("every old connection is closed", || (descriptors() <= before).then_some(()));
    farm.await_mesh(&NAMES);
    assert_eq!(farm.enclaves(0), [enclave]);
    let log = farm.line("logs a").ok();
    assert!(!log.contains("donjon_link"), "{log}");
}

#[needs(root)]
#[test]
fn a_server_dials_only_the_ports_that_it_allows_and_one_direction_is_enough() {
    let mut farm = Farm::idle();
    farm.hosts[1].address = farm.hosts[1].address.replace("7400", "7401");
    (0..2).for_each(|host| farm.serve(host, &[]));
    farm.line(&format!("start beam --name a {}", farm.on(0))).ok();
    farm.line(&format!("start beam --name b {} --join a", farm.on(1))).ok();
    for (name, other) in [("a", "b"), ("b", "a")] {
        farm.equip(name);
        assert_eq!(farm.eval(name, &format!("net_kernel:connect_node({other}@donjon)")), false);
    }

    farm.kill(0);
    farm.serve(0, &["--allow-connect", "7401"]);
    farm.await_mesh(&["a", "b"]);
}
