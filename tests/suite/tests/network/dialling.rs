//! TCP connections that a workload makes.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Outcome, Platform, eventually, platform, with_loopback};

use crate::rig::{Rig, greeter, ip, visit};

#[needs(linux, root)]
#[test]
fn a_bare_port_reaches_any_address_and_no_other_port() {
    let rig = Rig::with("--allow-connect 7000");
    rig.on_remote(|| ["[::]:7000", "[::]:7001"].map(greeter));
    greeter("[::]:7000");
    for (host, seen_as) in [
        ("192.0.2.1", "192.0.2.2"),
        ("2001:db8::1", "2001:db8::2"),
        ("::ffff:192.0.2.1", "192.0.2.2"),
        ("192.0.2.2", "192.0.2.2"),
        ("127.0.0.1", "127.0.0.1"),
        ("0.0.0.0", "127.0.0.1"),
        ("::1", "::1"),
    ] {
        let is_kept_in = platform() == Platform::Vm && ["127.0.0.1", "::1"].contains(&seen_as);
        let answer = if is_kept_in { "econnrefused" } else { seen_as };
        assert_eq!(rig.ask(host, 7000), answer, "{host}");
    }
    for host in ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1"] {
        assert_eq!(rig.ask(host, 7001), "eacces", "{host}");
    }
}

#[needs(linux, root)]
#[test]
fn a_network_is_reached_only_within_its_prefix() {
    let rig = Rig::with("--allow-connect 192.0.2.0/25:7000,[2001:db8::/64]:7001");
    rig.on_remote(|| ["[::]:7000", "[::]:7001"].map(greeter));
    greeter("127.0.0.1:7000");
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
    assert_eq!(rig.ask("2001:db8::1", 7001), "2001:db8::2");
    for (host, port) in [
        ("192.0.2.129", 7000),
        ("::ffff:192.0.2.129", 7000),
        ("2001:db8::1", 7000),
        ("192.0.2.1", 7001),
    ] {
        assert_eq!(rig.ask(host, port), "eacces", "{host} {port}");
    }
    assert_eq!(rig.ask("127.0.0.1", 7000), "econnrefused");
    rig.await_log("connect to 192.0.2.129:7000 refused; add --allow-connect 192.0.2.129:7000");
}

#[needs(process, root)]
#[test]
fn a_dial_that_fails_outside_fails_in_connect_for_the_same_reason() {
    let rig = Rig::with("--allow-connect 7000");
    ip("route add unreachable 203.0.113.0/24");
    for (host, reason) in [
        ("192.0.2.1", "econnrefused"),
        ("2001:db8::1", "econnrefused"),
        ("127.0.0.1", "econnrefused"),
        ("198.51.100.1", "enetunreach"),
        ("203.0.113.1", "ehostunreach"),
    ] {
        assert_eq!(rig.ask(host, 7000), reason, "{host}");
    }
}

#[needs(linux, root)]
#[test]
fn a_peer_that_does_not_answer_holds_up_nothing_else() {
    let rig = Rig::with("--allow-connect 7000");
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    ip("neighbour add 192.0.2.9 lladdr 02:00:00:00:00:09 dev wire");
    let dial = "gen_tcp:connect({192,0,2,9}, 7000, [], 50)";
    assert_eq!(
        rig.eval(&format!("lists:usort([{dial} || _ <- lists:seq(1, 20)])")),
        "[{error,timeout}]"
    );
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
}

#[needs(process, root)]
#[test]
fn a_source_address_can_be_chosen_among_the_hosts() {
    let rig = Rig::with("--allow-connect 7000");
    rig.on_remote(|| greeter("[::]:7000"));
    greeter("[::]:7000");
    for (source, host, seen_as) in [
        ("{192,0,2,3}", "192.0.2.1", "192.0.2.3"),
        ("{16#2001,16#db8,0,0,0,0,0,2}", "2001:db8::1", "2001:db8::2"),
        ("{127,0,0,5}", "127.0.0.1", "127.0.0.5"),
        ("loopback", "192.0.2.2", "127.0.0.1"),
        ("{192,0,2,3}", "127.0.0.1", "192.0.2.3"),
        ("{192,0,2,77}", "192.0.2.1", "eaddrnotavail"),
    ] {
        assert_eq!(rig.eval(&format!("inside:ask({host:?}, 7000, [{{ip, {source}}}])")), seen_as);
    }
}

#[needs(linux, root)]
#[test]
fn one_port_serves_for_listening_and_for_dialling() {
    let rig = Rig::with("--allow-listen 7000 --allow-connect 7000");
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    assert_eq!(rig.eval("inside:echo(7000, [])"), "7000");
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
    rig.on_remote(|| visit("192.0.2.2:7000"));
    assert!(rig.ask("127.0.0.1", 7000).starts_with("127.0.0.1:"));
}

#[needs(linux, root)]
#[test]
fn the_workloads_own_loopback_comes_before_the_hosts() {
    let rig = Rig::with(&format!("--allow-connect {}", with_loopback(7000)));
    greeter("127.0.0.1:7000");
    assert_eq!(rig.ask("127.0.0.1", 7000), "127.0.0.1");
    assert_eq!(rig.eval("inside:echo(7000, [{ip, loopback}])"), "7000");
    assert!(rig.ask("127.0.0.1", 7000).starts_with("127.0.0.1:"));
    assert_eq!(rig.eval("gen_tcp:close(get(7000))"), "ok");
    assert_eq!(rig.ask("127.0.0.1", 7000), "127.0.0.1");
}

#[needs(vm, root)]
#[test]
fn a_vms_host_does_not_stand_in_for_a_listener_on_the_loopback_that_is_down() {
    let rig = Rig::with("--allow-connect 7000,7000/udp,[::1]:7001");
    let (stream, datagrams) = (TcpListener::bind("[::]:7000"), UdpSocket::bind("[::]:7000"));
    assert_eq!(rig.eval("inside:echo(7000, [{ip, loopback}])"), "7000");
    assert_eq!(rig.eval("gen_tcp:close(get(7000))"), "ok");
    assert_eq!(rig.ask("127.0.0.1", 7000), "econnrefused");
    assert_eq!(rig.eval(r#"inside:ask_udp("127.0.0.1", 7000, [])"#), "econnrefused");
    let (stream, datagrams) = (stream.unwrap(), datagrams.unwrap());
    stream.set_nonblocking(true).and(datagrams.set_nonblocking(true)).unwrap();
    assert!(stream.accept().is_err() && datagrams.recv(&mut [0]).is_err());
    rig.await_log("connect to 127.0.0.1:7000 refused; add --allow-connect 127.0.0.1:7000");

    greeter("[::1]:7001");
    assert_eq!(rig.ask("::1", 7001), "::1");
}

#[needs(linux, root)]
#[test]
fn a_peer_in_the_network_that_qemu_takes_by_default_is_reached() {
    let rig = Rig::with("--allow-connect 7000");
    ip("route add 10.0.2.0/24 via 192.0.2.1");
    rig.on_remote(|| (ip("route add local 10.0.2.0/24 dev lo"), greeter("0.0.0.0:7000")));
    for host in ["10.0.2.2", "10.0.2.15", "10.0.2.40"] {
        assert_eq!(rig.ask(host, 7000), "192.0.2.2", "{host}");
    }
}

#[needs(linux, root)]
#[test]
fn many_dials_at_once_each_get_their_own_connection() {
    let rig = Rig::with(&format!("--allow-connect {}", with_loopback(7000)));
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    greeter("127.0.0.1:7000");
    let all = r#"Me = self(),
        Each = [spawn(fun() -> Me ! {answer, inside:ask(Host, 7000)} end)
            || Host <- ["192.0.2.1", "127.0.0.1"], _ <- lists:seq(1, 100)],
        lists:usort([receive {answer, It} -> It after 120000 -> none end || _ <- Each])"#;
    assert_eq!(rig.eval(all), r#"["127.0.0.1","192.0.2.2"]"#);
}

#[needs(linux, root)]
#[test]
fn distribution_does_not_leave_through_an_allowed_port() {
    let rig = Rig::with(&format!("--allow-connect {}", with_loopback(7000)));
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    greeter("127.0.0.1:7000");
    rig.eval("{ok, Options} = application:get_env(kernel, inet_dist_connect_options)");
    assert_eq!(rig.eval(r#"inside:ask("192.0.2.1", 7000, Options)"#), "enetunreach");
    assert_eq!(rig.eval(r#"inside:ask("127.0.0.1", 7000, Options)"#), "econnrefused");
}

#[needs(linux, root)]
#[test]
fn a_socket_that_is_disconnected_cannot_be_aimed_elsewhere() {
    let rig = Rig::new();
    let (source, program) =
        (rig.machine.file("redial.c", include_str!("redial.c")), rig.machine.path("redial"));
    Outcome::of(Command::new("cc").args([&source, "-o", &program]), b"").ok();
    rig.start(&format!("--allow-listen 8000 --allow-connect 7000 --with {program}"));
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    let forbidden = [
        rig.on_remote(|| TcpListener::bind("192.0.2.1:7001")),
        TcpListener::bind("127.0.0.1:7001"),
    ];
    let forbidden = forbidden.map(Result::unwrap);
    forbidden.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
    let were_reached = || forbidden.each_ref().map(|listener| listener.accept().is_ok());
    let visit = || eventually("it listens", || TcpStream::connect("127.0.0.1:8000").ok());

    rig.eval(r#"Me = self(), spawn(fun() -> Me ! {said, os:cmd("redial")} end)"#);
    let _visitor = visit();
    let said = rig.eval("receive {said, Said} -> Said after 120000 -> none end");
    assert_eq!(said, "dialled: EACCES ECONNREFUSED; accepted: EACCES ECONNREFUSED; ");
    assert_eq!(were_reached(), [false; 2]);

    // Outside, the same program gets through.
    rig.donjon("stop node").ok();
    let outside = std::thread::spawn(move || Outcome::of(&mut Command::new(program), b"").ok());
    let _visitor = visit();
    assert_eq!(outside.join().unwrap(), "dialled: through through; accepted: through through;");
    assert_eq!(were_reached(), [true; 2]);
}

#[needs(linux, root)]
#[test]
fn a_refusal_is_logged_once_and_its_repeats_are_counted() {
    let rig = Rig::with("");
    greeter("127.0.0.1:7001");
    rig.eval(r#"[inside:ask("192.0.2.1", 5432) || _ <- lists:seq(1, 50)]"#);
    assert_eq!([7000, 7001].map(|port| rig.ask("127.0.0.1", port)), ["econnrefused"; 2]);

    let line = "connect to 192.0.2.1:5432 refused; add --allow-connect 5432";
    let log = rig.await_log(&format!("{line} (49 more times)"));
    assert_eq!(log.matches(line).count(), 2, "{log}");
    // A VM cannot see which ports its host has in use.
    let is_seen = platform() != Platform::Vm;
    let in_use = "connect to 127.0.0.1:7001 refused; add --allow-connect 7001";
    assert_eq!(log.contains(in_use), is_seen, "{log}");
    let lines = 2 + usize::from(is_seen);
    assert_eq!(log.matches("--allow-").count(), lines, "nothing listens on 7000: {log}");
}
