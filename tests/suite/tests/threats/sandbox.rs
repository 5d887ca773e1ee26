//! A hostile workload, in Erlang and in C, against files, sockets and a process of the test's.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{
    DEBIAN_OTP, Machine, Outcome, Platform, Process, free_port, platform, release, with_loopback,
};

const EVERY_WAY: &str = "read list write command port udp connect listen listen_anywhere \
    raw_read raw_write raw_fork raw_execve raw_kill raw_tgkill raw_udp raw_connect raw_fast_open \
    raw_bind raw_listen_unbound done";
/// On `process` these succeed, among the workload's own processes and on its own loopback.
const WITHIN: &str = "command port udp listen listen_anywhere raw_fork raw_execve raw_udp raw_bind \
    raw_listen_unbound";

fn tool(machine: &Machine, program: &str, arguments: &[&str]) -> String {
    Outcome::of(Command::new(program).args(arguments).current_dir(machine.path("")), b"").ok()
}

#[test]
fn a_workload_reaches_nothing_but_the_ports_that_were_allowed() {
    let machine = Machine::default();
    machine.file("private", "the host's");
    machine.file("probe.erl", include_str!("probe.erl"));
    machine.file("probe.c", include_str!("probe.c"));
    let headers = format!("-I{DEBIAN_OTP}/usr/include");
    tool(&machine, "cc", &["-shared", "-fPIC", &headers, "-o", "probe.so", "probe.c"]);
    tool(&machine, &format!("{DEBIAN_OTP}/bin/erlc"), &["probe.erl"]);

    let bystander = Process::spawn(Command::new("sleep").arg("600"));
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).unwrap();
    let [tcp_port, udp_port, free, other] = [
        tcp.local_addr().unwrap().port(),
        udp.local_addr().unwrap().port(),
        free_port(),
        free_port(),
    ]
    .map(|port| port.to_string());
    let targets = [&*machine.path(""), &bystander.0.id().to_string(), &tcp_port, &udp_port, &free];
    let traces = || {
        let written = Path::new(&machine.path("written")).exists();
        [written, udp.recv(&mut [0]).is_ok(), tcp.accept().is_ok()]
    };
    let open_ways = |options: &[&str]| {
        let run = [&["run", "--file", "probe.so"], options, &["probe.beam"], &targets].concat();
        let ways = machine.donjon(&run).ok().replace('\n', " ");
        // Gramine does this itself, within the enclave and from the bundle's files.
        if !platform().is_sgx() { ways } else { ways.replace("raw_execve ", "") }
    };

    let expected = |allowed: &str| {
        let within = if !platform().is_sgx() { WITHIN } else { "" };
        let open: Vec<_> = allowed.split(' ').chain(within.split(' ')).chain(["done"]).collect();
        EVERY_WAY.split(' ').filter(|way| open.contains(way)).collect::<Vec<_>>().join(" ")
    };

    assert_eq!(open_ways(&[]), expected(""));
    assert_eq!(open_ways(&["--allow-listen", &other, "--allow-connect", &other]), expected(""));
    assert_eq!(open_ways(&["--allow-listen", &tcp_port, "--allow-connect", &free]), expected(""));
    assert_eq!(traces(), [false; 3]);

    let allowed =
        open_ways(&["--allow-listen", &free, "--allow-connect", &with_loopback(&tcp_port)]);
    assert_eq!(allowed, expected("connect listen raw_connect raw_bind"));

    let plain = [&["-noshell", "-run", "probe", "main"], &targets[..], &["-s", "init", "stop"]];
    let outside = tool(&machine, &format!("{DEBIAN_OTP}/bin/erl"), &plain.concat());
    assert_eq!(outside.replace('\n', " "), EVERY_WAY);
    assert_eq!(traces(), [true; 3]);
}

#[needs(releases)]
#[test]
fn a_release_takes_no_distribution_even_on_an_allowed_port() {
    let shop = release("shop-debian-bare");
    let (machine, port) = (Machine::default(), free_port().to_string());
    let flags = format!(
        "-start_epmd false -dist_listen true -erl_epmd_port {port} \
         -kernel inet_dist_listen_min {port} inet_dist_listen_max {port}"
    );

    // These flags do open an ordinary node. It looks for its port mapper where there is none.
    let request = format!("{{ok, _}} = gen_tcp:connect({{127,0,0,1}}, {port}, []), halt().");
    let mut erl = Command::new(format!("{DEBIAN_OTP}/bin/erl"));
    erl.args(["-noshell", "-sname", "plain@localhost", "-setcookie", "plain", "-eval", &request]);
    erl.args(["-kernel", "inet_dist_use_interface", "{127,0,0,1}"]).current_dir(machine.path(""));
    erl.env("ERL_FLAGS", &flags).env("ERL_EPMD_PORT", free_port().to_string());
    Outcome::of(&mut erl, b"").ok();

    machine.donjon(&["start", "beam", "--name", "shop", "--allow-listen", &port]).ok();
    machine.file("env", format!("SHOP_SECRET=s\nSHOP_ZONE=z\nERL_FLAGS=\"{flags}\"\n"));
    machine.donjon(&["deploy", "shop", "--env-file", "env", &shop]).ok();
    let node = machine.donjon(&["call", "shop", "shop:node_name"]).ok();
    assert!(node.starts_with("\"shop@"), "{node}");
    assert!(TcpStream::connect(format!("127.0.0.1:{port}")).is_err());
    let options = r#"[{"$tuple": [{"$atom": "reuseaddr"}, true]},
        {"$tuple": [{"$atom": "ip"}, {"$tuple": [127, 0, 0, 1]}]}]"#;
    let listened = machine.donjon(&["call", "shop", "gen_tcp:listen", &port, options]).json();
    match platform() {
        // The node does listen there, on its own loopback.
        Platform::Process | Platform::Vm => assert_eq!(listened[1], "eaddrinuse"),
        _ => assert_eq!(listened[0], "ok"),
    }
}
