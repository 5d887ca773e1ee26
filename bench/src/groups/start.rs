//! From the command to its exit, attestation included. The warm-up caches the runtime.

use donjon_tests::Platform;

use crate::figure::{Unit, in_turns, print, seconds};
use crate::rig::{Rig, run};

pub fn measure(rig: &Rig) {
    rig.heading("start: a hello-world .beam");
    let flags = "-noshell -pa . -run bench_hello main unused -s erlang halt";
    let times = in_turns(
        rig.rounds(if rig.platform == Platform::Process { 25 } else { 7 }),
        || seconds(|| assert_eq!(rig.launch("run", &["bench_hello.beam"]), "hello")),
        || seconds(|| assert_eq!(run(rig.program("erl").args(flags.split(' '))), "hello")),
    );
    print("donjon run", "erl -noshell", &times, Unit::Seconds, rig.target(1.25));
}
