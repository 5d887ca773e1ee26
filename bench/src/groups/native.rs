//! Native libraries in an enclave, and the very same libraries behind a plain TCP server.

mod plain;
mod tls_peer;

use donjon_client::{Client, Options, Value};
use donjon_tests::checkout;

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::seconds;
use plain::Plain;
use tls_peer::TlsPeer;

const SLOWDOWN: f64 = 1.03;

pub const GROUP: Group = Group {
    name: "native",
    title: "Native libraries",
    about: "The peer is the very same library behind a plain TCP server. In the last table it is stock \
            rustls on loopback TCP, in a thread of the benchmark. The enclave is called over the ring, \
            which is where its gain on small arguments comes from. A synced file is written and read \
            back, which takes eight or nine requests of FUSE, and each wakes another thread. A large \
            one also takes two syncs in a row, of its data and then of the state that names it.",
    measure,
};

fn measure(rig: &Rig) {
    for (compiler, source, output, flags) in [
        ("c++", "examples/edges/edges.cpp", "edges.so", "-shared -fPIC -lpng"),
        ("cc", "examples/files/files.c", "files.so", "-shared -fPIC -lcrypto"),
        ("cc", "bench/native/length.c", "length.so", "-shared -fPIC"),
        ("cc", "bench/native/picture.c", "picture", "-lpng"),
        ("cc", "bench/native/plain.c", "plain", "-ldl"),
    ] {
        let mut command = rig.program(compiler);
        command.args(["-O2", "-o", output, "-I"]).arg(checkout().join("include"));
        run(command.arg(checkout().join(source)).args(flags.split(' ')));
    }

    rig.table("a library's function");
    run(rig.program(&rig.machine.path("picture")).arg("picture.png"));
    let picture = vec![Value::Bytes(std::fs::read(rig.machine.path("picture.png")).unwrap())];
    beside_plain(rig, "edges.so", "edges", &[("edges in a PNG of 1920x1080", picture)]);
    let files = |count, size: i64| vec![size.into(), rig.amount(count).into(), Value::Bool(true)];
    let calls = [
        ("100 files of 4 KB, each synced", files(100, 4 << 10)),
        ("32 files of 1 MB, each synced", files(32, 1 << 20)),
    ];
    beside_plain(rig, "files.so", "cycle", &calls);
    sizes(rig);
}

fn start(rig: &Rig, library: &str) -> Client {
    rig.start_afresh("native", "native", &[]);
    rig.machine.donjon(&["deploy", "native", library]).ok();
    let folder = rig.machine.home().join("enclaves/native");
    let token = std::fs::read_to_string(folder.join("local.token")).unwrap();
    let socket = folder.join("socket").display().to_string();
    Options::with_token(&token).at(&socket).connect().unwrap()
}

fn beside_plain(rig: &Rig, library: &str, function: &str, calls: &[(&str, Vec<Value>)]) {
    let serve = |_| Plain::serve(rig, library, function);
    let loads = Vec::from_iter(calls.iter().map(|(_, it)| (&it[..], serve(0).call(it))));
    let times = compare(
        rig.plan(7, 3),
        &loads,
        &Side::new(
            |_| start(rig, library),
            |it, (arguments, result): &(&[Value], Value)| {
                seconds(|| assert!(it.call(function, *arguments).unwrap() == *result))
            },
        ),
        &Side::new(serve, |it, (arguments, result): &(&[Value], Value)| {
            seconds(|| assert!(it.call(arguments) == *result))
        }),
    );
    for ((what, _), times) in calls.iter().zip(times) {
        rig.record(what, "plain TCP", &times, Unit::Seconds, Target::Ratio(SLOWDOWN));
    }
}

/// Each side is given a buffer that it need not give back, and the other end gets it whole.
fn sizes(rig: &Rig) {
    rig.table("one argument of bytes, and a number back");
    let each = |size: usize, call: &mut dyn FnMut(Vec<u8>)| {
        let calls = rig.amount(((8 << 20) / size as i64).clamp(1, 2000)) as usize;
        let arguments = vec![vec![7; size]; calls];
        seconds(|| arguments.into_iter().for_each(call)) / calls as f64
    };
    let ours = Side::new(
        |_| start(rig, "length.so"),
        |enclave, size: &usize| {
            let length = Value::from(*size as i64);
            each(*size, &mut |it| {
                assert_eq!(enclave.call("length", [Value::Bytes(it)]).unwrap(), length)
            })
        },
    );
    let peer = Side::new(
        |_| TlsPeer::start(),
        |peer, size: &usize| each(*size, &mut |it| assert_eq!(peer.send(&it), *size)),
    );
    let rows = [("16 B", Target::None), ("64 KB", Target::None), ("64 MB", Target::Ratio(1.0))];
    let times = compare(rig.plan(9, 4), &[16, 64 << 10, 64 << 20], &ours, &peer);
    for ((what, target), times) in rows.into_iter().zip(times) {
        rig.record(what, "rustls, TCP", &times, Unit::Seconds, target);
    }
}
