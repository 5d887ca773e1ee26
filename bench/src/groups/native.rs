//! Native libraries in an enclave, and the very same libraries behind a plain TCP server.

mod plain;
mod tls_peer;

use donjon_client::{Client, Options, Value};
use donjon_tests::checkout;

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::process::run;
use crate::rig::Rig;
use crate::samples::{Samples, in_turns, seconds};
use plain::Plain;
use tls_peer::TlsPeer;

const SLOWDOWN: f64 = 1.03;
const LARGEST: usize = 64 << 20;

pub const GROUP: Group = Group {
    name: "native",
    title: "Native libraries",
    about: "The peer is the very same library behind a plain TCP server, and the time within \
            that server's process. An enclave encrypts each file once more, and syncs it before \
            it answers even without `fsync`; so only the synced loop has a target.",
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
    rig.launch("start", &["native", "--name", "native"]);
    rig.machine.donjon(&["deploy", "native", "edges.so", "files.so", "length.so"]).ok();
    let folder = rig.machine.home().join("enclaves/native");
    let token = std::fs::read_to_string(folder.join("local.token")).unwrap();
    let socket = folder.join("socket").display().to_string();
    let enclave = &mut Options::with_token(&token).at(&socket).connect().unwrap();

    edges(rig, enclave);
    files(rig, enclave);
    sizes(rig, enclave);
}

fn edges(rig: &Rig, enclave: &mut Client) {
    rig.table("edge detection");
    run(rig.program(&rig.machine.path("picture")).arg("picture.png"));
    let picture = [Value::Bytes(std::fs::read(rig.machine.path("picture.png")).unwrap())];
    let plain = &mut Plain::serve(rig, "edges.so", "edges");
    compare(
        rig,
        rig.rounds(31),
        "a PNG of 1920x1080",
        enclave,
        plain,
        &picture,
        Target::Ratio(SLOWDOWN),
    );
}

fn files(rig: &Rig, enclave: &mut Client) {
    rig.table("a loop that encrypts, writes and reads back files");
    let plain = &mut Plain::serve(rig, "files.so", "cycle");
    // Without `fsync` the two differ: the enclave still syncs its files before it answers.
    for (synced, how, target) in
        [(true, "synced", Target::Ratio(SLOWDOWN)), (false, "no fsync", Target::None)]
    {
        for (size, shown, count) in [(4 << 10, "4 KB", 100), (1 << 20, "1 MB", 32)] {
            let count = rig.amount(count);
            let arguments = [size.into(), count.into(), Value::Bool(synced)];
            let what = format!("{count} x {shown}, {how}");
            compare(rig, rig.rounds(31), &what, enclave, plain, &arguments, target);
        }
    }
}

fn compare(
    rig: &Rig,
    rounds: usize,
    what: &str,
    enclave: &mut Client,
    plain: &mut Plain,
    arguments: &[Value],
    target: Target,
) {
    let (function, expected) = (plain.function, plain.call(arguments).0);
    let mut in_process = Samples::default();
    let inside = || seconds(|| assert!(enclave.call(function, arguments).unwrap() == expected));
    let outside = || {
        seconds(|| {
            let (result, own_time) = plain.call(arguments);
            assert!(result == expected);
            in_process.0.push(own_time);
        })
    };
    let times = in_turns(rounds, inside, outside);
    rig.record(what, "plain TCP", &times, Unit::Seconds, target);
    rig.record(
        "the same",
        "in process",
        &[times[0].clone(), in_process],
        Unit::Seconds,
        Target::None,
    );
}

/// Each side is given a buffer that it need not give back, and the other end gets it whole.
fn sizes(rig: &Rig, enclave: &mut Client) {
    rig.table("one argument of bytes, and a number back");
    let mut peer = TlsPeer::start();
    let mut at_4_mb = Samples::default();
    for (size, shown) in [
        (16, "16 B"),
        (1 << 10, "1 KB"),
        (64 << 10, "64 KB"),
        (4 << 20, "4 MB"),
        (LARGEST, "64 MB"),
    ] {
        let calls = rig.amount(((8 << 20) / size as i64).clamp(1, 500)) as usize;
        let each = |call: &mut dyn FnMut(Vec<u8>)| {
            let arguments = vec![vec![7; size]; calls];
            seconds(|| arguments.into_iter().for_each(call)) / calls as f64
        };
        let length = Value::from(size as i64);
        let times = in_turns(
            rig.rounds(15),
            || {
                each(&mut |it| {
                    assert_eq!(enclave.call("length", [Value::Bytes(it)]).unwrap(), length)
                })
            },
            || each(&mut |it| assert_eq!(peer.send(&it), size)),
        );
        let target = if size == LARGEST { Target::Ratio(1.0) } else { Target::None };
        rig.record(shown, "rustls, TCP", &times, Unit::Seconds, target);
        let [ours, _] = times;
        match size {
            LARGEST => {
                let times = [ours.map(|it| it / 64.0), at_4_mb.map(|it| it / 4.0)];
                rig.record(
                    "each MB of 64",
                    "each of 4",
                    &times,
                    Unit::Seconds,
                    Target::Ratio(STEADY),
                );
            }
            _ => at_4_mb = ours,
        }
    }
}
