//! The same `.beam` inside and outside, timed within Erlang.

use donjon_tests::{Platform, free_port};

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::process::run;
use crate::rig::Rig;

pub const GROUP: Group = Group {
    name: "workloads",
    title: "Erlang code",
    about: "The same `.beam` runs on the same BEAM, inside and outside, with the JIT on. For the \
            echo, each BEAM is held to one core. Left alone, its time varies threefold on either \
            side, as Linux moves the threads that wake each other.",
    measure,
};

/// Its name, its function and the arguments.
type Workload = (&'static str, &'static str, Vec<i64>);

pub fn measure(rig: &Rig) {
    rig.table("one round of work");
    let port = free_port();
    let allowed = port.to_string();
    // On `sgx`, a workload has no loopback of its own.
    let options = ["--allow-listen", &allowed, "--allow-connect", &allowed];
    let options = if rig.platform == Platform::Process { &[][..] } else { &options };
    // There its schedulers also sleep without spinning first.
    let no_spinning = ["+sbwt", "none", "+sbwtdcpu", "none", "+sbwtdio", "none"];
    let flags = if rig.platform.is_sgx() { &no_spinning[..] } else { &[] };
    let plan = rig.plan(if rig.platform == Platform::Process { 15 } else { 5 }, 4);
    let record = |workloads: &[Workload], place: fn(&Rig, u32)| {
        let start_inside = |_| {
            let mut inside = rig.enclave("work", options);
            assert_eq!(inside.call("bench_work:jit", &[]), 1, "the BEAM inside has no JIT");
            place(rig, rig.machine.workload_pid("work"));
            inside
        };
        let start_outside = |_| {
            let outside = Outside::start(rig, flags);
            place(rig, outside.pid());
            outside
        };
        let (ours, peer) = (Side::new(start_inside, time), Side::new(start_outside, time));
        for ((what, ..), times) in workloads.iter().zip(compare(plan, workloads, &ours, &peer)) {
            rig.record(what, "outside", &times, Unit::Seconds, Target::Ratio(1.03));
        }
    };
    let computing = [
        ("CPU", "bench_work:cpu", vec![rig.amount(400)]),
        ("message passing", "bench_work:messages", vec![rig.amount(25_000)]),
        ("ETS", "bench_work:ets", vec![rig.amount(100_000)]),
    ];
    record(&computing, |_, _| {});
    let echo = ("TCP echo, on one core", "bench_work:tcp", vec![rig.amount(1000), port.into()]);
    record(&[echo], hold_to_one_core);
}

fn hold_to_one_core(rig: &Rig, pid: u32) {
    run(rig.program("taskset").args(["--all-tasks", "--cpu-list", "--pid", "0", &pid.to_string()]));
}

fn time(node: &mut impl Node, (_, function, arguments): &Workload) -> f64 {
    node.time(function, arguments)
}
