//! Tells when a new container serves, so that visitors are not let in before that.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use donjon_protocol::deploy::Check;
use donjon_protocol::fault::Fault;
use donjon_protocol::network::Transport;

const POLL: Duration = Duration::from_millis(20);
/// A pause is this many times as long as the look before it took.
const PAUSE_PER_LOOK: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const CHECK_PATIENCE: Duration = Duration::from_secs(30);
/// The state of a listening socket, as `/proc/net/tcp` writes it.
const LISTENING: &str = "0A";

/// Waits for a listener on any of the published TCP ports, if there are such ports.
pub fn await_listener(patience: Duration) -> Result<(), Fault> {
    let published = donjon_workload::identity().limits.listen_rules();
    let published = Vec::from_iter(published.filter(|it| it.transport() == Transport::Tcp));
    let is_published = |port| published.iter().any(|it| it.contains(Transport::Tcp, port));
    let began = Instant::now();
    let mut looked = began;
    while !published.is_empty() && !listening_ports().any(is_published) {
        if began.elapsed() > patience {
            return Err(Fault::failed(
                "the container listens on no port of --allow-listen; change that option with \
                 `donjon upgrade`, or give the image a HEALTHCHECK",
            ));
        }
        // Each look walks the kernel's whole table of connections, which grows with its memory.
        sleep((looked.elapsed() * PAUSE_PER_LOOK).clamp(POLL, LONGEST_PAUSE));
        looked = Instant::now();
    }
    Ok(())
}

fn listening_ports() -> impl Iterator<Item = u16> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::File::open);
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).filter_map(|row| {
        let [_, address, _, LISTENING, ..] = Vec::from_iter(row.split_whitespace())[..] else {
            return None;
        };
        u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok()
    })
}

/// Asks again until the answer is good, or the time is up.
pub fn await_answer(check: &Check) -> Result<(), Fault> {
    let began = Instant::now();
    loop {
        let why = match status_of(check) {
            Ok(200..400) => return Ok(()),
            Ok(status) => format!("got the status {status}"),
            Err(error) => format!("got no answer on port {}: {error}", check.port),
        };
        if began.elapsed() > CHECK_PATIENCE {
            return Err(Fault::failed(format!("the request of --check {why}")));
        }
        sleep(10 * POLL);
    }
}

fn status_of(Check { is_tls, host, port, path }: &Check) -> io::Result<u16> {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, *port).into(), (Ipv6Addr::LOCALHOST, *port).into()];
    let socket = TcpStream::connect(&loopback[..])?;
    socket.set_read_timeout(Some(CHECK_PATIENCE / 3))?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    match is_tls {
        true => exchange(super::danger::connect(socket, host)?, &request),
        false => exchange(socket, &request),
    }
}

fn exchange(mut server: impl Read + Write, request: &str) -> io::Result<u16> {
    let mut start = [0; b"HTTP/1.1 200".len()];
    server.write_all(request.as_bytes()).and_then(|()| server.read_exact(&mut start))?;
    let status = start.strip_prefix(b"HTTP/1.").and_then(|it| str::from_utf8(&it[2..]).ok());
    status.and_then(|it| it.parse().ok()).ok_or(io::Error::other("the server does not speak HTTP"))
}
