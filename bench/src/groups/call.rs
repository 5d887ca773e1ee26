//! A warm call over the attested session, and one over OTP's TLS distribution.

use donjon_tests::Platform;

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::server::Host;

pub const GROUP: Group = Group {
    name: "call",
    title: "Calling a release",
    about: "Over the attested session. The peer is OTP's TLS distribution, on loopback TCP. Its \
            caller is in Erlang, and ours in Rust. The first row takes the same way, through \
            `donjon serve`. The second is a caller on the enclave's own machine. A call passes \
            four threads inside. In its profile the cores are idle two fifths of the time, and \
            most of the rest is the kernel's.",
    measure,
};

pub fn measure(rig: &Rig) {
    rig.table("a function that returns its argument");
    let (calls, host) = ([rig.amount(500)], Host::serve(rig));
    let plan = rig.plan(if rig.platform == Platform::Process { 10 } else { 4 }, 5);
    let peer = Side::new(
        |_| Outside::pair_over_tls(rig),
        |(_callee, caller, port), calls: &i64| {
            caller.time("bench_dist:calls", &[*calls, (*port).into()]) / *calls as f64
        },
    );
    for (what, options, target) in [
        ("over loopback TCP", &host.options()[..], Target::None),
        ("over a UNIX socket", &[], Target::Ratio(0.5)),
    ] {
        let ours = Side::new(|_| rig.enclave("callee", options), |it, calls| it.round_trip(*calls));
        let times = compare(plan, &calls, &ours, &peer);
        rig.record(what, "`erpc:call` over TLS", &times[0], Unit::Seconds, target);
    }
    rig.remove("callee");
}
