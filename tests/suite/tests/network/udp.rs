//! Datagrams, in and out.

use std::io::{ErrorKind, Result};
use std::net::UdpSocket;

use donjon_test_needs::needs;
use donjon_tests::{Platform, eventually, platform, with_loopback};

use crate::rig::{PATIENCE, Rig, udp_greeter};

/// Whether a server of `inside:echo_udp` sees the sender's address and port. Being connected, the
/// socket takes an answer only from the address that it sent to.
fn sees_sender(address: &str) -> Result<bool> {
    let socket = UdpSocket::bind(if address.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" })?;
    socket.connect(address).and(socket.set_read_timeout(Some(PATIENCE)))?;
    let mut answer = [0; 64];
    let length = socket.send(&[0; 1400]).and_then(|_| socket.recv(&mut answer))?;
    Ok(answer[..length] == *socket.local_addr()?.to_string().as_bytes())
}

fn is_refused(address: &str) -> bool {
    sees_sender(address).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

#[needs(process, root)]
#[test]
fn a_published_port_answers_visitors_and_others_do_not() {
    let rig = Rig::with("--allow-listen 3478-3479/udp,3480");
    rig.eval("[inside:echo_udp(Port, []) || Port <- [3478, 3480]], inside:echo_udp(3479, [inet6])");
    for address in ["192.0.2.2:3478", "192.0.2.3:3478", "[2001:db8::2]:3479"] {
        assert!(rig.on_remote(|| sees_sender(address)).unwrap(), "{address}");
    }
    for address in ["127.0.0.1:3478", "127.0.0.9:3478", "[::1]:3479"] {
        assert!(sees_sender(address).unwrap(), "{address}");
    }
    assert!(is_refused("127.0.0.1:3480"));
    rig.await_log("port 3480/udp cannot be reached from outside; add --allow-listen 3480/udp");

    assert_eq!(rig.eval("gen_udp:close(get({udp, 3478}))"), "ok");
    let _taken = eventually("the port is free", || UdpSocket::bind("0.0.0.0:3478").ok());
    assert_eq!(rig.eval("gen_udp:open(3478)"), "{error,eaddrinuse}");
}

#[needs(process, root)]
#[test]
fn more_visitors_than_there_are_flows_are_all_answered() {
    let rig = Rig::with("--allow-listen 3478/udp");
    rig.eval("inside:echo_udp(3478, [])");
    rig.on_remote(|| (0..6000).for_each(|_| assert!(sees_sender("192.0.2.2:3478").unwrap())));
}

#[needs(linux, root)]
#[test]
fn datagrams_go_only_where_a_rule_allows() {
    let rules = format!("{},192.0.2.1:7001/udp,7002,7003/udp", with_loopback("7000/udp"));
    let rig = Rig::with(&format!("--allow-connect {rules}"));
    let greet =
        |port| udp_greeter(&format!("[::]:{port}"), |it| it.ip().to_canonical().to_string());
    rig.on_remote(|| [7000, 7001, 7002].map(greet));
    (7000..=7002).for_each(greet);
    for (host, port, options, answer) in [
        ("192.0.2.1", 7000, "", "192.0.2.2"),
        ("2001:db8::1", 7000, "inet6", "2001:db8::2"),
        ("127.0.0.1", 7000, "", "127.0.0.1"),
        ("192.0.2.1", 7001, "{ip, {192,0,2,3}}", "192.0.2.3"),
        ("192.0.2.129", 7001, "", "econnrefused"),
        ("127.0.0.1", 7001, "", "econnrefused"),
        ("192.0.2.1", 7002, "", "econnrefused"),
        ("2001:db8::1", 7002, "inet6", "econnrefused"),
        ("127.0.0.1", 7002, "", "econnrefused"),
        ("192.0.2.1", 7003, "", "econnrefused"),
    ] {
        // A VM has none of the host's addresses.
        let is_foreign = platform() == Platform::Vm && options.contains("{ip,");
        let answer = if is_foreign { "{error,{badmatch,{error,eaddrnotavail}}}" } else { answer };
        // Nor does QEMU pass on a peer's word that its port is closed.
        if platform() == Platform::Vm && port == 7003 {
            continue;
        }
        let ask = format!("inside:ask_udp({host:?}, {port}, [{options}])");
        assert_eq!(rig.eval(&ask), answer, "{ask}");
    }
    rig.await_log("datagram to 192.0.2.129:7001 refused; add --allow-connect 192.0.2.129:7001/udp");
    rig.await_log("datagram to 192.0.2.1:7002 refused; add --allow-connect 7002/udp");
    rig.await_log("datagram to [2001:db8::1]:7002 refused; add --allow-connect 7002/udp");
    // A VM cannot see which ports its host has in use.
    if platform() != Platform::Vm {
        rig.await_log("datagram to 127.0.0.1:7002 refused; add --allow-connect 7002/udp");
    }
}

#[needs(linux, root)]
#[test]
fn a_published_socket_sends_from_its_port_and_only_where_a_rule_allows() {
    let rig = Rig::with("--allow-listen 5060/udp --allow-connect 5060/udp");
    rig.on_remote(|| udp_greeter("192.0.2.1:5060", |sender| sender.to_string()));
    let forbidden = rig.on_remote(|| UdpSocket::bind("192.0.2.1:5061").unwrap());
    let ask = r#"{ok, S} = gen_udp:open(5060, [{active, false}]),
        [gen_udp:send(S, {192,0,2,1}, Port, "?") || Port <- [5061, 5060]], gen_udp:recv(S, 0, 120000)"#;
    assert_eq!(rig.eval(ask), r#"{ok,{{192,0,2,1},5060,"192.0.2.2:5060"}}"#);
    rig.await_log("datagram to 192.0.2.1:5061 refused");
    forbidden.set_nonblocking(true).unwrap();
    assert!(forbidden.recv(&mut [0]).is_err());
}

#[needs(linux, root)]
#[test]
fn the_workloads_own_loopback_comes_before_the_hosts() {
    let rig = Rig::with(&format!("--allow-connect {}", with_loopback("8125/udp")));
    udp_greeter("127.0.0.1:8125", |_| "host".into());
    let ask = || rig.eval(r#"inside:ask_udp("127.0.0.1", 8125, [])"#);
    assert_eq!(ask(), "host");
    assert_eq!(rig.eval("inside:echo_udp(8125, [{ip, loopback}])"), "8125");
    assert!(ask().starts_with("127.0.0.1:"));
    rig.eval("gen_udp:close(get({udp, 8125}))");
    eventually("the host's port is reached again", || (ask() == "host").then_some(()));
}
