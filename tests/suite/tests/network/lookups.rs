//! Names, with dnsmasq on the remote as the host's name server.

use std::net::TcpStream;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Process, eventually, release};

use crate::rig::{Rig, greeter, udp_greeter};

fn name_server(rig: &Rig, database: &str) -> Process {
    let long =
        format!("--txt-record=long.example.test{}", format!(",{}", "x".repeat(250)).repeat(8));
    let mut dnsmasq = Command::new("/usr/sbin/dnsmasq");
    // As root, since its own user may be missing. It has no other server to ask.
    dnsmasq.args(["--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--user=root"]);
    dnsmasq
        .args(["--no-resolv", "--no-hosts", "--local=/test/", "--local=/localdomain/", &long])
        .args([
            &format!("--host-record=db.example.test,{database}"),
            "--host-record=both.example.test,192.0.2.129,2001:db8::1",
            "--srv-host=_x._tcp.example.test,db.example.test,5222,1,2",
            "--mx-host=example.test,db.example.test,10",
            "--txt-record=example.test,hello",
            "--dns-rr=example.test,65280,c0ffee",
        ]);
    let server = rig.on_remote(|| Process::spawn(&mut dnsmasq));
    eventually("dnsmasq listens", || TcpStream::connect("192.0.2.1:53").ok());
    server
}

#[needs(linux, root)]
#[test]
fn every_type_of_record_is_answered() {
    let rig = Rig::with("--allow-connect 7000");
    let _server = name_server(&rig, "192.0.2.1");
    for (name, kind, records) in [
        ("db.example.test", "a", "[{192,0,2,1}]"),
        ("db.example.test", "aaaa", "[]"),
        ("both.example.test", "aaaa", "[{8193,3512,0,0,0,0,0,1}]"),
        ("_x._tcp.example.test", "srv", r#"[{1,2,5222,"db.example.test"}]"#),
        ("example.test", "mx", r#"[{10,"db.example.test"}]"#),
        ("example.test", "txt", r#"[["hello"]]"#),
        ("1.2.0.192.in-addr.arpa", "ptr", r#"["db.example.test"]"#),
        ("example.test", "65280", "[<<16#c0ffee:24>>]"),
    ] {
        for options in ["[]", "[usevc]"] {
            let lookup = format!("inet_res:lookup({name:?}, in, {kind}, {options}) =:= {records}");
            assert_eq!(rig.eval(&lookup), "true", "{lookup}");
        }
    }
    let long = r#"iolist_size(inet_res:lookup("long.example.test", in, txt))"#;
    assert_eq!(rig.eval(long), "2000", "an answer that no datagram holds");
    let service = r#"element(1, inet_res:getbyname("_x._tcp.example.test", srv))"#;
    assert_eq!(rig.eval(service), "ok");
}

#[needs(linux, root)]
#[test]
fn libc_finds_what_the_host_would() {
    let rig = Rig::with("--allow-connect 7000");
    let _server = name_server(&rig, "192.0.2.1");
    for (name, found) in
        [("db.example.test", "{192,0,2,1}"), ("db", "{192,0,2,1}"), ("localhost", "{127,0,0,1}")]
    {
        assert_eq!(rig.eval(&format!("inet:getaddr({name:?}, inet)")), format!("{{ok,{found}}}"));
        let all = format!(
            "[It || #{{addr := #{{addr := It}}}} <- element(2, net:getaddrinfo({name:?}))]"
        );
        assert!(rig.eval(&all).contains(found), "{name}");
    }
}

#[needs(linux, root)]
#[test]
fn a_failure_that_may_pass_is_not_taken_for_a_name_that_does_not_exist() {
    let rig = Rig::with("--allow-connect 7000");
    let reason = |name: &str, kind: &str| {
        let lookup = format!("inet_res:resolve({name:?}, in, {kind})");
        let result = rig.eval(&lookup);
        result
            .trim_start_matches("{error,")
            .trim_start_matches('{')
            .split([',', '}'])
            .next()
            .unwrap()
            .to_owned()
    };
    let _server = name_server(&rig, "192.0.2.1");
    assert_eq!(["a", "srv"].map(|kind| reason("none.example.test", kind)), ["nxdomain"; 2]);
    // It has nobody to ask about this domain.
    assert_eq!(["a", "srv"].map(|kind| reason("db.example.invalid", kind)), ["servfail"; 2]);
}

#[needs(linux, root, releases)]
#[test]
fn an_inetrc_with_only_a_comment_changes_nothing() {
    let (rig, shop) = (Rig::new(), release("shop-debian-bare"));
    let _server = name_server(&rig, "192.0.2.1");
    rig.machine.file("inetrc", "%% nothing\n");
    rig.machine.file("env", "SHOP_SECRET=s\nSHOP_ZONE=z\nERL_INETRC=/data/inetrc\n");
    rig.donjon("start beam --name node --allow-connect 7000").ok();
    rig.donjon(&format!("deploy node --file inetrc --env-file env {shop}")).ok();
    rig.donjon("deploy node inside.erl").ok();
    assert_eq!(rig.eval(r#"os:getenv("ERL_INETRC")"#), "/data/inetrc");
    assert_eq!(rig.eval(r#"inet:getaddr("db.example.test", inet)"#), "{ok,{192,0,2,1}}");
    let log = rig.donjon("logs node").ok();
    assert!(!log.contains("inet_config"), "the file was not read: {log}");
}

#[needs(linux, root)]
#[test]
fn an_enclave_that_may_connect_nowhere_looks_nothing_up() {
    let rig = Rig::with("--allow-listen 8000");
    let server = rig.on_remote(|| std::net::UdpSocket::bind("192.0.2.1:53").unwrap());
    assert_eq!(rig.eval(r#"element(1, inet:getaddr("db.example.test", inet))"#), "error");
    assert_eq!(rig.eval(r#"inet_res:lookup("example.test", in, txt)"#), "[]");
    rig.await_log("lookup of db.example.test refused; add --allow-connect");
    server.set_nonblocking(true).unwrap();
    assert!(server.recv(&mut [0]).is_err());
}

#[needs(linux, root)]
#[test]
fn a_host_rule_follows_its_name() {
    let rules = "--allow-connect DB.example.test:7000,db.example.test:7000/udp";
    let rig = Rig::with(rules);
    rig.on_remote(|| ["0.0.0.0:7000", "0.0.0.0:7001"].map(greeter));
    rig.on_remote(|| udp_greeter("192.0.2.1:7000", |_| "hello".into()));
    let server = name_server(&rig, "192.0.2.1");
    // The workload has not looked the name up.
    assert_eq!(rig.eval(r#"inside:ask_udp("192.0.2.1", 7000, [])"#), "hello");
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2");
    assert_eq!(rig.ask("db.example.test", 7000), "192.0.2.2");
    assert_eq!(rig.ask("db.example.test", 7001), "eacces");
    // The second if the lookup outlasts the call.
    assert!(["eacces", "ehostunreach"].contains(&&*rig.ask("both.example.test", 7000)));
    rig.await_log("connect to 192.0.2.129:7000 refused; add --allow-connect 192.0.2.129:7000");

    drop(server);
    let _server = name_server(&rig, "192.0.2.129");
    eventually("the new address is allowed", || {
        (rig.ask("192.0.2.129", 7000) == "192.0.2.2").then_some(())
    });
    assert_eq!(rig.ask("192.0.2.1", 7000), "192.0.2.2", "a program may still have the old one");
}
