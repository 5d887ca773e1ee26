//! A loopback relay that counts what clients send, and can put another host behind one address.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE};

pub struct Tap {
    pub address: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    host: String,
    name: String,
    connections: Vec<JoinHandle<usize>>,
}

impl Tap {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                let (host, name) = (TcpStream::connect(&state.host).unwrap(), state.name.clone());
                state.connections.push(thread::spawn(move || relay(client, host, &name)));
            }
        });
        Self { address, state }
    }

    /// Whichever enclave a client asks for, it gets this one, as a dishonest host would have it.
    pub fn lead_to(&self, host: &str, name: &str) {
        let mut state = self.state.lock().unwrap();
        (state.host, state.name) = (host.into(), name.into());
    }

    /// How many bytes of TLS a command sent. A handshake's size is always the same.
    pub fn sent_by<T>(&self, command: impl FnOnce() -> T) -> usize {
        self.take_count();
        command();
        self.take_count()
    }

    fn take_count(&self) -> usize {
        let connections = std::mem::take(&mut self.state.lock().unwrap().connections);
        connections.into_iter().map(|it| it.join().unwrap()).sum()
    }
}

fn relay(mut client: TcpStream, mut host: TcpStream, name: &str) -> usize {
    let _: HostRequest = read_frame(&client, MAX_HOST_MESSAGE).unwrap();
    host.write_all(&frame(&HostRequest::Connect { owner: None, name: name.parse().unwrap() }))
        .unwrap();
    let (mut from, mut to) = (host.try_clone().unwrap(), client.try_clone().unwrap());
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Write)
    });
    let (mut sent, mut buffer) = (0, [0; 16 << 10]);
    while let Ok(length @ 1..) = client.read(&mut buffer) {
        sent += length;
        // Bytes count as sent even if the host no longer takes them.
        let _ = host.write_all(&buffer[..length]);
    }
    let _ = host.shutdown(Shutdown::Both);
    sent
}
