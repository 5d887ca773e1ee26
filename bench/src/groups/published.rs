//! HTTP to a server in an enclave, through a published port, and to the same server outside.

use std::io::{Read, Write};
use std::net::TcpStream;

use donjon_tests::free_port;

use super::Group;
use crate::comparison::{Side, compare};
use crate::figure::{Target, Unit};
use crate::node::{Node, Outside};
use crate::rig::Rig;
use crate::samples::seconds;

const CLIENTS: i64 = 8;
const SERVERS: [&str; 2] = ["inets", "bare"];
/// The server, the load's name, each client's requests, and whether it keeps its connection.
type Load = (usize, &'static str, i64, bool);
const LOADS: [Load; 3] =
    [(0, "kept alive", 500, true), (0, "new connection", 100, false), (1, "kept alive", 500, true)];

pub const GROUP: Group = Group {
    name: "published",
    title: "HTTP through a published port",
    about: "Eight clients share the machine's cores with the server. `inets` is OTP's own server. \
            `bare` does as little as a server can, so the path to it counts for most. \
            Each request passes the relay, whose cost is the kernel's for one more hop of TCP. In \
            a profile of `bare`, the relay has a third of the busy time, and its own code a fiftieth of that.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("time for each request");
    let inside = |_| {
        let ports = SERVERS.map(|_| free_port());
        let published = format!("{},{}", ports[0], ports[1]);
        serving(rig.enclave("web", &["--allow-listen", &published]), ports)
    };
    let outside = |_| serving(Outside::start(rig, &[]), SERVERS.map(|_| free_port()));
    let each = |ports: &[u16; 2], &(server, _, requests, is_kept_alive): &Load| {
        load(ports[server], rig.amount(requests), is_kept_alive)
    };
    let times = compare(
        rig.plan(9, 4),
        &LOADS,
        &Side::new(inside, |(_, ports), load| each(ports, load)),
        &Side::new(outside, |(_, ports), load| each(ports, load)),
    );
    for ((server, how, ..), times) in LOADS.into_iter().zip(times) {
        let what = format!("`{}`, {how}", SERVERS[server]);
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
