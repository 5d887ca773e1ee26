//! A warm call over the attested session, and one over OTP's TLS distribution.

use donjon_tests::Platform;

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::{in_turns, with_fresh_processes};

pub const GROUP: Group = Group {
    name: "call",
    title: "Calling a release",
    about: "Over the attested session, on a UNIX socket. The peer is OTP's TLS distribution, on \
            loopback TCP.",
    measure,
};

pub fn measure(rig: &Rig) {
    rig.table("a function that returns its argument");
    let calls = rig.amount(500);
    let times = with_fresh_processes(
        rig.rounds(if rig.platform == Platform::Process { 15 } else { 5 }),
        || rig.fresh_enclave("callee", &[]),
        || Outside::pair_over_tls(rig),
        |inside, (_callee, caller, port)| {
            vec![in_turns(
                rig.rounds(6),
                || inside.round_trip(calls),
                || caller.time("bench_dist:calls", &[calls, (*port).into()]) / calls as f64,
            )]
        },
    );
    rig.record("a warm call", "`erpc:call` over TLS", &times[0], Unit::Seconds, Target::Ratio(0.5));
}
