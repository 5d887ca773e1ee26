//! A stand-in on loopback, in front of one server.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

/// Gives the stand-in's address. `opening` deals with the start of each connection, and gives the
/// first bytes for the server, or `None` to hang up. The rest passes unchanged.
pub fn in_front_of(
    server: String,
    opening: impl Fn(&TcpStream) -> Option<Vec<u8>> + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Some(first) = opening(&client) else { continue };
            let mut server = TcpStream::connect(&server).unwrap();
            server.write_all(&first).unwrap();
            let ends = Arc::new([client, server]);
            for (from, to) in [(0, 1), (1, 0)] {
                let ends = ends.clone();
                thread::spawn(move || {
                    let _ = io::copy(&mut &ends[from], &mut &ends[to]);
                    ends[to].shutdown(Shutdown::Write)
                });
            }
        }
    });
    address
}
