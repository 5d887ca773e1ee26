//! Carries a session's TLS records, for the enclave and for its callers.
//!
//! On one host a caller offers shared memory with the first bytes of its handshake. If the enclave
//! takes it, all that follows the handshake travels there. The socket then only wakes a peer that
//! sleeps, and tells when it has gone.

pub mod descriptor;
#[allow(unsafe_code)]
mod memory;
mod ring;
mod spin;
mod untrusted_fd;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::SendFlags;

pub use ring::{Offer, Ring};
pub use spin::Spinner;
pub use untrusted_fd::UntrustedFd;

/// One thread may receive while another sends.
pub struct Channel {
    /// Any stream socket.
    socket: TcpStream,
    ring: Option<Ring>,
}

impl Channel {
    pub fn new(socket: TcpStream, ring: Option<Ring>) -> Self {
        Self { socket, ring }
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub fn into_socket(self) -> TcpStream {
        self.socket
    }

    pub fn is_switchless(&self) -> bool {
        self.ring.is_some()
    }

    /// Gives 0 once the peer has gone, and `TimedOut` at the deadline.
    pub fn receive(&self, buffer: &mut [u8], deadline: Option<Instant>) -> io::Result<usize> {
        match &self.ring {
            Some(ring) => ring.receive(&self.socket, buffer, deadline),
            None => read(&self.socket, buffer, deadline),
        }
    }

    /// Sends as much as there is room for now.
    pub fn try_send(&self, bytes: &[u8]) -> usize {
        match &self.ring {
            Some(ring) => ring.try_send(&self.socket, bytes).unwrap_or(0),
            None => send_now(&self.socket, bytes),
        }
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        match &self.ring {
            Some(ring) => ring.send(&self.socket, bytes),
            None => (&self.socket).write_all(bytes),
        }
    }

    /// The peer can still read what was sent before.
    pub fn close(&self) {
        self.ring.iter().for_each(Ring::close);
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn send_now(socket: &TcpStream, bytes: &[u8]) -> usize {
    rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0)
}

fn read(mut socket: &TcpStream, buffer: &mut [u8], deadline: Option<Instant>) -> io::Result<usize> {
    loop {
        let ready = deadline.map_or(Ok(()), |it| wait_for(socket, PollFlags::IN, it));
        match ready.and_then(|()| socket.read(buffer)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

fn wait_for(socket: &TcpStream, events: PollFlags, deadline: Instant) -> io::Result<()> {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    match rustix::event::poll(&mut [PollFd::new(socket, events)], left.as_ref())? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}
