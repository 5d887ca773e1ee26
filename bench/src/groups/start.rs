//! From the command to its exit, attestation included. The warm-up caches the runtime.

use donjon_tests::Platform;

use super::Group;
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::{in_turns, seconds};

pub const GROUP: Group = Group {
    name: "start",
    title: "Running a program",
    about: "From the command to its exit, attestation included, once the runtime is cached.",
    measure,
};

pub fn measure(rig: &Rig) {
    rig.table("a hello-world .beam");
    let flags = "-noshell -pa . -run bench_hello main unused -s erlang halt";
    let times = in_turns(
        rig.rounds(if rig.platform == Platform::Process { 25 } else { 7 }),
        || seconds(|| assert_eq!(rig.launch("run", &["bench_hello.beam"]), "hello")),
        || seconds(|| assert_eq!(run(rig.program("erl").args(flags.split(' '))), "hello")),
    );
    rig.record("`donjon run`", "`erl -noshell`", &times, Unit::Seconds, Target::Ratio(1.25));
}
