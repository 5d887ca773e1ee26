//! `depot`, a Mix release with os_mon and a port program, and a key store.

use std::io::{Read, Write};
use std::net::TcpStream;

use donjon_test_needs::needs;
use donjon_tests::{Machine, eventually, free_port, release};
use serde_json::{Value, json};

use crate::cloud::Cloud;
use crate::{SIMULATED, frames, sign};

fn try_ask(port: u16, line: &str) -> Option<String> {
    let (mut socket, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    socket.write_all(format!("{line}\n").as_bytes()).ok()?;
    socket.read_to_string(&mut answer).ok()?;
    (!answer.is_empty()).then(|| answer.trim().into())
}

#[track_caller]
fn ask(port: u16, line: &str) -> String {
    eventually("the depot is up", || try_ask(port, "region"));
    try_ask(port, line).expect("an answer")
}

fn options(ports: &str) -> String {
    let runtime = release("depot-debian-bare");
    format!("beam --name app {SIMULATED} --runtime {runtime} --allow-listen {ports}")
}

fn deploy_and_keep_a_message(owner: &Machine, port: u16) {
    let tarball = release("depot-debian-bare");
    owner.line(&format!("deploy app --env DEPOT_PORT={port} {tarball}")).ok();
    assert!(ask(port, "port hello").ends_with(" heard hello"));
    assert!((1..=1 << 30).contains(&ask(port, "memory").parse::<u64>().unwrap()));
    assert!(ask(port, "disks").split(' ').any(|mount| mount == "/data"));
    assert_eq!(ask(port, "keep one"), "ok");
}

/// The TPM stands where the hardware's interfaces would, and the core has just used it.
fn assert_no_evidence_is_in_reach(owner: &Machine) {
    let open = |path: &str| {
        let modes = json!([{"$atom": "read"}]).to_string();
        owner.donjon(&["call", "app", "file:open", &json!(path).to_string(), &modes]).json()
    };
    assert_eq!(open("/dev/null")[0], "ok");
    for path in [
        "/dev/tpm0",
        "/dev/tpmrm0",
        "/dev/kmsg",
        "/dev/vport1p1",
        "/proc/1/root/dev/tpm0",
        "/sys/class/tpm/tpm0/dev",
        "/sys/kernel/config",
    ] {
        let opened = open(path);
        assert!(opened[1] == "enoent" || opened[1] == "eacces", "{path}: {opened}");
    }
}

fn evaluate(owner: &Machine, elixir: &str) -> Value {
    let code = json!(elixir).to_string();
    owner.donjon(&["call", "app", "Elixir.Code:eval_string", &code]).json()[0].take()
}

/// Each datagram says whom it claims to come from.
fn assert_no_forged_loopback_arrives(owner: &Machine, cloud: &Cloud) {
    let port = cloud.service;
    let open = format!(
        "{{:ok, s}} = :gen_udp.open({port}, [:inet6, :binary, ipv6_v6only: false])
         Process.register(spawn(fn -> Process.sleep(:infinity) end), :visited)
         :gen_udp.controlling_process(s, Process.whereis(:visited))"
    );
    assert_eq!(evaluate(owner, &open), "ok");

    let forged = ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "::"];
    let strangers = ["10.0.2.7", "fec0::7"];
    let senders = forged.iter().chain(&strangers);
    cloud.inject(senders.map(|from| frames::datagram(from.parse().unwrap(), port, from)));
    let read = "{_, all} = Process.info(Process.whereis(:visited), :messages)
                Enum.sort(for {:udp, _, _, _, text} <- all, do: text)";
    let arrived = eventually("the strangers' datagrams arrive", || {
        let arrived: Vec<String> = serde_json::from_value(evaluate(owner, read)).unwrap();
        strangers.iter().all(|from| arrived.iter().any(|it| it == from)).then_some(arrived)
    });
    assert_eq!(arrived, strangers);
}

#[needs(linux, guest, tpm, releases)]
#[test]
fn a_release_serves_and_keeps_its_files_over_a_reboot() {
    let (owner, port, mirror) = (Machine::default(), free_port(), free_port());
    owner.line(&format!("start {}", options(&format!("{port},{mirror}")))).ok();
    deploy_and_keep_a_message(&owner, port);
    assert_no_evidence_is_in_reach(&owner);

    // RabbitMQ's `guest` may log in from the loopback, which is where this visitor really is.
    let code = format!(
        "{{:ok, l}} = :gen_tcp.listen({mirror}, []); :gen_tcp.controlling_process(l, spawn(fn ->
           {{:ok, s}} = :gen_tcp.accept(l); {{:ok, {{ip, _}}}} = :inet.peername(s)
           receive do _ -> :gen_tcp.send(s, :inet.ntoa(ip)) end end))"
    );
    evaluate(&owner, &code);
    let seen_as: std::net::IpAddr = try_ask(mirror, "").unwrap().parse().unwrap();
    assert!(!seen_as.is_loopback(), "{seen_as}");

    owner.line("stop app").ok();
    owner.line("start beam --name app").ok();
    assert_eq!(ask(port, "messages"), "one");
}

#[needs(linux, guest, tpm, releases)]
#[test]
fn a_release_serves_from_the_disk_image_and_keeps_its_files_over_a_reboot() {
    let (owner, mut cloud) = (Machine::default(), Cloud::default());
    let (port, disk) = (cloud.service, cloud.path("boot"));
    owner
        .line(&format!("pack {} --disk-image {disk}", options(&format!("{port},{port}/udp"))))
        .ok();
    cloud.boot_from(&disk);
    cloud.connect(&owner, "app", &cloud.trust(&owner, "app")).ok();
    deploy_and_keep_a_message(&owner, port);
    assert_no_forged_loopback_arrives(&owner, &cloud);
    owner.line("stop app").ok();
    owner.line("start beam --name app").fails(1, "reset its VM");
    owner.line("unlock app").fails(1, "reset the VM");

    cloud.boot_from(&disk);
    eventually("the VM is locked", || (owner.ps_entry("app")["state"] == "locked").then_some(()));
    owner.line("call app erlang:node").fails(1, "no sealing key").fails(1, "donjon unlock app");
    owner.line("unlock app").ok();
    assert_eq!(ask(port, "messages"), "one");
}

#[needs(linux, guest, tpm)]
#[test]
fn a_key_store_signs() {
    let owner = Machine::default();
    owner.line(&format!("start keys --name store {SIMULATED}")).ok();
    owner.line("key gen web --type p256 --in store").ok();
    sign(&owner, "store", "web");
    let (entry, status) = (owner.ps_entry("store"), owner.line("status store --json").json());
    assert_eq!([&entry["platform"], &entry["evidence"]], ["vm", "simulated"]);
    assert!(status["memory"].as_u64() < status["memory_limit"].as_u64(), "{status}");
}

/// As on TDX, a reboot of this VM would lock it.
#[needs(vm, guest, tpm)]
#[test]
fn a_crash_and_a_deploy_need_no_unlocking() {
    let (owner, mut cloud) = (Machine::default(), Cloud::default());
    let disk = cloud.path("boot");
    owner.line(&format!("pack lua --name app {SIMULATED} --disk-image {disk}")).ok();
    cloud.boot_from(&disk);
    cloud.connect(&owner, "app", &cloud.trust(&owner, "app")).ok();
    for version in ["1", "2"] {
        let code =
            format!("return {{ version = function() return {version} end, crash = os.exit }}");
        owner.file("app.lua", code);
        owner.line("deploy app app.lua").ok();
        assert_ne!(owner.line("call app app.crash 1").status, 0);
        assert_eq!(owner.line("call app app.version").ok(), version);
    }
}
