//! What a coordinator costs an enclave, and how many enclaves one coordinator serves.

mod fleet;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use donjon_protocol::keys::{KeyType, Scheme};
use donjon_tests::CoordinatorHost;

use super::Group;
use super::data::{Enclave, Folder, compile};
use crate::comparison::{OURS, Side, Slot, compare};
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::seconds;

pub const GROUP: Group = Group {
    name: "coordinator",
    title: "A coordinator",
    about: "It runs on the same machine and disk as the enclaves, and is reached over loopback. A plain \
            sync is a write of 4 KB and an `fsync` on the host's own file system. One writer \
            waits for the data folder's sync and then for the coordinator's, with the cores idle for \
            two thirds of the time. The floor beside it pays nothing for FUSE or for sealing. The simulated \
            enclaves are threads of the benchmark, which attest and record as real ones do, and share \
            the cores with the coordinator.",
    measure,
};

/// The ratio that counts as no slower.
const AS_FAST: f64 = 1.03;

fn measure(rig: &Rig) {
    let coordinator = CoordinatorHost::of(&[&rig.machine]);
    let enrolled = ["--coordinator", &coordinator.name()];
    let options = |slot| if slot == OURS { &enrolled[..] } else { &[] };
    writes(rig, &options);
    unchanging(rig, &options);
    fleet::measure(rig);
}

/// The options with which each side's enclaves start.
type Options<'a> = dyn Fn(Slot) -> &'a [&'a str] + 'a;

fn writes(rig: &Rig, options: &Options) {
    compile(rig);
    rig.table("writes of 4 KB, each synced");
    let (count, plan) = (rig.amount(200), rig.plan(8, 4));
    let start = |slot| {
        let enclave = Enclave::start(rig, &format!("writer{slot}"), options(slot));
        enclave.work("write", 1, 1);
        enclave
    };
    let enclave = Side::new(start, |it, &(work, writers): &(&str, i64)| {
        it.work(work, count, 1) / (writers * count) as f64
    });
    let start = |_| {
        let folder = Folder::plain(rig);
        folder.work("write", 1, 1);
        folder
    };
    let floor = Side::new(start, |it, &(work, _): &(&str, i64)| {
        2.0 * it.work(work, count, 1) / count as f64 + round_trip(count)
    });

    let loads = [("synced-write", 1), ("writers", 16)];
    let (peer, times) =
        ("two plain syncs and a round trip", compare(plan, &loads[..1], &enclave, &floor));
    rig.record("one writer", peer, &times[0], Unit::Seconds, Target::Ratio(1.2));
    let rows = [("one writer", Target::None), ("sixteen writers, each write", Target::Ratio(2.0))];
    for ((what, target), times) in rows.into_iter().zip(compare(plan, &loads, &enclave, &enclave)) {
        rig.record(what, "no coordinator", &times, Unit::Seconds, target);
    }
}

fn round_trip(count: i64) -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut server, mut message) = (listener.accept().unwrap().0, [0; 200]);
    std::thread::spawn(move || {
        while server.read_exact(&mut message).and_then(|()| server.write_all(&message)).is_ok() {}
    });
    let exchange =
        |_| client.write_all(&message).and_then(|()| client.read_exact(&mut message)).unwrap();
    seconds(|| (0..count).for_each(exchange)) / count as f64
}

fn unchanging(rig: &Rig, options: &Options) {
    rig.table("a request that changes nothing");
    let start = |slot| {
        let name = format!("signer{slot}");
        rig.start_afresh("keys", &name, options(slot));
        let mut session = rig.session(&name, true);
        session.generate_key("web", KeyType::P256).unwrap();
        session
    };
    let side = Side::new(start, |session, count: &i64| {
        let sign = |_| drop(session.sign("web", Scheme::Ecdsa, &[1; 32]).unwrap());
        seconds(|| (0..*count).for_each(sign)) / *count as f64
    });
    let times = compare(rig.plan(15, 5), &[rig.amount(2000)], &side, &side);
    let what = "a signature with P-256";
    rig.record(what, "no coordinator", &times[0], Unit::Seconds, Target::Ratio(AS_FAST));
}
