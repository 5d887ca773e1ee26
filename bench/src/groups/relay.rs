//! What the multi-user server adds to a remote call.

use donjon_tests::{Machine, free_port};

use super::Group;
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::in_turns;

pub const GROUP: Group = Group {
    name: "relay",
    title: "The server",
    about: "`serve` and `launch` both relay a client's bytes to a `beam` enclave, so a call \
            takes the same path. With few cores, either enclave can stay two or three times as \
            slow as the other for a whole run.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("over loopback TCP");
    let host = Machine::default();
    let host_key = host.host_key();
    let [served_at, launched_at] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));

    let users = host.file("users", rig.machine.whoami());
    let _server = host.daemon(&["serve", "--listen", &served_at, "--users", &users]);
    let mut served = rig.enclave("served", &["--on", &served_at, "--trust-simulated", &host_key]);

    let bundle = host.path("bundle");
    rig.launch("pack", &["beam", "--name", "launched", "--out", &bundle]);
    let _launcher = host.daemon(&["launch", &bundle, "--listen", &launched_at]);
    rig.machine.donjon(&["connect", "launched", &launched_at, "--trust-simulated", &host_key]).ok();
    let mut launched = rig.load("launched");

    let calls = rig.amount(500);
    let times =
        in_turns(rig.rounds(61), || served.round_trip(calls), || launched.round_trip(calls));
    rig.record(
        "a warm call through `serve`",
        "through `launch`",
        &times,
        Unit::Seconds,
        Target::Ratio(1.3),
    );
}
