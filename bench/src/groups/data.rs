//! Synced writes to the sealed data folder.

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::in_turns;

pub const GROUP: Group = Group {
    name: "data",
    title: "The data folder",
    about: "A write is encrypted inside, and synced by the launcher. Its cost must not grow with \
            the file.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("one synced write of 4 KB");
    let (small_size, large_size) = (10, rig.amount(1024));
    let mut small = rig.enclave("small", &["--timeout", "0"]);
    let mut plain = Outside::start(rig, &[]);
    small.call("bench_disk:fill", &[small_size]);
    plain.call("bench_disk:fill", &[small_size]);

    let (rounds, writes) = (rig.rounds(21), rig.amount(50));
    let each = |node: &mut dyn Node, function: &str, size: &[i64]| {
        node.time(function, &[&[writes], size].concat()) / writes as f64
    };
    for (what, function, size) in [
        ("overwriting", "bench_disk:overwrite", &[small_size][..]),
        ("appending", "bench_disk:append", &[]),
    ] {
        let times = in_turns(
            rounds,
            || each(&mut small, function, size),
            || each(&mut plain, function, size),
        );
        rig.record(what, "plain file", &times, Unit::Seconds, Target::Ratio(1.5));
    }

    let mut large = rig.enclave("large", &["--memory", "2G"]);
    large.call("bench_disk:fill", &[large_size]);
    for (what, function) in
        [("write", "bench_disk:overwrite"), ("open, write, close", "bench_disk:reopen")]
    {
        let times = in_turns(
            rounds,
            || each(&mut large, function, &[large_size]),
            || each(&mut small, function, &[small_size]),
        );
        let (what, peer) = (format!("{what}, in {large_size} MB"), format!("in {small_size} MB"));
        rig.record(&what, &peer, &times, Unit::Seconds, Target::Ratio(STEADY));
    }
}
