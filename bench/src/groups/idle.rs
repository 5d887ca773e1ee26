//! The memory of a node that does nothing.

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::process::{parent_of, proportional_memory, with_descendants};
use crate::rig::Rig;
use crate::samples::MEGABYTE;

pub const GROUP: Group = Group {
    name: "idle",
    title: "An idle node",
    about: "The sum of the proportional set sizes (PSS), in which a shared page counts once. \
            Inside, that is of the core, the keeper, init and each process of the workload. A \
            launcher can be shared, as `donjon serve` is, so it has a row of its own. Outside, it is of the BEAM and its children.",
    measure,
};

fn measure(rig: &Rig) {
    if !donjon_tests::is_root() {
        return println!("  not run, since only root can read how the core's memory is shared");
    }
    rig.table("memory");
    let inside = |_, &counts_launcher: &bool| {
        rig.enclave("idle", &[]).call("bench_work:jit", &[]);
        let mut processes = rig.processes_of("idle");
        processes.extend(counts_launcher.then(|| parent_of(rig.machine.pid("idle"))));
        let bytes = proportional_memory(&processes);
        // Otherwise the node outside would share its pages.
        rig.remove("idle");
        bytes
    };
    let outside = |_, _: &bool| {
        let node = Outside::start(rig, &[]);
        proportional_memory(&with_descendants(node.pid()))
    };
    let (inside, outside) = (Side::one_shot(inside), Side::one_shot(outside));
    let sizes = compare(rig.plan(7, 1), &[false, true], &inside, &outside);
    rig.record("the enclave", "outside", &sizes[0], Unit::Bytes, Target::Added(15.0 * MEGABYTE));
    rig.record("with its launcher", "outside", &sizes[1], Unit::Bytes, Target::None);
}
