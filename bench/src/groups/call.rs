//! A warm call over the attested session, and one over OTP's TLS distribution.

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::in_turns;

pub const GROUP: Group = Group {
    name: "call",
    title: "Calling a release",
    about: "Over the attested session, on a UNIX socket. The peer is OTP's TLS distribution, on \
            loopback TCP.",
    measure,
};

pub fn measure(rig: &Rig) {
    rig.table("a function that returns its argument");
    let mut inside = rig.enclave("callee", &[]);

    let (_callee, mut caller, port) = Outside::pair_over_tls(rig);

    let calls = rig.amount(500);
    let times = in_turns(
        rig.rounds(41),
        || inside.round_trip(calls),
        || caller.time("bench_dist:calls", &[calls, port.into()]) / calls as f64,
    );
    rig.record("a warm call", "`erpc:call` over TLS", &times, Unit::Seconds, Target::Ratio(1.0));
}
