//! A warm call over the attested session, and one over OTP's TLS distribution.

use crate::figure::{Unit, in_turns, print};
use crate::node::{Node, Outside};
use crate::rig::Rig;

pub fn measure(rig: &Rig) {
    rig.heading("call: a warm call that returns its argument");
    let mut inside = rig.enclave("callee", &[]);

    let (_callee, mut caller, port) = Outside::pair_over_tls(rig);

    let calls = rig.amount(500);
    let times = in_turns(
        rig.rounds(41),
        || inside.round_trip(calls),
        || caller.time("bench_dist:calls", &[calls, port.into()]) / calls as f64,
    );
    print("Session::call", "erpc over TLS", &times, Unit::Seconds, rig.target(1.0));
}
