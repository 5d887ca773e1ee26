//! Enclaves called from a BEAM outside: by the NIF, by a node, and for a signature.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use donjon_protocol::crypto::Nonce;
use donjon_tests::{DEBIAN_OTP, Daemon, built, checkout, eventually, free_port};

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::process::{Process, run};
use crate::rig::Rig;
use crate::samples::in_turns;
use crate::socket_peer::socket_round_trip;

pub const GROUP: Group = Group {
    name: "erlang",
    title: "Calling from Erlang",
    about: "A call by NIF is two TLS records over the ring, beside a UNIX socket's round trip \
            between two threads. A call by node passes through three processes, and the plain C \
            node's through two. Ours spins for the next call, which helps only while each of \
            the three has a core. With fewer, it can take twice as long as the C node.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("from a BEAM outside");
    build(rig);
    rig.launch("start", &["native", "--name", "tally"]);
    rig.machine.donjon(&["deploy", "tally", "tally.so"]).ok();
    let (epmd, cookie) = (Epmd::start(), Nonce::random().to_string());
    let flags = format!(
        "-pa donjon/ebin -sname caller@localhost -setcookie {cookie} -start_epmd false \
         -dist_listen false -epmd_port {} -env DONJON_HOME home",
        epmd.port
    );
    let caller =
        std::cell::RefCell::new(Outside::start(rig, &flags.split(' ').collect::<Vec<_>>()));
    let each = |function: &str, count: i64| {
        caller.borrow_mut().time(&format!("bench_caller:{function}"), &[count]) / count as f64
    };

    let (calls, trips) = (rig.amount(20_000), rig.amount(3000));
    let times = in_turns(rig.rounds(31), || each("nif", calls), || socket_round_trip(trips));
    rig.record("empty call, by NIF", "UNIX socket", &times, Unit::Seconds, Target::Ratio(0.25));

    let node_arguments = ["node", "tally", "--sname", "enclave@localhost", "--cookie", &cookie];
    let mut cnode = rig.program(&rig.machine.path("cnode"));
    cnode.arg(&cookie);
    let _nodes = [("by_node", rig.machine.command(&node_arguments)), ("cnode", cnode)].map(
        |(name, mut node)| {
            node.env("ERL_EPMD_PORT", epmd.port.to_string());
            Daemon::start(node, rig.machine.path(&format!("{name}.log")))
        },
    );
    let calls = rig.amount(2000);
    let times = in_turns(rig.rounds(31), || each("by_node", calls), || each("cnode", calls));
    rig.record("counting, by node", "plain C node", &times, Unit::Seconds, Target::Ratio(1.1));

    caller.borrow_mut().call("bench_caller:write_key", &[]);
    rig.launch("start", &["keys", "--name", "keys"]);
    rig.machine.donjon(&["key", "import", "rsa", "rsa.pem"]).ok();
    let count = rig.amount(20);
    let times =
        in_turns(rig.rounds(21), || each("sign_inside", count), || each("sign_here", count));
    rig.record("RSA-4096 signature", "`crypto:sign`", &times, Unit::Seconds, Target::Ratio(1.03));
}

fn build(rig: &Rig) {
    let source = |name: &str| checkout().join("bench/erlang").join(name);
    let mut application = Command::new(checkout().join("scripts/build-erlang"));
    run(application.arg(rig.machine.path("donjon")).env("DONJON_NIF", built("libdonjon_nif.so")));
    run(rig.program("erlc").arg(source("bench_caller.erl")));
    let mut module = rig.program("cc");
    module
        .args(["-O2", "-shared", "-fPIC", "-o", "tally.so", "-I"])
        .arg(checkout().join("include"));
    run(module.arg(source("tally.c")));
    let (headers, libraries) =
        (format!("-I{DEBIAN_OTP}/usr/include"), format!("-L{DEBIAN_OTP}/usr/lib"));
    let mut cnode = rig.program("cc");
    cnode.args(["-O2", "-o", "cnode", &headers]).arg(source("cnode.c"));
    run(cnode.args([&libraries, "-lei", "-pthread"]));
}

struct Epmd {
    _process: Process,
    port: u16,
}

impl Epmd {
    fn start() -> Self {
        let (port, mut epmd) = (free_port(), Command::new("epmd"));
        epmd.args(["-address", "127.0.0.1", "-port", &port.to_string()]);
        let process = Process::start(epmd.stderr(Stdio::null()));
        eventually("epmd listens", || TcpStream::connect(("127.0.0.1", port)).ok());
        Self { _process: process, port }
    }
}
