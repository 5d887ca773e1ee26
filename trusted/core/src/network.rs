//! The host's network, as far as the measured limits open it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use donjon_protocol::control::{Ask, Reply};
use rustix::io::Errno;

use crate::Enclave;

impl Enclave {
    /// The loopback port of the host's name server, if the enclave may connect anywhere.
    pub fn resolver(&self) -> Option<u16> {
        match self.host.ask(&Ask::Resolver) {
            Ok(Reply::Port(port)) => port,
            _ => None,
        }
    }

    /// Binds a socket to a port that was measured, and makes it listen.
    pub fn listen_on(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        self.platform.listen(&self.host, socket, address, backlog)
    }

    /// See [`donjon_platforms::Inside::connect`].
    pub fn connect(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        may_speak_first: bool,
    ) -> Result<(), Errno> {
        self.platform.connect(&self.host, socket, address, may_speak_first)
    }

    /// Connects to one of the host's sockets that was measured. The result does not block.
    pub fn dial(&self, path: &str) -> io::Result<OwnedFd> {
        self.platform.dial(&self.host, path)
    }
}
