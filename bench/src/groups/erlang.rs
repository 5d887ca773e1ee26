//! Enclaves called from a BEAM outside: by the NIF, and by a node.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use donjon_protocol::crypto::Nonce;
use donjon_tests::{DEBIAN_OTP, Daemon, built, checkout, eventually, free_port};

use super::Group;
use crate::comparison::{OURS, Side, Slot, compare};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::process::{Process, in_own_session, run};
use crate::rig::Rig;
use crate::socket_peer::record_beside_socket;

pub const GROUP: Group = Group {
    name: "erlang",
    title: "Calling from Erlang",
    about: "A call by NIF is two TLS records over the ring, beside a UNIX socket's round trip \
            between two threads. The ring's gain is that it spins on two cores and wakes neither, \
            so the second row shows the socket with no other core to wake. A call by node passes \
            through three processes, and the plain C node's through two. Ours spins there too, so \
            that ratio depends on how slowly the machine wakes a core, and can be on either side of 1.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("from a BEAM outside");
    build(rig);
    let by_nif =
        Side::new(|slot| Caller::start(rig, slot), |it, _| it.each("nif", rig.amount(20_000)));
    record_beside_socket(rig, "empty call, by NIF", &by_nif, Target::Ratio(0.25));

    let start = |slot| {
        let caller = Caller::start(rig, slot);
        (caller.start_node(rig, slot), caller, if slot == OURS { "by_node" } else { "cnode" })
    };
    let side =
        Side::new(start, |(_, caller, function), ()| caller.each(function, rig.amount(2000)));
    let times = compare(rig.plan(9, 5), &[()], &side, &side);
    rig.record("counting, by node", "plain C node", &times[0], Unit::Seconds, Target::Ratio(1.1));
}

/// A BEAM outside, with an epmd of its own.
struct Caller {
    beam: Outside,
    epmd: Epmd,
    cookie: String,
}

impl Caller {
    fn start(rig: &Rig, slot: Slot) -> Self {
        if slot == OURS {
            rig.start_afresh("native", "tally", &[]);
            rig.machine.donjon(&["deploy", "tally", "tally.so"]).ok();
        }
        let (epmd, cookie) = (Epmd::start(), Nonce::random().to_string());
        let flags = format!(
            "-pa donjon/ebin -sname caller@localhost -setcookie {cookie} -start_epmd false \
             -dist_listen false -epmd_port {} -env DONJON_HOME home",
            epmd.port
        );
        Self { beam: Outside::start(rig, &Vec::from_iter(flags.split(' '))), epmd, cookie }
    }

    fn start_node(&self, rig: &Rig, slot: Slot) -> Daemon {
        let mut node = match slot {
            OURS => {
                rig.machine.command(&["node", "tally", "--sname", "enclave@localhost", "--cookie"])
            }
            _ => rig.program(&rig.machine.path("cnode")),
        };
        in_own_session(&mut node)
            .arg(&self.cookie)
            .env("ERL_EPMD_PORT", self.epmd.port.to_string());
        Daemon::start(node, rig.machine.path(&format!("node{slot}.log")))
    }

    fn each(&mut self, function: &str, count: i64) -> f64 {
        self.beam.time(&format!("bench_caller:{function}"), &[count]) / count as f64
    }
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
