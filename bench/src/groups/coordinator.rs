//! What a coordinator costs an enclave, and how many enclaves one coordinator serves.

mod fleet;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use donjon_protocol::keys::{KeyType, Scheme};
use donjon_session::Session;
use donjon_tests::CoordinatorHost;

use super::Group;
use super::data::{Enclave, compile};
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::{in_turns, seconds, with_fresh_processes};

pub const GROUP: Group = Group {
    name: "coordinator",
    title: "A coordinator",
    about: "It runs on the same machine and disk as the enclaves, and is reached over loopback. A plain \
            sync is a write of 4 KB and an `fsync` on the host's own file system. The simulated \
            enclaves are threads of the benchmark, which attest and record as real ones do, and share \
            the cores with the coordinator.",
    measure,
};

/// The ratio that counts as no slower.
const AS_FAST: f64 = 1.03;

fn measure(rig: &Rig) {
    let coordinator = CoordinatorHost::of(&[&rig.machine]);
    let enrolled = ["--coordinator", &coordinator.name()];
    writes(rig, &enrolled);
    unchanging(rig, &enrolled);
    fleet::measure(rig);
}

fn writes(rig: &Rig, enrolled: &[&str]) {
    compile(rig);
    rig.table("writes of 4 KB, each synced");
    let (ours, alone) =
        (Enclave::with(rig, "enrolled", enrolled), Enclave::with(rig, "alone", &[]));
    let (count, rounds) = (rig.amount(200), rig.rounds(15));
    let synced = |enclave: &Enclave| enclave.work("synced-write", count, 1) / count as f64;
    let outside = |work: &str, count: i64| {
        let mut program = Command::new(rig.machine.path("disk"));
        program.current_dir(rig.machine.path("")).args([work, &count.to_string(), "1"]);
        run(&mut program).trim().parse::<f64>().unwrap() / count as f64
    };
    let _files = (ours.work("write", 1, 1), alone.work("write", 1, 1), outside("write", 1));

    let times = in_turns(
        rounds,
        || synced(&ours),
        || 2.0 * outside("synced-write", count) + round_trip(count),
    );
    rig.record(
        "one writer",
        "two plain syncs and a round trip",
        &times,
        Unit::Seconds,
        Target::Ratio(1.2),
    );
    let times = in_turns(rounds, || synced(&ours), || synced(&alone));
    rig.record("one writer", "no coordinator", &times, Unit::Seconds, Target::None);
    let sixteen = |enclave: &Enclave| enclave.work("writers", count, 1) / (16 * count) as f64;
    let times = in_turns(rounds, || sixteen(&ours), || sixteen(&alone));
    rig.record(
        "sixteen writers, each write",
        "no coordinator",
        &times,
        Unit::Seconds,
        Target::Ratio(2.0),
    );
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

fn unchanging(rig: &Rig, enrolled: &[&str]) {
    rig.table("requests that change nothing");
    rig.machine.file("echo.lua", "return { echo = function(it) return it end }");
    let start = |name: &str, options: &[&str]| {
        ["lua", "keys"].map(|kind| {
            let name = format!("{name}-{kind}");
            rig.machine.donjon(&["rm", &name, "--force"]);
            rig.launch("start", &[&[kind, "--name", &name], options].concat());
            (kind == "lua").then(|| rig.machine.donjon(&["deploy", &name, "echo.lua"]).ok());
            let mut session = rig.session(&name, true);
            (kind == "keys").then(|| session.generate_key("web", KeyType::P256).unwrap());
            session
        })
    };
    let count = rig.amount(2000);
    let call = |it: &mut Session| drop(it.call("echo", vec![1.into()], false).unwrap());
    let sign = |it: &mut Session| drop(it.sign("web", Scheme::Ecdsa, &[1; 32]).unwrap());
    let requests: [&dyn Fn(&mut Session); 2] = [&call, &sign];
    let times = with_fresh_processes(
        rig.rounds(21),
        || start("with", enrolled),
        || start("without", &[]),
        |ours, theirs| {
            let compared =
                ours.iter_mut().zip(theirs).zip(requests).map(|((ours, theirs), request)| {
                    let time = |session: &mut Session| {
                        seconds(|| (0..count).for_each(|_| request(session))) / count as f64
                    };
                    in_turns(rig.rounds(4), || time(ours), || time(theirs))
                });
            compared.collect()
        },
    );
    for (what, times) in ["a call of a Lua function", "a signature with P-256"].iter().zip(&times) {
        rig.record(what, "no coordinator", times, Unit::Seconds, Target::Ratio(AS_FAST));
    }
}
