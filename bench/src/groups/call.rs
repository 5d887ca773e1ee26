//! A warm call over the attested session, and one over OTP's TLS distribution.

use donjon_protocol::crypto::Nonce;
use donjon_tests::free_port;

use crate::figure::{Unit, in_turns, print};
use crate::node::{Node, Outside};
use crate::rig::{Rig, run};

pub fn measure(rig: &Rig) {
    rig.heading("call: a warm call that returns its argument");
    let mut inside = rig.enclave("callee", &[]);

    run(rig.program("erl").args("-noshell -s bench_dist write_options -s erlang halt".split(' ')));
    let (cookie, port) = (Nonce::random(), free_port());
    let distributed = |port: u16| {
        let flags = format!(
            "-name n{port}@127.0.0.1 -setcookie {cookie} -start_epmd false -epmd_module bench_dist \
             -proto_dist inet_tls -ssl_dist_optfile tls.options \
             -kernel inet_dist_use_interface {{127,0,0,1}}"
        );
        Outside::start(rig, &flags.split(' ').collect::<Vec<_>>())
    };
    let (_callee, mut caller) = (distributed(port), distributed(free_port()));

    let calls = rig.amount(500);
    let times = in_turns(
        rig.rounds(41),
        || inside.round_trip(calls),
        || caller.time("bench_dist:calls", &[calls, port.into()]) / calls as f64,
    );
    print("Session::call", "erpc over TLS", &times, Unit::Seconds, rig.target(1.0));
}
