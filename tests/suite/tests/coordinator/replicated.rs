//! Several coordinators on one cluster of etcd.

use std::fs::{self, File};
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{
    CoordinatorHost, Machine, Networks, Outcome, Process, eventually, free_port, signal,
};

use crate::rig::{Host, Rig, copy};

struct Etcd {
    members: Vec<Process>,
    urls: Vec<String>,
    _folder: Machine,
}

impl Etcd {
    /// Each member has an address, and perhaps a network namespace. `tls` is a folder of certificates.
    fn start(places: &[(&str, Option<&str>)], tls: Option<&Machine>) -> Self {
        let (folder, scheme) = (Machine::default(), if tls.is_some() { "https" } else { "http" });
        let urls = |scheme: &str| {
            Vec::from_iter(places.iter().map(|(ip, _)| format!("{scheme}://{ip}:{}", free_port())))
        };
        let (peers, urls) = (urls("http"), urls(scheme));
        let cluster =
            Vec::from_iter(peers.iter().enumerate().map(|(at, url)| format!("m{at}={url}")))
                .join(",");
        let members = places.iter().enumerate().map(|(at, (_, network))| {
            let (peer, url) = (&peers[at], &urls[at]);
            let enter = network.map_or(String::new(), |it| format!("ip netns exec {it}"));
            let line = format!(
                "{enter} etcd --name m{at} --initial-cluster {cluster} --listen-peer-urls {peer} \
                 --initial-advertise-peer-urls {peer} --listen-client-urls {url} --advertise-client-urls {url}"
            );
            let mut etcd = Command::new("env");
            etcd.args(line.split_whitespace()).current_dir(folder.path(""));
            if let Some(tls) = tls {
                let [ca, cert, key] = ["ca.pem", "cert.pem", "key.pem"].map(|it| tls.path(it));
                etcd.args(["--client-cert-auth", "--trusted-ca-file", &ca, "--cert-file", &cert, "--key-file", &key]);
            }
            Process::spawn(etcd.stderr(File::create(folder.path(&format!("log{at}"))).unwrap()))
        });
        let members = Vec::from_iter(members);
        for at in 0..members.len() {
            let log = || fs::read_to_string(folder.path(&format!("log{at}"))).unwrap();
            eventually("etcd serves", || {
                log().contains("ready to serve client requests").then_some(())
            });
        }
        Self { members, urls, _folder: folder }
    }
}

/// Another coordinator with the key of `first`.
fn replica(
    first: &CoordinatorHost,
    machine: Machine,
    ip: &str,
    owner: &Machine,
) -> CoordinatorHost {
    let second = CoordinatorHost::on(machine, ip, &[owner]);
    let _ = (first.key(), second.key());
    let key = |it: &CoordinatorHost| it.machine.home().join("coordinator.key");
    fs::write(key(&second), fs::read(key(first)).unwrap()).unwrap();
    second
}

fn start_on(coordinator: &mut CoordinatorHost, urls: &[String]) {
    coordinator.options.extend([&["--etcd".into()], urls].concat());
    coordinator.start();
}

#[needs(etcd)]
#[test]
fn an_enclave_outlives_a_coordinator_and_a_member_of_etcd() {
    let (mut etcd, owner) = (Etcd::start(&[("127.0.0.1", None); 3], None), Machine::default());
    let mut first = CoordinatorHost::on(Machine::default(), "127.0.0.1", &[&owner]);
    let mut second = replica(&first, Machine::default(), "127.0.0.1", &owner);
    start_on(&mut first, &etcd.urls);
    start_on(&mut second, &etcd.urls);
    let option = format!("--coordinator {},{}", first.name(), second.address);
    let mut rig = Rig::with(owner, first, &option);
    rig.keep("older");
    rig.reboot();
    assert_eq!(rig.add(), 2);

    drop(etcd.members.remove(0));
    assert_eq!(rig.add(), 3);
    rig.coordinator.kill();
    assert_eq!(rig.add(), 4);
    rig.keep("newest");
    rig.reboot_from("older");
    rig.is_locked("older copy");
    assert_eq!(second.metric("older_states_total"), 1);

    rig.coordinator.start();
    signal(second.pid(), "STOP");
    rig.reboot_from("newest");
    assert_eq!(rig.add(), 5);
    assert!(!rig.coordinator.machine.home().join("coordinator").exists());
}

#[needs(etcd)]
#[test]
fn etcd_is_reached_with_certificates() {
    let (files, owner) = (Machine::default(), Machine::default());
    files.make_certificates();
    // etcd's gateway reaches its own server by address, and shows this certificate there.
    let mut openssl = Command::new("openssl");
    let request = "req -x509 -days 2 -key key.pem -subj /O=etcd -out cert.pem -CA ca.pem -CAkey ca.key \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    Outcome::of(openssl.args(request.split_whitespace()).current_dir(files.path("")), b"").ok();
    let etcd = Etcd::start(&[("127.0.0.1", None)], Some(&files));
    let mut coordinator = CoordinatorHost::on(Machine::default(), "127.0.0.1", &[&owner]);
    let saved = |name: &str| {
        let text = fs::read_to_string(files.path(name)).unwrap().replace('\n', "\r\n");
        files.file(&format!("saved-{name}"), format!("\u{feff}Some words\r\n{text}"))
    };
    coordinator.options = vec!["--etcd-cacert".into(), saved("ca.pem")];
    start_on(&mut coordinator, &etcd.urls);
    let start = format!("start keys --name keys --coordinator {}", coordinator.name());
    owner.line(&start).fails(1, "etcd does not answer");

    let line = format!(
        "coordinator --listen 127.0.0.1:0 --users users --etcd {} --etcd-cert",
        etcd.urls[0]
    );
    let line = format!("{line} {} --etcd-key {}", saved("cert.pem"), saved("ca.key"));
    coordinator.machine.line(&line).fails(1, "is not the key of");
    coordinator.options.extend([
        "--etcd-cert".into(),
        saved("cert.pem"),
        "--etcd-key".into(),
        saved("key.pem"),
    ]);
    coordinator.start();
    owner.line(&start).ok();
}

#[needs(process, root, etcd)]
#[test]
fn across_a_partition_only_the_side_with_most_of_etcd_acknowledges() {
    const FAR_IP: &str = "192.0.2.1";
    let networks = Networks::default();
    let (_here, far) = (networks.enter_host(), Some(networks.owner.as_str()));
    let wire = |state: &str| {
        let words = ["-n", &networks.host, "link", "set", "wire", state];
        Outcome::of(Command::new("ip").args(words), b"").ok()
    };
    let etcd = Etcd::start(&[(Networks::HOST_IP, None), (FAR_IP, far), (FAR_IP, far)], None);
    let (owner, far_machine) = (Machine::default(), || Machine::of_user(0, far));
    let mut near = CoordinatorHost::on(Machine::default(), Networks::HOST_IP, &[&owner]);
    let mut other = replica(&near, far_machine(), FAR_IP, &owner);
    start_on(&mut near, &etcd.urls[..1]);
    start_on(&mut other, &etcd.urls[1..]);
    let option = format!("--coordinator {},{}", near.name(), other.address);
    let rig = Rig::with(owner, near, &option);
    assert_eq!(rig.balance(), 1);

    let (mut second, far_caller): (Host, _) = (rig.host.twin(far_machine()), far_machine());
    signal(rig.host.core(), "STOP");
    copy(rig.host.sealed(), second.sealed());
    wire("down");
    signal(rig.host.core(), "CONT");
    second.launch(&rig.owner.path("bundle"));
    second.await_state("running");
    rig.connect_caller(&far_caller, &second).ok();
    assert_eq!(far_caller.line("call bank add").ok(), "2");

    // The copy that is cut off goes on with what it was reading, and acknowledges nothing.
    assert_eq!(rig.balance(), 1);
    rig.caller.line("call bank add").fails(1, "the coordinator at");
    wire("up");
    rig.is_locked("older copy");
    assert_eq!(far_caller.line("call bank add").ok(), "3");
}
