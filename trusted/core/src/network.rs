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

    /// See [`donjon_platforms::Platform::listen`].
    pub fn listen(&self, socket: BorrowedFd, backlog: i32) -> Option<io::Result<()>> {
        self.platform.listen(&self.host, socket, backlog)
    }

    /// Binds a socket to a port that was measured, and makes it listen.
    pub fn listen_on(
        &self,
        socket: BorrowedFd,
        address: SocketAddr,
        backlog: i32,
    ) -> io::Result<()> {
        self.platform.bind(&self.host, socket, address)?;
        self.listen(socket, backlog).unwrap_or_else(|| Ok(rustix::net::listen(socket, backlog)?))
    }

    /// A server does not let an enclave connect by itself, since it could not check the address.
    pub fn connect(&self, socket: BorrowedFd, address: SocketAddr) -> Result<(), Errno> {
        match rustix::net::connect(socket, &address) {
            Err(Errno::ACCESS) => (self.platform.connect(&self.host, socket, address))
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)),
            connected => connected,
        }
    }

    /// Connects to one of the host's sockets that was measured. The result does not block.
    pub fn dial(&self, path: &str) -> io::Result<OwnedFd> {
        self.platform.dial(&self.host, path)
    }
}
