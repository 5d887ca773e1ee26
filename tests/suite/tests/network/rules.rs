//! The rules as options: what is refused, what lasts, and what an operator has to offer.

use std::process::Command;

use donjon_local_files::Home;
use donjon_session::record::Record;
use donjon_test_needs::needs;
use donjon_tests::{Daemon, Machine, Outcome, Platform, platform, with_loopback};

use crate::rig::{Rig, greeter, ip, visit};

#[test]
fn a_rule_that_is_miswritten_is_explained() {
    let machine = Machine::default();
    for (option, advice) in [
        ("--allow-listen 0", "a number from 1 to 65535"),
        ("--allow-listen 9000-8000", "begins with its lowest port"),
        ("--allow-listen 53/sctp", "/udp or /tcp"),
        ("--allow-listen 127.0.0.1:80", "only a port is named here"),
        ("--allow-connect example.test", "a number from 1 to 65535"),
        ("--allow-connect ::1:80", "IPv6 in brackets"),
        ("--allow-connect 10.0.0.1/8:80", "the network is 10.0.0.0/8"),
        ("--allow-connect 1000-2000/udp", "at most 256 UDP ports"),
    ] {
        machine
            .line(&format!("pack lua --name a --out a --platform process {option}"))
            .fails(2, advice);
    }
}

#[test]
fn an_enclave_of_one_process_refuses_by_name_what_it_cannot_be_held_to() {
    let machine = Machine::default();
    for enclave in ["keys", "tls", "beam --platform sgx --simulate", "lua --platform sgx"] {
        for option in [
            "--allow-listen 53/udp",
            "--allow-listen 1-5000",
            "--allow-connect 53/udp",
            "--allow-connect db.example.test:5432",
            "--allow-connect 10.0.0.0/8:5432",
        ] {
            let pack = machine.line(&format!("pack {enclave} --name a --out a {option}"));
            pack.fails(
                2,
                &format!("{option} needs a beam, container, lua or native enclave on the platform process"),
            );
        }
    }
    machine.line("pack tls --name a --out a --allow-listen 8000-8002,443").ok();
    let record = Record::require(&Home::at(&machine.home()).unwrap(), &"a".parse().unwrap());
    let limits = record.unwrap().packed.unwrap().identity.limits;
    assert_eq!((limits.listen, limits.network), ([443, 8000, 8001, 8002].into(), None));
}

#[needs(linux, root)]
#[test]
fn an_upgrade_keeps_the_rules_that_it_does_not_name() {
    let rig = Rig::with("--allow-listen 8000-8001 --allow-connect 192.0.2.1:7000");
    rig.on_remote(|| greeter("192.0.2.1:7000"));
    rig.donjon("upgrade node --allow-connect none").ok();
    assert_eq!(rig.ask("192.0.2.1", 7000), "eacces");
    rig.eval("inside:echo(8001, [])");
    visit("127.0.0.1:8001");
}

#[needs(linux, root)]
#[test]
fn under_serve_a_bundles_rules_lie_within_the_operators() {
    let rig = Rig::new();
    let other = Machine::default();
    rig.machine.file("users", format!("{}\n{}\n", rig.machine.whoami(), other.whoami()));
    let serve = "serve --listen 127.0.0.1:7400 --users users --allow-listen 8000-8499,8500-8999,8000-8999/udp \
                 --allow-connect 192.0.2.0/25:7000-7001,7002";
    let _server = Daemon::start(rig.command(serve), rig.machine.path("serve.log"));
    let on = format!("--on 127.0.0.1:7400 --trust-simulated {}", rig.machine.host_key());
    for option in [
        "--allow-listen 8999-9000",
        "--allow-connect 7000",
        "--allow-connect 7002/udp",
        "--allow-connect 192.0.2.0/24:7000",
        "--allow-connect db.example.test:7000",
        "--allow-connect 169.254.7.7:7002",
    ] {
        other
            .line(&format!("start lua --name a {on} {option}"))
            .fails(1, &format!("does not offer {option};"));
    }

    rig.start(&format!("{on} --allow-listen 8400-8600 --allow-connect 192.0.2.1:7000"));
    rig.on_remote(|| greeter("0.0.0.0:7000"));
    greeter("127.0.0.1:7003");
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
    assert_eq!(rig.ask("127.0.0.1", 7003), "econnrefused");
    assert_eq!(rig.ask("192.0.2.129", 7000), "eacces");
    let log = rig.await_log("connect to 192.0.2.129:7000 refused");
    assert!(!log.contains("7003"), "the host's ports are not a stranger's business: {log}");

    let start = |ports| other.line(&format!("start lua --name a {on} --allow-listen {ports}"));
    start("8600-8700").fails(1, "another user of the server listens on port 8600");
    start("8601-8700,8600/udp").ok();
}

fn serve(rig: &Rig, offer: &str) -> (Daemon, String) {
    rig.machine.file("users", rig.machine.whoami());
    let serve = format!("serve --listen 127.0.0.1:7400 --users users {offer}");
    let on = format!("--on 127.0.0.1:7400 --trust-simulated {}", rig.machine.host_key());
    (Daemon::start(rig.command(&serve), rig.machine.path("serve.log")), on)
}

#[needs(linux, root)]
#[test]
fn a_server_offers_its_own_addresses_only_by_name() {
    let rig = Rig::new();
    let offer = "--allow-connect 7000,192.0.2.0/24:7001,7002,127.0.0.1:7002,192.0.2.3:7002";
    let (_server, on) = serve(&rig, offer);
    let named = format!("start lua --name a {on} --allow-connect 127.0.0.1:7000");
    rig.donjon(&named).fails(1, "does not offer --allow-connect 127.0.0.1:7000");
    rig.start(&format!("{on} --allow-connect 7000,192.0.2.0/24:7001,{}", with_loopback(7002)));
    ["[::]:7000", "0.0.0.0:7001", "0.0.0.0:7002"].into_iter().for_each(greeter);
    rig.on_remote(|| ["[::]:7000", "0.0.0.0:7001"].into_iter().for_each(greeter));
    ip("route add local 198.51.100.0/24 dev lo");

    // The operator's rules hold outside a VM, and QEMU tells its guest no reason.
    let denied = if platform() == Platform::Vm { "enetunreach" } else { "eacces" };
    for (host, port, answer) in [
        ("192.0.2.1", 7000, "192.0.2.2"),
        ("192.0.2.1", 7001, "192.0.2.2"),
        ("2001:db8::1", 7000, "2001:db8::2"),
        ("127.0.0.1", 7002, "127.0.0.1"),
        ("192.0.2.3", 7002, "192.0.2.2"),
        ("127.0.0.1", 7000, "econnrefused"),
        ("127.0.0.9", 7002, "econnrefused"),
        ("0.0.0.0", 7000, "econnrefused"),
        ("::1", 7000, "econnrefused"),
        ("192.0.2.2", 7000, denied),
        ("192.0.2.3", 7001, denied),
        ("::ffff:192.0.2.2", 7000, denied),
        ("2001:db8::2", 7000, denied),
        ("198.51.100.7", 7000, denied),
    ] {
        assert_eq!(rig.ask(host, port), answer, "{host} {port}");
    }
    // A VM refuses the loopback by itself, and marks the lines that its host has written.
    rig.await_log(match platform() {
        Platform::Vm => "the host says: connect to 192.0.2.2:7000 refused; the server's operator",
        _ => "the server's operator can add --allow-connect 127.0.0.1:7000",
    });
}

#[needs(linux, root)]
#[test]
fn a_server_holds_a_tls_enclave_to_addresses_too() {
    let rig = Rig::new();
    let (_server, on) = serve(&rig, "--allow-listen 8443 --allow-connect 7000,127.0.0.1:7001");
    rig.machine.make_certificates();
    ["0.0.0.0:7000", "0.0.0.0:7001"].into_iter().for_each(greeter);
    rig.on_remote(|| ["0.0.0.0:7000", "0.0.0.0:7001"].into_iter().for_each(greeter));
    let ports = "--allow-listen 8443 --allow-connect 7000,7001";
    rig.donjon(&format!("start tls --name web {on} {ports}")).ok();
    rig.donjon("key import web key.pem --in web").ok();
    for (backend, answer) in [
        ("192.0.2.1:7000", "192.0.2.2"),
        ("127.0.0.1:7001", "127.0.0.1"),
        ("127.0.0.1:7000", ""),
        ("192.0.2.3:7000", ""),
        ("192.0.2.1:7001", ""),
    ] {
        let site = format!(
            "listen = '127.0.0.1:8443'\n[[site]]\nnames = ['localhost']\nkey = 'web'\n\
             certificate = 'cert.pem'\nbackend = '{backend}'\n"
        );
        rig.machine.file("site.toml", site);
        rig.donjon("deploy web site.toml").ok();
        let client = "120 openssl s_client -quiet -connect 127.0.0.1:8443 -servername localhost";
        let visit = Outcome::of(Command::new("timeout").args(client.split(' ')), b"");
        assert_eq!(visit.stdout.trim(), answer, "{backend}: {visit:?}");
    }
}
