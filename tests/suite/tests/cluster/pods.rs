//! The StatefulSet's command, user and probes, and the guide's steps around them, without a kubelet.

use std::net::TcpStream;

use donjon_test_needs::needs;
use donjon_tests::{Daemon, Machine};

use crate::farm::Owner;
use crate::network::{Network, address};

const MANIFEST: &str = include_str!("../../../../kubernetes/donjon.yaml");
const PODS: [&str; 2] = ["donjon-0", "donjon-1"];

fn setting(name: &str) -> &'static str {
    MANIFEST.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

fn start_pod(network: &Network, host: usize, machine: &Machine) -> Daemon {
    let arguments = setting("args").replace("/usr/local/share/$(POD)", &machine.path(PODS[host]));
    let arguments: Vec<&str> = serde_json::from_str(&arguments).unwrap();
    network.on(host, || machine.daemon(&arguments))
}

#[needs(root)]
#[test]
fn launched_bundles_form_a_cluster_and_are_upgraded_in_turn() {
    let network = Network::new();
    let owner = Owner::default();
    let machines = PODS.map(|_| Machine::of_user(setting("runAsUser").parse().unwrap(), None));
    let ship = |host: usize, line: &str| {
        let bundle = machines[host].path(&format!("{}.bundle", PODS[host]));
        owner.line(&format!("{line} --out {bundle}")).ok();
        owner.sh(&format!("chmod 644 {bundle}")).ok();
        start_pod(&network, host, &machines[host])
    };
    let first = ship(0, "pack beam --name donjon-0");
    let _second = ship(1, "pack beam --name donjon-1 --join donjon-0");
    for (host, pod) in PODS.iter().enumerate() {
        let at = format!("{}:{}", address(host), setting("containerPort"));
        (0..100).for_each(|_| drop(TcpStream::connect(&at).unwrap()));
        let key = machines[host].host_key();
        owner.line(&format!("connect {pod} {at} --trust-simulated {key}")).ok();
    }
    owner.await_mesh(&PODS);
    assert!(first.log().lines().count() < 100, "each probe is logged: {}", first.log());

    assert_eq!(first.terminate(), Some(0));
    owner.await_peers("donjon-1", &[]);
    let _first = ship(0, "upgrade donjon-0 --memory 768M");
    owner.line("unlock donjon-0").ok();
    owner.await_mesh(&PODS);
}
