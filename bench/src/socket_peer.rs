//! A UNIX socket's round trip, which is the yardstick for calls on one machine.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::seconds;

/// Where the peer's two threads run. Most of a round trip between two cores is the waking of each.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Free,
    OneCore,
}

pub fn record_beside_socket(rig: &Rig, what: &str, ours: &Side<Placement>, target: Target) {
    let trips = rig.amount(3000);
    // In a thread of its own, so that the benchmark is not left on one core.
    let peer = Side::one_shot(|_, &placement| {
        std::thread::spawn(move || round_trip(trips, placement)).join().unwrap()
    });
    let times = compare(rig.plan(9, 4), &[Placement::Free, Placement::OneCore], ours, &peer);
    rig.record(what, "UNIX socket", &times[0], Unit::Seconds, target);
    rig.record(what, "UNIX socket, on one core", &times[1], Unit::Seconds, Target::None);
}

/// The mean seconds of one byte each way, between two threads that block.
fn round_trip(trips: i64, placement: Placement) -> f64 {
    if placement == Placement::OneCore {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
    }
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let echo = std::thread::spawn(move || {
        while far.read_exact(&mut [0]).and_then(|()| far.write_all(&[0])).is_ok() {}
    });
    let trip = |_| near.write_all(&[0]).and_then(|()| near.read_exact(&mut [0])).unwrap();
    let time = seconds(|| (0..trips).for_each(trip));
    drop(near);
    echo.join().unwrap();
    time / trips as f64
}
