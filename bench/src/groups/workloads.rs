//! The same `.beam` inside and outside, timed within Erlang.

use donjon_tests::{Platform, free_port};

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::in_turns;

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
    let mut inside =
        rig.enclave("work", &["--allow-listen", &allowed, "--allow-connect", &allowed]);
    assert_eq!(inside.call("bench_work:jit", &[]), 1, "the BEAM inside has no JIT");
    let mut outside = Outside::start(rig, &[]);

    // Many short rounds, since a median of them rides out the machine's noise best.
    let rounds = rig.rounds(if rig.platform == Platform::Process { 61 } else { 31 });
    let workloads = [
        ("CPU", "bench_work:cpu", vec![rig.amount(400)]),
        ("message passing", "bench_work:messages", vec![rig.amount(25_000)]),
        ("ETS", "bench_work:ets", vec![rig.amount(100_000)]),
        ("TCP echo", "bench_work:tcp", vec![rig.amount(1000), port.into()]),
    ];
    for (what, function, arguments) in workloads {
        let times = in_turns(
            rounds,
            || inside.time(function, &arguments),
            || outside.time(function, &arguments),
        );
        rig.record(what, "outside", &times, Unit::Seconds, Target::Ratio(1.03));
    }
}
