//! TCP ports that a workload listens on.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use donjon_test_needs::needs;
use donjon_tests::{Machine, eventually, kill, release};

use crate::rig::{NAME, PATIENCE, Rig, connect, greeter, ip, is_refused, read_line, visit};

#[needs(process, root)]
#[test]
fn a_visitor_keeps_its_address_and_port() {
    let rig = Rig::with("--allow-listen 80,8000-8999");
    assert_eq!(rig.eval("[inside:echo(Port, []) || Port <- [80, 8999]]"), "[80,8999]");
    assert_eq!(rig.eval("inside:echo(80, [inet6, {ipv6_v6only, true}])"), "80");
    let remote = ["192.0.2.2:80", "192.0.2.3:8999", "[2001:db8::2]:80"];
    rig.on_remote(|| remote.map(visit));
    for address in ["127.0.0.1:80", "127.0.0.9:8999", "[::1]:80", "192.0.2.2:80"] {
        visit(address);
    }
    assert!(is_refused("[::1]:8999") && is_refused("127.0.0.1:8000"));
}

#[needs(process, root)]
#[test]
fn a_visitor_may_come_from_a_link_local_address() {
    let rig = Rig::with("--allow-listen 8000");
    ip("address add fe80::5/64 dev lo");
    assert_eq!(rig.eval("inside:echo(8000, [inet6])"), "8000");
    assert!(read_line(connect("[fe80::5%1]:8000")).starts_with("[fe80::5]:"));
}

#[needs(process, root)]
#[test]
fn the_host_listens_on_the_address_that_the_workload_chose() {
    let rig = Rig::with("--allow-listen 8000-8002");
    assert_eq!(rig.eval("inside:echo(8000, [{ip, loopback}])"), "8000");
    assert_eq!(rig.eval("inside:echo(8001, [{ip, {192,0,2,3}}])"), "8001");
    assert_eq!(rig.eval("inside:echo(8002, [inet6, {ipv6_v6only, false}])"), "8002");
    visit("127.0.0.1:8000");
    rig.on_remote(|| {
        assert!(is_refused("192.0.2.2:8000") && is_refused("192.0.2.2:8001"));
        visit("192.0.2.3:8001");
        visit("[2001:db8::2]:8002");
        let seen = read_line(connect("192.0.2.2:8002"));
        assert!(seen.starts_with("[::ffff:192.0.2.1]:"), "{seen}");
    });
}

#[needs(linux, root)]
#[test]
fn a_port_that_the_host_has_in_use_fails_in_listen() {
    let rig = Rig::with("--allow-listen 8000");
    let taken = TcpListener::bind("0.0.0.0:8000").unwrap();
    assert_eq!(rig.eval("inside:echo(8000, [])"), "eaddrinuse");
    drop(taken);
    eventually("the port is free", || (rig.eval("inside:echo(8000, [])") == "8000").then_some(()));
    visit("127.0.0.1:8000");
}

#[needs(process, root)]
#[test]
fn the_hosts_port_closes_with_the_workloads_and_opens_again() {
    let rig = Rig::with("--allow-listen 8000");
    let is_free = || TcpListener::bind("0.0.0.0:8000").ok().map(drop);
    assert_eq!(rig.eval("inside:echo(8000, [])"), "8000");
    let mut staying = visit("127.0.0.1:8000");
    assert_eq!(rig.eval("gen_tcp:close(get(8000))"), "ok");
    eventually("the port is free, with no visitor to find that out", is_free);
    staying.write_all(b"!").and_then(|()| staying.read_exact(&mut [0])).unwrap();

    let listen = || (rig.eval("inside:echo(8000, [])") == "8000").then_some(());
    eventually("it listens again", listen);
    visit("127.0.0.1:8000");
    kill(rig.machine.workload_pid(NAME));
    assert!(!matches!(staying.read(&mut [0]), Ok(1)));
    eventually("the port is free", is_free);
    eventually("the workload is back", || {
        (rig.donjon("call node erlang:node").status == 0).then_some(())
    });
    eventually("it listens again", listen);
    visit("127.0.0.1:8000");
}

#[needs(linux, root)]
#[test]
fn any_other_port_is_the_workloads_alone() {
    let rig = Rig::with("--allow-listen 30000-65535");
    let chosen = rig.eval("inside:echo(0, [])").parse().unwrap();
    rig.eval("inside:echo(81, [{ip, loopback}]), inside:echo(80, [])");
    for port in [chosen, 80, 81] {
        assert!(rig.ask("127.0.0.1", port).starts_with("127.0.0.1:"));
        assert!(is_refused(&format!("127.0.0.1:{port}")));
    }
    let log = rig.await_log("port 80 cannot be reached from outside; add --allow-listen 80");
    assert_eq!(log.matches("--allow-").count(), 1, "{log}");
    let interfaces = "{ok, All} = inet:getifaddrs(), [Name || {Name, _} <- All]";
    assert_eq!(rig.eval(interfaces), r#"["lo","eth0"]"#);
}

#[needs(linux, root)]
#[test]
fn an_ordinary_user_publishes_no_low_port_and_has_any_inside() {
    let rig = Rig::on(|| Machine::of_user(61_810, None));
    rig.start("--allow-listen 80,8000 --allow-connect 7000");
    assert_eq!(rig.eval("[inside:echo(Port, []) || Port <- [80, 81, 8000]]"), "[eacces,81,8000]");
    rig.on_remote(|| (visit("192.0.2.2:8000"), greeter("192.0.2.1:7000")));
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
    rig.eval("gen_tcp:close(get(8000))");
    eventually("the port is free", || TcpListener::bind("0.0.0.0:8000").ok());
}

/// Whether an Erlang node answers there. One tells a stranger at least that it is not allowed.
fn is_a_node(address: &str) -> bool {
    let Ok(mut stream) = TcpStream::connect(address) else { return false };
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(GREETING).is_ok() && stream.read_exact(&mut [0]).is_ok()
}

/// The first message of the distribution's handshake, from `a@b` with no capabilities.
const GREETING: &[u8] = b"\0\x12N\0\0\0\0\0\0\0\0\0\0\0\x01\0\x03a@b";

#[needs(linux, root, releases)]
#[test]
fn epmd_and_distribution_stay_inside_a_published_range() {
    let (rig, shop) = (Rig::new(), release("shop-debian-bare"));
    rig.donjon("start beam --name node --allow-listen 4000-9000").ok();
    let flags = "-kernel inet_dist_listen_min 8500 inet_dist_listen_max 8500";
    rig.machine.file("env", format!("SHOP_SECRET=s\nSHOP_ZONE=z\nERL_FLAGS=\"{flags}\"\n"));
    rig.donjon(&format!("deploy node --env-file env {shop}")).ok();
    rig.donjon("deploy node inside.erl").ok();
    assert_eq!(rig.eval("erl_epmd:names({127,0,0,1})"), r#"{ok,[{"shop",8500}]}"#);
    let greet = format!(
        "{{ok, Node}} = gen_tcp:connect({{127,0,0,1}}, 8500, [{{active, false}}]),
         gen_tcp:send(Node, {GREETING:?}), element(1, gen_tcp:recv(Node, 1, 120000))"
    );
    assert_eq!(rig.eval(&greet), "ok", "it does answer inside");

    assert!(is_refused("127.0.0.1:4369"));
    assert!(!is_a_node("127.0.0.1:8500") && !rig.on_remote(|| is_a_node("192.0.2.2:8500")));
    assert!(is_refused("127.0.0.1:8500"));

    rig.eval(r#"os:cmd("epmd -daemon -port 4400")"#);
    let request = "element(1, gen_tcp:connect({127,0,0,1}, 4400, []))";
    eventually("a second epmd listens", || (rig.eval(request) == "ok").then_some(()));
    assert!(is_refused("127.0.0.1:4400"));

    assert_eq!(rig.eval("inside:echo(8501, [])"), "8501");
    visit("127.0.0.1:8501");
}

#[needs(vm, root)]
#[test]
fn a_vm_publishes_tcp_and_udp_until_they_are_closed_but_not_its_loopback() {
    let rig = Rig::with("--allow-listen 8000-8001,3478/udp");
    rig.eval(
        "inside:echo(8000, []), inside:echo(8001, [{ip, loopback}]), inside:echo_udp(3478, [])",
    );
    visit("127.0.0.1:8000");
    rig.on_remote(|| {
        visit("192.0.2.2:8000");
        let (socket, mut seen) = (UdpSocket::bind("192.0.2.1:0").unwrap(), [0; 64]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(b"?", "192.0.2.2:3478").unwrap();
        let length = socket.recv(&mut seen).unwrap();
        assert_eq!(seen[..length], *socket.local_addr().unwrap().to_string().as_bytes());
    });
    assert!(is_refused("127.0.0.1:8001"));
    rig.await_log("bind port 8001 to 0.0.0.0");

    rig.eval("gen_tcp:close(get(8000)), gen_udp:close(get({udp, 3478}))");
    eventually("the TCP port is free", || TcpListener::bind("0.0.0.0:8000").ok());
    eventually("the UDP port is free", || UdpSocket::bind("0.0.0.0:3478").ok());
    assert_eq!(rig.eval("inside:echo(8000, [])"), "8000");
    visit("127.0.0.1:8000");
}
