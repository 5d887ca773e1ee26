//! Confirmed publishing to Debian's RabbitMQ, inside an enclave and outside.

use std::fs;
use std::process::Stdio;

use donjon_tests::{Networks, Outcome, checkout, eventually, release};

use super::Group;
use crate::figure::{Target, Unit};
use crate::process::{Process, run};
use crate::rig::Rig;
use crate::samples::{in_turns, with_fresh_processes};

const INSIDE_PORT: u16 = 5672;
const OUTSIDE_PORT: u16 = 5673;
/// The queue's type, how many messages may be unconfirmed, and how many are published.
const LOADS: [(&str, i64, i64); 4] =
    [("classic", 1, 200), ("classic", 100, 2000), ("quorum", 1, 200), ("quorum", 100, 2000)];

pub const GROUP: Group = Group {
    name: "rabbitmq",
    title: "RabbitMQ",
    about: "Persistent messages of 1 KB, until the broker has confirmed them. The client is pika, \
            and shares the machine's cores with the broker.",
    measure,
};

fn measure(rig: &Rig) {
    if !donjon_tests::is_root() {
        return println!("  not run, since it takes root to give the brokers a private network");
    }
    let tarball = release("rabbitmq");
    let networks = Networks::default();
    let _inside_network = networks.enter_host();
    rig.table("time for each message");
    let times = with_fresh_processes(
        rig.rounds(5),
        || {
            rig.start_afresh("rabbit", &["--allow-listen", &INSIDE_PORT.to_string()]);
            rig.machine.donjon(&["deploy", "rabbit", &tarball]).ok();
            await_broker(rig, INSIDE_PORT);
        },
        || start_outside(rig, &tarball),
        |(), _| {
            let compare = |(kind, window, count)| {
                let count = rig.amount(count);
                let each = |port| {
                    let seconds = publish(rig, port, kind, window, count).ok();
                    seconds.parse::<f64>().unwrap() / count as f64
                };
                in_turns(rig.rounds(3), || each(INSIDE_PORT), || each(OUTSIDE_PORT))
            };
            LOADS.map(compare).into()
        },
    );
    for ((kind, window, _), times) in LOADS.iter().zip(times) {
        let what = format!("{kind} queue, {window} unconfirmed");
        rig.record(&what, "outside", &times, Unit::Seconds, Target::Ratio(1.25));
    }
}

fn start_outside(rig: &Rig, tarball: &str) -> (Process, tempfile::TempDir) {
    let folder = tempfile::tempdir_in(rig.machine.path("")).unwrap();
    run(rig.program("tar").args(["-xzf", tarball, "-C"]).arg(folder.path()));
    fs::write(folder.path().join("rabbitmq.conf"), format!("listeners.tcp.1 = {OUTSIDE_PORT}\n"))
        .unwrap();
    // In a PID namespace, so that epmd ends with the broker.
    let mut script = rig.program("unshare");
    script.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
    script.arg(folder.path().join("bin/rabbitmq")).arg("foreground").stdout(Stdio::null());
    script.env("HOME", folder.path()).env("RABBITMQ_CONFIG_FILE", "rabbitmq.conf");
    let broker = Process::start(&mut script);
    await_broker(rig, OUTSIDE_PORT);
    (broker, folder)
}

fn await_broker(rig: &Rig, port: u16) {
    eventually("the broker serves", || {
        let is_listening = std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
        (is_listening && !publish(rig, port, "classic", 1, 1).stdout.is_empty()).then_some(())
    });
}

fn publish(rig: &Rig, port: u16, kind: &str, window: i64, count: i64) -> Outcome {
    // Debian's Python has pika, and another on PATH may not.
    let mut python = rig.program("/usr/bin/python3");
    python.arg(checkout().join("bench/python/publish.py"));
    python.args([port.to_string(), kind.into(), window.to_string(), count.to_string()]);
    Outcome::of(&mut python, b"")
}
