//! How bytes, ends and failures pass between a client and its back end.

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use donjon_tests::{Platform, eventually, free_port, platform};

use crate::support::Front;
use crate::support::backend::{self, Backend};
use crate::support::peer::{self, rest};

/// Prime, so that a block that is lost or repeated shows.
const PERIOD: usize = 1_000_003;

fn pattern() -> Vec<u8> {
    (0..PERIOD as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

fn word(stream: &mut impl Read) -> String {
    let mut bytes = [0; 4];
    stream.read_exact(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn half_closes_and_resets_pass_through_as_they_are() {
    let backend = Backend::new();
    let front = Front::serving(backend.port, "");
    // The back end speaks first, as a mail server does.
    let pair = || {
        let (mut client, mut server) = (front.connect(), backend.accept());
        server.write_all(b"helo").unwrap();
        assert_eq!(word(&mut client), "helo");
        (client, server)
    };

    let (mut client, mut server) = pair();
    client.write_all(b"question").unwrap();
    client.conn.send_close_notify();
    client.flush().unwrap();
    assert_eq!(rest(&server), ("question".into(), None));
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(rest(client), ("answer".into(), None));

    let (mut client, server) = pair();
    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(&mut client), ("".into(), None));
    client.write_all(b"more").unwrap();
    client.sock.shutdown(Shutdown::Write).unwrap();
    assert_eq!(rest(server), ("more".into(), None));

    // Gramine cannot reset a socket. A client can still tell, for it gets no close_notify.
    let (to_client, to_server) = match platform() {
        Platform::Process => (Some(ConnectionReset), Some(ConnectionReset)),
        _ => (Some(UnexpectedEof), None),
    };
    let (mut client, mut server) = pair();
    server.write_all(b"part").unwrap();
    assert_eq!(word(&mut client), "part");
    backend::reset(server);
    assert_eq!(rest(client), ("".into(), to_client));

    let (client, server) = pair();
    backend::reset(client.sock);
    assert_eq!(rest(server), ("".into(), to_server));

    // A forged record must not look like an end.
    let (mut client, server) = pair();
    client.sock.write_all(&[&[23, 3, 3, 0, 32][..], &[7; 32]].concat()).unwrap();
    assert_eq!(rest(server), ("".into(), to_server));
    assert!(rest(client).1.is_some());

    eventually("all have gone", || (front.metric("open_connections") == 0).then_some(()));
    front.await_count("backend_failures_total", 1);
}

#[test]
fn a_back_end_that_is_down_fails_its_clients_until_it_is_back() {
    let port = free_port();
    let front = Front::serving(port, "");
    assert!(matches!(rest(front.connect()), (_, Some(ConnectionReset | UnexpectedEof))));
    front.await_log(&format!("127.0.0.1:{port} failed: Connection refused"));

    let listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    let client = front.connect();
    listener.accept().unwrap().0.write_all(b"back").unwrap();
    assert_eq!(rest(client), ("back".into(), None));
}

/// Its answer and its end may both be there by the time that the enclave looks at the socket.
#[test]
fn a_back_end_that_answers_and_closes_at_once_is_heard() {
    let backend = Backend::new();
    let front = Front::serving(backend.port, "");
    std::thread::spawn(move || (0..200).try_for_each(|_| backend.accept().write_all(b"bye")));
    for _ in 0..200 {
        assert_eq!(rest(front.connect()), ("bye".into(), None), "{}", front.log());
    }
}

fn peak_memory(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

fn send(mut to: impl Write, pattern: &[u8], range: std::ops::Range<usize>) -> usize {
    let mut position = range.start;
    while position < range.end {
        let block = &pattern[position % PERIOD..];
        match to.write(&block[..block.len().min(range.end - position)]) {
            Ok(length @ 1..) => position += length,
            Ok(0) => break,
            Err(error) if error.kind() == WouldBlock => break,
            Err(error) => panic!("{error}"),
        }
    }
    position
}

/// Gives how much came before a clean end.
fn receive(mut from: impl Read, pattern: &[u8]) -> usize {
    let (mut position, mut buffer) = (0, vec![0; PERIOD]);
    loop {
        let expected = &pattern[position % PERIOD..];
        let length = from.read(&mut buffer[..expected.len()]).unwrap();
        assert!(buffer[..length] == expected[..length], "the stream differs after {position}");
        position += length;
        if length == 0 {
            return position;
        }
    }
}

/// Each way, the reader at first reads nothing, until the sender has been held up.
fn transfer(size: usize) {
    let (backend, pattern) = (Backend::new(), pattern());
    let front = Front::serving(backend.port, "");
    let (mut client, server) = (front.connect(), backend.accept());
    let (pid, sockets) = (front.pid("web"), [&server, &client.sock.try_clone().unwrap()]);
    let before = peak_memory(pid);
    let impatient = |socket: &TcpStream, on: bool| {
        socket.set_write_timeout(on.then_some(Duration::from_millis(200))).unwrap();
    };

    impatient(sockets[0], true);
    let sent = send(&server, &pattern, 0..size);
    assert!(sent < size, "nothing held the back end up");
    impatient(sockets[0], false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            send(&server, &pattern, sent..size);
            server.shutdown(Shutdown::Write)
        });
        assert_eq!(receive(&mut client, &pattern), size);
    });

    impatient(sockets[1], true);
    let sent = send(&mut client, &pattern, 0..size);
    assert!(sent < size, "nothing held the client up");
    impatient(sockets[1], false);
    std::thread::scope(|scope| {
        scope.spawn(|| -> io::Result<()> {
            send(&mut client, &pattern, sent..size);
            client.conn.send_close_notify();
            client.flush()
        });
        assert_eq!(receive(&server, &pattern), size);
    });
    let grown = peak_memory(pid).saturating_sub(before);
    assert!(grown < 16 << 20, "it grew by {grown} bytes");
    front.await_count("sent_bytes_total", size as u64);
    front.await_count("received_bytes_total", size as u64);
}

#[test]
fn a_back_end_that_only_sends_learns_that_its_client_has_gone() {
    let backend = Backend::new();
    let front = Front::serving(backend.port, "");
    let (mut client, mut server) = (front.connect(), backend.accept());
    client.sock.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    // The stream would wait for an answer when it cannot write.
    while client.conn.write_tls(&mut client.sock).is_ok() {
        let _ = client.conn.writer().write(&[0; 16 << 10]).unwrap();
    }
    backend::reset(client.sock);
    eventually("it can send no more", || server.write_all(b"news").err());
}

#[test]
fn a_slow_reader_holds_the_sender_up_and_gets_every_byte() {
    transfer(160 << 20);
}

#[test]
#[ignore = "a soak test"]
fn soak_five_gigabytes_pass_each_way_in_bounded_memory() {
    transfer(5 << 30);
}

#[test]
fn many_streams_at_once_stay_apart() {
    let (front, pattern) = (Front::serving(backend::echo(), ""), pattern());
    std::thread::scope(|scope| {
        for index in 1..=24 {
            let (mut client, pattern) = (front.connect(), &pattern);
            scope.spawn(move || {
                for block in pattern[index..][..200_000].chunks(index * 1500) {
                    let mut echo = vec![0; block.len()];
                    client.write_all(block).and_then(|()| client.read_exact(&mut echo)).unwrap();
                    assert!(echo == block);
                }
                peer::ping(&mut client).unwrap();
            });
        }
    });
}
