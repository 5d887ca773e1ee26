//! `donjon node`, with real nodes as its peers. Most assertions are in `by_node.erl`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;

use donjon_test_needs::needs;
use donjon_tests::{Daemon, Outcome, allow_many_descriptors, eventually, is_open, signal};

use crate::rig::{COOKIE, LOCAL, NODE, Rig, newest_erl};

fn address(node: &Daemon) -> SocketAddr {
    node.log().split(" listens on ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[needs(newest_otp)]
#[test]
fn it_answers_messages_gen_server_and_erpc_on_both_otps() {
    let mut rig = Rig::native();
    let _node = rig.start_node("subject", &[]);
    rig.check_as("erl", "old", "by_node:forms(), by_node:terms()");
    let erl = newest_erl();
    rig.check_as(&erl, "new", "by_node:forms(), by_node:terms()");
}

#[test]
fn a_call_or_a_result_that_cannot_pass_fails_alone() {
    let mut rig = Rig::native();
    let _node = rig.start_node("subject", &[]);
    rig.check_as("erl", "caller", "by_node:unfit()");
}

#[test]
fn ten_thousand_processes_get_their_own_answers() {
    let mut rig = Rig::native();
    let _node = rig.start_node("subject", &[]);
    rig.check_as("erl", "crowd", "by_node:crowd()");
}

#[test]
fn a_slow_call_holds_up_no_other_and_the_node_outlives_a_crash() {
    let mut rig = Rig::native();
    let _node = rig.start_node("subject", &[]);
    rig.check_as("erl", "caller", "by_node:waiting(), by_node:restart()");
}

#[test]
fn it_serves_many_nodes_at_once_beside_a_silent_stranger() {
    let mut rig = Rig::native();
    let node = rig.start_node("subject", &[]);
    let _silent = TcpStream::connect(address(&node)).unwrap();
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            scope.spawn(|| rig.check_as("erl", name, "by_node:hold()"));
        }
        rig.check_as("erl", "last", "by_node:release()");
    });
}

#[test]
fn it_sleeps_when_a_busy_peer_falls_silent() {
    let mut rig = Rig::native();
    let node = rig.start_node("subject", &[]);
    rig.check_as("erl", "caller", &format!("by_node:falls_asleep({})", node.pid()));
}

#[test]
fn a_peer_past_the_limit_is_closed_until_others_leave() {
    allow_many_descriptors();
    let mut rig = Rig::native();
    let node = rig.start_node("subject", &[]);
    let (address, mut crowd) = (address(&node), Vec::new());
    crowd.resize_with(1025, || TcpStream::connect(address).unwrap());
    eventually("one is closed", || crowd.iter().find(|it| !is_open(it)).map(drop));
    assert_eq!(crowd.iter().filter(|it| is_open(it)).count(), 1024);
    drop(crowd);
    let threads = || std::fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap().count();
    eventually("they have left", || (threads() < 100).then_some(()));
    rig.check_as("erl", "caller", "by_node:forms()");
}

#[test]
fn it_forwards_only_what_is_granted_and_bounds_new_atoms() {
    let mut rig = Rig::beam();
    let permits = ["--allow", "call:mirror:echo", "--allow", "call:mirror:atoms"];
    rig.donjon(&[&["grant", "mirror", "node", "--out", "node.token"][..], &permits].concat());
    let _node = rig.start_node("mirror", &["--token", "node.token"]);
    rig.check_as("erl", "caller", "by_node:guarded()");
    assert_eq!(rig.donjon(&["call", "mirror", "mirror:secret"]), "42");
}

#[test]
fn it_keeps_to_loopback_and_to_peers_with_its_cookie() {
    let mut rig = Rig::native();
    let node = rig.start_node("subject", &[]);
    assert!(address(&node).ip().is_loopback());

    let flags = [&["-sname", "guess@localhost", "-setcookie", "wrong"][..], &LOCAL].concat();
    rig.evaluate("erl", &flags, &format!("pang = net_adm:ping({NODE})"));
    eventually("it says so", || node.log().find("guess@localhost has another cookie"));

    let mut stranger = TcpStream::connect(address(&node)).unwrap();
    stranger.write_all(b"\0\x05hello").unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
    rig.check_as("erl", "friend", &format!("pong = net_adm:ping({NODE})"));

    let mut twin = rig.node_command(&["subject", "--sname", NODE, "--cookie", COOKIE]);
    Outcome::of(&mut twin, b"").fails(1, "another node on this host is named `enclave`");
    Outcome::of(&mut rig.node_command(&["nobody", "--sname", "x"]), b"").fails(1, "no token");
    Outcome::of(&mut rig.node_command(&["subject", "--sname", "a b"]), b"").fails(2, "NAME@HOST");
}

#[test]
fn its_cookie_is_the_users_or_from_a_file_however_that_was_saved() {
    let mut rig = Rig::native();
    rig.start_epmd();
    let start = |name: &str, options: &[&str]| {
        let command = rig.node_command(&[&["subject", "--sname", name], options].concat());
        Daemon::start(command, rig.machine.path(name))
    };
    let _made = start("made@localhost", &[]);
    let cookie = std::fs::metadata(rig.machine.path(".erlang.cookie")).unwrap();
    assert_eq!(cookie.permissions().mode() & 0o777, 0o400);
    let flags = [&["-sname", "user@localhost"][..], &LOCAL].concat();
    rig.evaluate("erl", &flags, "pong = net_adm:ping(made@localhost)");

    rig.machine.file("cookie", format!("\u{feff}{COOKIE}\r\n"));
    let _read = start("read@localhost", &["--cookie-file", "cookie"]);
    let pings = "[pong, pang] = [net_adm:ping(N) || N <- [read@localhost, made@localhost]]";
    rig.check_as("erl", "friend", pings);
}

#[test]
fn without_an_epmd_it_starts_one_or_says_that_it_cannot() {
    /// Ends the epmd whose id is in the file.
    struct Started(String);
    impl Drop for Started {
        fn drop(&mut self) {
            let pid = std::fs::read_to_string(&self.0).unwrap_or_default();
            pid.trim().parse().into_iter().for_each(|pid| signal(pid, "KILL"));
        }
    }

    let rig = Rig::native();
    let command = || {
        let mut command = rig.node_command(&["subject", "--sname", NODE, "--cookie", COOKIE]);
        command.env("PATH", rig.machine.path(""));
        command
    };
    Outcome::of(&mut command(), b"").fails(1, "no epmd is running");

    // The real epmd, with a note of its id. A copy is made by a program, so that no other test's
    // fork holds the script open for writing.
    rig.machine.file("text", "#!/bin/sh\n/usr/bin/epmd -address 127.0.0.1 &\necho $! >epmd.pid\n");
    crate::rig::run(rig.program("install").args(["text", "epmd"]));
    let _epmd = Started(rig.machine.path("epmd.pid"));
    let _node = Daemon::start(command(), rig.machine.path("node.log"));
    rig.check_as("erl", "caller", &format!("pong = net_adm:ping({NODE})"));
}
