//! Who cannot join, or no longer can.

use std::fs::File;
use std::process::{Command, Stdio};

use donjon_protocol::cluster::{ClusterRequest, Roster};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::encode;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, Process, eventually};
use serde_json::json;

use crate::farm::{Farm, NAMES, Owner};
use crate::network::address;

fn key_of(roster: &Roster, name: &str) -> PublicKey {
    roster.member(&name.parse().unwrap()).unwrap().credentials.key
}

/// So the outsider did get as far as the enclave.
#[track_caller]
fn await_refusal(owner: &Owner, name: &str, key: PublicKey) {
    eventually("the audit log has the refusal", || {
        let log = owner.line(&format!("audit {name}")).ok();
        log.lines().position(|it| it.contains(&key.to_string()) && it.contains("refused"))
    });
}

/// It has the members' cookie, and takes `port` for every node's, so that it needs no epmd.
fn ordinary_node(farm: &Farm, name: &str, port: &str, expressions: &str) -> Command {
    let hosts = format!("{{host, {{{}}}, [\"donjon\"]}}.\n", address(0).replace('.', ","));
    let mut erl = Command::new("erl");
    erl.env("ERL_INETRC", farm.file("inetrc", hosts + "{lookup, [file]}.\n"));
    erl.args(["-noshell", "-sname", name, "-setcookie", "unused", "-start_epmd", "false"]);
    erl.args(["-erl_epmd_port", port, "-eval", expressions]).current_dir(farm.path(""));
    erl
}

fn an_ordinary_node_is_not_answered(farm: &Farm) {
    assert_eq!(farm.eval("a", "erlang:get_cookie()"), "unused");
    let ping = |node: &str, port| {
        let ping = format!("io:write(net_adm:ping({node})), halt().");
        Outcome::of(&mut ordinary_node(farm, "visitor@localhost", port, &ping), b"").ok()
    };
    assert_eq!(ping("a@donjon", "7400"), "pang");

    let mut control = ordinary_node(farm, "plain@donjon", "7500", "io:write(ready).");
    control.stdin(Stdio::null()).stdout(File::create(farm.path("control")).unwrap());
    let _control = Process(farm.network.on(0, || control.spawn().unwrap()));
    eventually("it runs", || std::fs::read_to_string(farm.path("control")).unwrap().find("ready"));
    assert_eq!(ping("plain@donjon", "7500"), "pong");
}

/// He writes `d` into a roster of his own, and so has his enclave dial it.
fn another_owner_is_refused(farm: &Farm, launched_at: &str) {
    let stranger = Owner::default();
    stranger.line(&format!("start beam --name x --join {launched_at}")).fails(3, "");
    stranger.line("start beam --name x").ok();
    let mut session = stranger.session_with("x");
    let donjon_protocol::cluster::ClusterAnswer::Credentials(credentials) =
        session.cluster(ClusterRequest::Enrol).unwrap()
    else {
        panic!("there are no credentials")
    };
    let mut forged = farm.roster("a");
    forged.serial += 1;
    forged.members[1].name = "x".parse().unwrap();
    forged.members[1].credentials = credentials.clone();
    // A host that is in league with him would pass his request on, whoever it says he is.
    let relay = crate::relay::to(launched_at, "d");
    forged.members[2].addresses = vec![relay];
    let forged = stranger.owner_key().sign(&forged);
    session.cluster(ClusterRequest::Roster(forged.clone())).unwrap();
    await_refusal(farm, "d", credentials.key);

    // Nor does a member take that roster, which leaves `b` out, even from another member.
    let bytes = encode(&forged).iter().map(u8::to_string).collect::<Vec<_>>().join(",");
    farm.eval("a", &format!("ok = donjon_enclave:hear_of(<<{bytes}>>)"));
    assert_eq!(farm.eval("a", "net_adm:ping(b@donjon)"), "pong");
    assert!(farm.session_with("a").cluster(ClusterRequest::Roster(forged)).is_err());
}

#[needs(root)]
#[test]
fn a_wrong_image_an_ordinary_node_and_another_owners_enclave_cannot_join() {
    let mut farm = Farm::idle();
    (0..2).for_each(|host| farm.serve(host, &[]));
    farm.line(&format!("start beam --name a {}", farm.on(0))).ok();
    farm.line(&format!("start beam --name b {} --join a", farm.on(1))).ok();
    farm.equip("a");

    farm.line("pack beam --name d --allow-connect 443 --out wrong").ok();
    farm.line("pack beam --name d --join a --out right").ok();
    let (host, at) = (Machine::default(), &farm.hosts[2].address);
    let launch = |bundle| {
        farm.network.on(2, || host.daemon(&["launch", &farm.path(bundle), "--listen", at]))
    };
    let connect = format!("connect d {at} --trust-simulated {}", host.host_key());
    let wrong = launch("wrong");
    farm.line(&connect).fails(3, "measurement");
    assert_eq!(farm.members("a"), ["a", "b"]);
    wrong.terminate();
    let _right = launch("right");
    farm.line(&connect).ok();
    farm.await_mesh(&["a", "b", "d"]);

    farm.line("start keys --name k --join a").fails(1, "is a beam enclave");
    farm.line("start beam --name p --pin member.erl --join a").fails(2, "pinned");
    an_ordinary_node_is_not_answered(&farm);
    another_owner_is_refused(&farm, at);
    farm.await_mesh(&["a", "b", "d"]);
}

#[needs(root)]
#[test]
fn an_upgrade_changes_the_key_and_an_expulsion_reaches_a_member_that_missed_it() {
    let farm = Farm::of_nodes();
    farm.eval("a", "member:watch()");
    let before = farm.roster("a");
    farm.line("upgrade c --memory 768M").ok();
    farm.await_mesh(&NAMES);
    let after = farm.roster("a");
    assert_ne!(key_of(&after, "c"), key_of(&before, "c"));
    assert_eq!(key_of(&after, "b"), key_of(&before, "b"));
    assert_eq!(farm.eval("a", "member:losses()"), json!(["c@donjon"]));

    // `b` hears of it from `a` alone, and `c` goes on believing that it is a member.
    [1, 2].into_iter().for_each(|host| farm.network.shut_owner_out(host));
    farm.line("expel c").fails(1, "missed 1 of the members:\n  b: ");
    [1, 2].into_iter().for_each(|host| farm.network.heal(host));
    for name in ["a", "b"] {
        await_refusal(&farm, name, key_of(&after, "c"));
    }
    farm.await_mesh(&["a", "b"]);
    farm.await_peers("c", &[]);

    // The roster that had it is the owner's own, but older.
    let older = farm.owner_key().sign(&after);
    farm.session_with("a").cluster(ClusterRequest::Roster(older)).unwrap();
    assert_eq!(farm.eval("c", "net_adm:ping(a@donjon)"), "pang");
    let newer = Roster { serial: u64::MAX, ..after };
    assert!(
        farm.session_with("a")
            .cluster(ClusterRequest::Roster(Secret::random().sign(&newer)))
            .is_err()
    );

    farm.line("join c a").ok();
    farm.await_mesh(&NAMES);
}
