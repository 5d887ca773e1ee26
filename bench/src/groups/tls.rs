//! The tls image beside nginx's stream module, and Apache behind it beside Apache with mod_ssl.

use super::Group;
use crate::figure::{Target, Unit};
use crate::process::cpu_seconds;
use crate::rig::Rig;
use crate::samples::{Samples, in_turns};
use crate::web::{self, Client, KeySource, Server};

const PEER: &str = "nginx stream";
const BULK: usize = 32 << 20;
/// Apache runs as one lasting process with threads, so that all its CPU time can be read. It gives
/// one ticket for each handshake, as a tls enclave does.
const APACHE: &str = "ServerLimit 1\nStartServers 1\nThreadsPerChild 32\nMaxRequestWorkers 32
SSLOpenSSLConfCmd NumTickets 1";

pub const GROUP: Group = Group {
    name: "tls",
    title: "The tls image",
    about: "Both sides use TLS 1.3, X25519 and AES-128-GCM. CPU time tells what one core can do, \
            however few are left for the client and the back end.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("the terminator's CPU time");
    let keys = web::prepare(rig);
    rig.machine.file("bulk", vec![b'x'; BULK]);
    let backend = Server::nginx(rig, None);
    for key in keys {
        let ours = Server::enclave(rig, key, backend.port);
        let peer = Server::nginx_stream(rig, key, backend.port);
        let sides = Sides { rig, ours: &[&ours], peer: &peer, name: PEER };
        let (full, resuming) = (Client::new(rig, key, false), Client::new(rig, key, true));
        let title = format!("full handshake, {key}");
        if key != keys[0] {
            sides.compare(&title, 200, Target::Ratio(1.0), |port, n| full.visits(port, n));
            continue;
        }
        // Memory is measured first, while neither side has freed memory that it could reuse.
        idle_memory(rig, &full, [&ours, &peer]);
        sides.compare(&title, 600, Target::Ratio(1.0 / 1.3), |port, n| full.visits(port, n));
        let target = Target::Ratio(1.0 / 1.3);
        sides.compare("resumed handshake", 600, target, |port, n| resuming.visits(port, n));
        let target = Target::Ratio(1.0);
        sides.compare("1K request, kept alive", 8000, target, |port, n| full.requests(port, n));
        sides.compare("32 MB download", 8, target, |port, n| full.downloads(port, n));
        sides.compare("32 MB upload", 8, target, |port, n| full.uploads(port, n, BULK));
    }
    behind_apache(rig, keys);
}

fn behind_apache(rig: &Rig, keys: [&str; 2]) {
    rig.table("with Apache behind it, the CPU time of both");
    let plain = Server::apache(rig, None, APACHE);
    for key in keys {
        let (ours, peer) = (
            Server::enclave(rig, key, plain.port),
            Server::apache(rig, Some((key, KeySource::File)), APACHE),
        );
        let sides = Sides { rig, ours: &[&ours, &plain], peer: &peer, name: "mod_ssl" };
        let client = Client::new(rig, key, false);
        let title = format!("a visit, {key}");
        sides.compare(&title, 200, Target::None, |port, n| client.visits(port, n));
        if key == keys[0] {
            sides.compare("1K request, kept alive", 4000, Target::None, |port, n| {
                client.requests(port, n)
            });
        }
    }
}

struct Sides<'a> {
    rig: &'a Rig,
    /// The first is the one that clients connect to.
    ours: &'a [&'a Server<'a>],
    peer: &'a Server<'a>,
    name: &'a str,
}

impl Sides<'_> {
    fn compare(&self, what: &str, amount: i64, target: Target, load: impl Fn(u16, usize)) {
        let amount = self.rig.amount(amount) as usize;
        let cost = |servers: &[&Server]| {
            let spent = || servers.iter().map(|server| cpu_seconds(server.pid)).sum::<f64>();
            let before = spent();
            load(servers[0].port, amount);
            (spent() - before) / amount as f64
        };
        let samples = in_turns(self.rig.rounds(7), || cost(self.ours), || cost(&[self.peer]));
        self.rig.record(what, self.name, &samples, Unit::Seconds, target);
    }
}

/// Each connection has carried a request.
fn idle_memory(rig: &Rig, client: &Client, servers: [&Server; 2]) {
    let count = rig.amount(900) as usize;
    let each = servers.map(|server| {
        client.visits(server.port, 20);
        let before = server.resident_bytes();
        let _open = client.idle(server.port, count);
        Samples(vec![(server.resident_bytes() - before) / count as f64])
    });
    rig.record(
        "memory of an idle connection",
        PEER,
        &each,
        Unit::Bytes,
        Target::AtMost(30.0 * 1024.0),
    );
}
