//! The tls image beside nginx's stream module, and Apache behind it beside Apache with mod_ssl.
//!
//! A figure is the CPU time of the terminator alone, so it tells what one core of it can do, however
//! few cores are left for the client and the back end.

pub(super) mod client;
mod servers;

use client::Client;
use servers::Server;

use crate::figure::{Samples, Target, Unit, in_turns, print};
use crate::rig::{Rig, run};

/// Labels, and how `openssl req` makes each.
const KEYS: [(&str, &str); 2] =
    [("P-256", "-newkey ec -pkeyopt ec_paramgen_curve:P-256"), ("RSA-2048", "-newkey rsa:2048")];
const PEER: &str = "nginx stream";
const BULK: usize = 32 << 20;
const IDLE_BUDGET: f64 = 30_000.0;

pub fn measure(rig: &Rig) {
    rig.heading("tls: the terminator's CPU time, with TLS 1.3, X25519 and AES-128-GCM");
    rig.machine.file("small", [b'x'; 1024]);
    rig.machine.file("bulk", vec![b'x'; BULK]);
    for (key, making) in KEYS {
        let request = format!(
            "req -x509 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost \
             -addext basicConstraints=CA:FALSE {making} -keyout {key}.key -out {key}.crt"
        );
        run(rig.program("openssl").args(request.split(' ')));
    }
    let backend = Server::nginx_backend(rig);
    for (key, _) in KEYS {
        let ours = Server::enclave(rig, key, backend.port);
        let peer = Server::nginx_stream(rig, key, backend.port);
        let sides = Sides { rig, ours: &[&ours], peer: &peer, name: PEER };
        let (full, resuming) = (Client::new(rig, key, false), Client::new(rig, key, true));
        let title = format!("full handshake, {key}");
        if key != KEYS[0].0 {
            sides.compare(&title, 200, rig.target(1.0), |port, n| full.visits(port, n));
            continue;
        }
        // First, while neither has freed memory to use again.
        idle_memory(rig, &full, [&ours, &peer]);
        sides.compare(&title, 600, rig.target(1.0 / 1.3), |port, n| full.visits(port, n));
        let target = rig.target(1.0 / 1.3);
        sides.compare("resumed handshake", 600, target, |port, n| resuming.visits(port, n));
        let target = rig.target(1.0);
        sides.compare("1K request, kept alive", 8000, target, |port, n| full.requests(port, n));
        sides.compare("32 MB download", 8, target, |port, n| full.downloads(port, n));
        sides.compare("32 MB upload", 8, target, |port, n| full.uploads(port, n, BULK));
    }
    behind_apache(rig);
}

/// Here the time of both the enclave and Apache counts.
fn behind_apache(rig: &Rig) {
    let plain = Server::apache(rig, None);
    for (key, _) in KEYS {
        let (ours, peer) = (Server::enclave(rig, key, plain.port), Server::apache(rig, Some(key)));
        let sides = Sides { rig, ours: &[&ours, &plain], peer: &peer, name: "mod_ssl" };
        let client = Client::new(rig, key, false);
        let title = format!("with Apache, {key} visit");
        sides.compare(&title, 200, Target::None, |port, n| client.visits(port, n));
        if key == KEYS[0].0 {
            let title = "with Apache, kept alive";
            sides.compare(title, 4000, Target::None, |port, n| client.requests(port, n));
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
            let spent = || servers.iter().map(|server| server.cpu_seconds()).sum::<f64>();
            let before = spent();
            load(servers[0].port, amount);
            (spent() - before) / amount as f64
        };
        let samples = in_turns(self.rig.rounds(7), || cost(self.ours), || cost(&[self.peer]));
        print(what, self.name, &samples, Unit::Seconds, target);
    }
}

/// Each connection has carried a request.
fn idle_memory(rig: &Rig, client: &Client, servers: [&Server; 2]) {
    let count = rig.amount(900) as usize;
    let thousand = servers.map(|server| {
        client.visits(server.port, 20);
        let before = server.resident_bytes();
        let _open = client.idle(server.port, count);
        Samples(vec![(server.resident_bytes() - before) * 1000.0 / count as f64])
    });
    print("1,000 idle connections", PEER, &thousand, Unit::Bytes, Target::None);
    let budget = [thousand[0].clone(), Samples(vec![IDLE_BUDGET * 1000.0])];
    print("1,000 idle connections", "30 KB each", &budget, Unit::Bytes, rig.target(1.0));
}
