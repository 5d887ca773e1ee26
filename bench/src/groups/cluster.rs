//! Messages between members beside OTP's TLS distribution, and how a cluster grows.

use std::time::Duration;

use donjon_tests::eventually;

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Inside, Node, Outside};
use crate::process::memory;
use crate::rig::Rig;
use crate::samples::{Samples, seconds};
use crate::server::Host;

pub const GROUP: Group = Group {
    name: "cluster",
    title: "Clusters",
    about: "The peer is OTP's own TLS distribution, whose records are made in Erlang. Ours are \
            made by rustls. Its share of any gain is not measured. The core encrypts, and not the node, so a \
            round trip wakes four more threads. In its profile the cores are idle half the time, and \
            the core's own code has 1%. Joining lasts until the new member has \
            restarted and met all the others.",
    measure,
};

fn measure(rig: &Rig) {
    messages(rig);
    growth(rig);
}

fn messages(rig: &Rig) {
    rig.table("between two nodes, over loopback TCP");
    let host = Host::serve(rig);
    let inside = |_| {
        rig.remove("receiver");
        rig.start_afresh("beam", "sender", &host.options());
        rig.start("receiver", &[&host.options()[..], &["--join", "sender"]].concat());
        let [mut sender, _] = ["sender", "receiver"].map(|name| {
            rig.machine.donjon(&["deploy", name, "bench_dist.beam"]).ok();
            rig.load(name)
        });
        await_peers(&mut sender, 1);
        sender
    };
    let outside = |_| {
        let (receiver, mut sender, port) = Outside::pair_over_tls(rig);
        assert_eq!(sender.call("bench_dist:meet", &[port.into()]), 1);
        (sender, receiver)
    };

    let (stream, faster) = ("bench_dist:stream", 1.0 / 1.5);
    let loads: [Load; 3] = [
        ("1,000 messages of 64 B", stream, &[rig.amount(50_000), 64], 1000.0, faster),
        ("a message of 1 MB", stream, &[rig.amount(20), 1 << 20], 1.0, faster),
        ("a round trip", "bench_dist:round_trips", &[rig.amount(1000)], 1.0, 1.0),
    ];
    let (ours, peer) =
        (Side::new(inside, time), Side::new(outside, |it, load| time(&mut it.0, load)));
    for ((what, .., most), times) in loads.iter().zip(compare(rig.plan(6, 3), &loads, &ours, &peer))
    {
        rig.record(what, "OTP's TLS", &times, Unit::Seconds, Target::Ratio(*most));
    }
    ["receiver", "sender"].into_iter().for_each(|name| rig.remove(name));
}

/// What it is, a function and its arguments, how many messages a figure is for, and the target.
type Load<'a> = (&'a str, &'a str, &'a [i64], f64, f64);

fn time(node: &mut impl Node, (_, function, arguments, messages, _): &Load) -> f64 {
    node.time(function, arguments) * messages / arguments[0] as f64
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
    let sizes: &[usize] = if rig.quick { &[3, 4] } else { &[3, 30] };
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
        let (what, resident) = (format!("joining as member {size}"), Samples(resident.collect()));
        rig.record_alone(&what, joining, Unit::Seconds, Target::None);
        let what = format!("memory of one of {size}");
        rig.record_alone(&what, resident.median(), Unit::Bytes, Target::None);
    }
}
