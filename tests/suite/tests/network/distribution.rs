//! A node's distribution stays in its sandbox, even where a way out is open.

use std::process::{Command, Stdio};

use donjon_test_needs::needs;
use donjon_tests::{Process, eventually, with_loopback};

use crate::rig::Rig;

/// A node with a fixed port and no epmd, which takes anyone who has the cookie `shared`.
fn outside_node(name: &str) -> Process {
    let flags = "-noinput -start_epmd false -erl_epmd_port 9100 -setcookie shared -name";
    Process::spawn(Command::new("erl").args(flags.split(' ')).arg(name).stdout(Stdio::null()))
}

#[needs(linux, root)]
#[test]
fn a_node_cannot_connect_to_one_outside_on_an_allowed_port() {
    let rig = Rig::new();
    let _nodes = (outside_node("near@127.0.0.1"), rig.on_remote(|| outside_node("far@192.0.2.1")));
    rig.donjon(&format!("start beam --name node --allow-connect {}", with_loopback(9100))).ok();
    let flags = "-name inner@127.0.0.1 -setcookie shared -start_epmd false -erl_epmd_port 9100 -dist_listen false";
    rig.machine.file("env", format!("ERL_FLAGS=\"{flags}\""));
    for line in ["deploy node --env-file env inside.erl", "stop node", "start beam --name node"] {
        rig.donjon(line).ok();
    }
    let nodes = [("near", "127.0.0.1"), ("far", "192.0.2.1")];
    for (name, host) in nodes {
        let dial = format!("element(1, gen_tcp:connect({host:?}, 9100, []))");
        eventually("the port can be reached", || (rig.eval(&dial) == "ok").then_some(()));
        assert_eq!(rig.eval(&format!("net_adm:ping('{name}@{host}')")), "pang");
    }
    // It is the confinement that stops it: code that takes that off on purpose gets through.
    rig.eval("application:set_env(kernel, inet_dist_connect_options, [])");
    for (name, host) in nodes {
        assert_eq!(rig.eval(&format!("net_adm:ping('{name}@{host}')")), "pong");
    }
}

#[needs(linux, root)]
#[test]
fn nodes_inside_one_sandbox_connect() {
    let rig = Rig::with("");
    rig.eval(r#"os:cmd("epmd -daemon")"#);
    eventually("epmd answers", || (rig.eval("element(1, erl_epmd:names())") == "ok").then_some(()));
    let ask_a_peer = "{ok, _} = net_kernel:start([first, shortnames]),
        {ok, _, Peer} = peer:start(#{name => second, connection => standard_io, wait_boot => 120000}),
        erpc:call(Peer, erlang, node, [])";
    assert_eq!(rig.eval(ask_a_peer), "second@localhost");
}
