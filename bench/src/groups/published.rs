//! HTTP to a server in an enclave, through a published port, and to the same server outside.

use std::io::{Read, Write};
use std::net::TcpStream;

use donjon_tests::free_port;

use super::Group;
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::{in_turns, seconds, with_fresh_processes};

const CLIENTS: i64 = 8;
const SERVERS: [&str; 2] = ["inets", "bare"];

pub const GROUP: Group = Group {
    name: "published",
    title: "HTTP through a published port",
    about: "Eight clients share the machine's cores with the server. `inets` is OTP's own server. \
            `bare` does as little as a server can, so the path to it counts for most. \
            Each request passes the relay, whose cost is the kernel's for one more hop of TCP.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("time for each request");
    let loads = [("kept alive", 500, true), ("new connection", 100, false)];
    let times = with_fresh_processes(
        rig.rounds(9),
        || {
            let ports = SERVERS.map(|_| free_port());
            let published = format!("{},{}", ports[0], ports[1]);
            serving(rig.fresh_enclave("web", &["--allow-listen", &published]), ports)
        },
        || serving(Outside::start(rig, &[]), SERVERS.map(|_| free_port())),
        |(_, inside), (_, outside)| {
            let pairs = (0..SERVERS.len()).flat_map(|server| loads.map(|load| (server, load)));
            let compare = |(server, (_, requests, is_kept_alive)): (usize, (&str, i64, bool))| {
                let each = |port| load(port, rig.amount(requests), is_kept_alive);
                in_turns(rig.rounds(5), || each(inside[server]), || each(outside[server]))
            };
            pairs.map(compare).collect()
        },
    );
    let names = SERVERS.iter().flat_map(|server| loads.map(|it| format!("`{server}`, {}", it.0)));
    for (what, times) in names.zip(times) {
        rig.record(&what, "outside", &times, Unit::Seconds, Target::Ratio(1.1));
    }
}

fn serving<N: Node>(mut node: N, ports: [u16; 2]) -> (N, [u16; 2]) {
    for (server, port) in SERVERS.iter().zip(ports) {
        node.call(&format!("bench_http:{server}"), &[port.into()]);
    }
    (node, ports)
}

/// The seconds for each request, where each client makes that many.
fn load(port: u16, requests: i64, is_kept_alive: bool) -> f64 {
    let (connections, on_each) = if is_kept_alive { (1, requests) } else { (requests, 1) };
    let client = || {
        for _ in 0..connections {
            let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
            (0..on_each).for_each(|_| request(&mut socket));
        }
    };
    let all = || std::thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client))));
    seconds(all) / (CLIENTS * requests) as f64
}

fn request(socket: &mut TcpStream) {
    socket.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let (mut response, mut length) = ([0; 1024], 0);
    while !response[..length].ends_with(b"\r\n\r\nhello\n") {
        let count = socket.read(&mut response[length..]).unwrap();
        assert!(count > 0, "the response is {}", String::from_utf8_lossy(&response[..length]));
        length += count;
    }
}
