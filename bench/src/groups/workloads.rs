//! The same `.beam` inside and outside, timed within Erlang.

use donjon_tests::{Platform, free_port};

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::{in_turns, with_fresh_processes};

pub const GROUP: Group = Group {
    name: "workloads",
    title: "Erlang code",
    about: "The same `.beam` runs on the same BEAM, inside and outside, with the JIT on.",
    measure,
};

pub fn measure(rig: &Rig) {
    rig.table("one round of work");
    let port = free_port();
    let allowed = port.to_string();
    // On `sgx`, a workload has no loopback of its own.
    let options = ["--allow-listen", &allowed, "--allow-connect", &allowed];
    let options = if rig.platform == Platform::Process { &[][..] } else { &options };
    let workloads = [
        ("CPU", "bench_work:cpu", vec![rig.amount(400)]),
        ("message passing", "bench_work:messages", vec![rig.amount(25_000)]),
        ("ETS", "bench_work:ets", vec![rig.amount(100_000)]),
        ("TCP echo", "bench_work:tcp", vec![rig.amount(1000), port.into()]),
    ];
    // Many short turns, since their median is least affected by the machine's noise.
    let times = with_fresh_processes(
        rig.rounds(if rig.platform == Platform::Process { 21 } else { 5 }),
        || rig.fresh_enclave("work", options),
        || Outside::start(rig, &[]),
        |inside, outside| {
            assert_eq!(inside.call("bench_work:jit", &[]), 1, "the BEAM inside has no JIT");
            let compare = |(_, function, arguments): &(&str, &str, Vec<i64>)| {
                in_turns(
                    rig.rounds(6),
                    || inside.time(function, arguments),
                    || outside.time(function, arguments),
                )
            };
            workloads.iter().map(compare).collect()
        },
    );
    for ((what, ..), times) in workloads.iter().zip(times) {
        rig.record(what, "outside", &times, Unit::Seconds, Target::Ratio(1.03));
    }
}
