//! Messages between members beside OTP's TLS distribution, and how a cluster grows.

use std::time::Duration;

use donjon_tests::{Machine, eventually, free_port};

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Inside, Node, Outside};
use crate::process::memory;
use crate::rig::Rig;
use crate::samples::{Samples, in_turns, seconds};

pub const GROUP: Group = Group {
    name: "cluster",
    title: "Clusters",
    about: "The peer is OTP's own TLS distribution. Joining lasts until the new member has \
            restarted and met all the others.",
    measure,
};

fn measure(rig: &Rig) {
    messages(rig);
    growth(rig);
}

fn messages(rig: &Rig) {
    rig.table("between two nodes, over loopback TCP");
    let (host, address) = (Machine::default(), format!("127.0.0.1:{}", free_port()));
    let users = host.file("users", rig.machine.whoami());
    let _server = host.daemon(&["serve", "--listen", &address, "--users", &users]);
    let remote = ["--on", &address, "--trust-simulated", &host.host_key()];
    rig.start("sender", &remote);
    rig.start("receiver", &[&remote[..], &["--join", "sender"]].concat());
    let [mut inside, _] = ["sender", "receiver"].map(|name| {
        rig.machine.donjon(&["deploy", name, "bench_dist.beam"]).ok();
        rig.load(name)
    });
    await_peers(&mut inside, 1);
    let (_receiver, mut outside, port) = Outside::pair_over_tls(rig);
    assert_eq!(outside.call("bench_dist:meet", &[port.into()]), 1);

    let mut compare = |what, function, arguments: &[i64], per: f64, ratio| {
        let share = per / arguments[0] as f64;
        let times = in_turns(
            rig.rounds(11),
            || inside.time(function, arguments) * share,
            || outside.time(function, arguments) * share,
        );
        rig.record(what, "OTP's TLS", &times, Unit::Seconds, Target::Ratio(ratio));
    };
    let (stream, faster) = ("bench_dist:stream", 1.0 / 1.5);
    compare("1,000 messages of 64 B", stream, &[rig.amount(100_000), 64], 1000.0, faster);
    compare("a message of 1 MB", stream, &[rig.amount(100), 1 << 20], 1.0, faster);
    compare("a round trip", "bench_dist:round_trips", &[rig.amount(2000)], 1.0, 1.0);
}

fn await_peers(node: &mut Inside, count: i64) {
    eventually("the members meet", || {
        // More often than `eventually` looks.
        (0..500).find(|_| {
            std::thread::sleep(Duration::from_millis(1));
            node.call("bench_dist:peers", &[]) == count
        })
    });
}

/// The time until a running enclave has restarted and met every member, and each member's memory.
fn growth(rig: &Rig) {
    rig.table("as a cluster grows");
    let name = |number: usize| format!("member{number}");
    let sizes: &[usize] = if rig.quick { &[3, 4] } else { &[3, 10, 30] };
    let mut smallest: Option<[Samples; 2]> = None;
    rig.start(&name(1), &[]);
    for size in 2..=sizes[sizes.len() - 1] {
        let joiner = &name(size);
        rig.start(joiner, &[]);
        rig.machine.donjon(&["deploy", joiner, "bench_dist.beam"]).ok();
        let joining = seconds(|| {
            rig.machine.donjon(&["join", joiner, &name(1)]).ok();
            await_peers(&mut Inside::open(rig, joiner), size as i64 - 1);
        });
        if !sizes.contains(&size) {
            continue;
        }
        let resident = (1..=size).map(|member| {
            rig.processes_of(&name(member)).iter().flat_map(|pid| memory(*pid, "VmRSS")).sum()
        });
        let figures = [Samples(vec![joining]), Samples(resident.collect())];
        let Some(smallest) = &smallest else {
            smallest = Some(figures);
            continue;
        };
        let lines = [
            (format!("joining as member {size}, once"), Unit::Seconds),
            (format!("memory of one of {size}"), Unit::Bytes),
        ];
        for (((what, unit), ours), peer) in lines.into_iter().zip(figures).zip(smallest.clone()) {
            rig.record(&what, "with 3", &[ours, peer], unit, Target::None);
        }
    }
}
