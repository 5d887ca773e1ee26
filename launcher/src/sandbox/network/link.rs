//! What the relay asks of the launcher's process, over a socket of their own.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Weak;

use donjon_protocol::identity::Limits;
use donjon_protocol::network::Transport;
use minicbor::{Decode, Encode};
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};

use super::sockets;
use crate::HostServices;
use crate::sandbox::message_socket::MessageSocket;

/// The kernel lowers it to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 65535;

/// A port that is open inside, or is to be opened on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Bind {
    #[n(0)]
    pub transport: Transport,
    #[n(1)]
    pub address: SocketAddr,
    /// Whether the wildcard address of IPv6 takes IPv4 too.
    #[n(2)]
    pub is_dual_stack: bool,
}

#[derive(Encode, Decode)]
enum RelayRequest {
    /// The answer is zero and the socket, or the number of an error.
    #[n(0)]
    Bind(#[n(0)] Bind),
    #[n(1)]
    Log(#[n(0)] String),
    /// It is answered once the core has taken note.
    #[n(2)]
    Contact,
}

/// The relay's end.
pub struct LauncherClient(pub MessageSocket);

impl LauncherClient {
    /// The launcher binds the port, since only its process may have the right to low ports.
    pub fn bind(&self, request: Bind) -> Result<OwnedFd> {
        let answer = self.0.send(&RelayRequest::Bind(request), &[]).and_then(|()| self.0.receive());
        match answer.map_err(|_| Errno::NETDOWN)? {
            (0, mut sockets) => sockets.pop().ok_or(Errno::MFILE),
            (error, _) => Err(Errno::from_raw_os_error(error)),
        }
    }

    pub fn announce_contact(&self) {
        let _ = self.0.send(&RelayRequest::Contact, &[]).and_then(|()| self.0.receive::<i32>());
    }

    pub fn log(&self, line: String) {
        let _ = self.0.send(&RelayRequest::Log(line), &[]);
    }
}

/// The launcher's end. It returns when the keeper has ended.
pub fn serve(
    link: OwnedFd,
    limits: &Limits,
    services: &Weak<dyn HostServices>,
    log: impl Fn(String),
    contact: impl Fn(),
) -> io::Result<()> {
    let link = MessageSocket(link);
    loop {
        match link.receive()?.0 {
            RelayRequest::Log(line) => log(line),
            RelayRequest::Contact => {
                contact();
                link.send(&0, &[])?;
            }
            RelayRequest::Bind(request) => match bind(limits, services, request) {
                Ok(socket) => link.send(&0, &[socket.as_fd()])?,
                Err(error) => link.send(&error.raw_os_error(), &[])?,
            },
        }
    }
}

/// A TCP socket comes back listening.
fn bind(limits: &Limits, services: &Weak<dyn HostServices>, request: Bind) -> Result<OwnedFd> {
    let Bind { transport, address, is_dual_stack } = request;
    if !limits.listen_rules().any(|rule| rule.contains(transport, address.port())) {
        return Err(Errno::ACCESS);
    }
    let socket = sockets::open(transport, address.ip())?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !is_dual_stack)?;
    }
    // For UDP, this would let two programs have one port.
    sockopt::set_socket_reuseaddr(&socket, transport == Transport::Tcp)?;
    let bound = services.upgrade().ok_or(Errno::NETDOWN)?.bind(socket.as_fd(), transport, address);
    bound.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    if transport == Transport::Tcp {
        // Accepted sockets inherit both.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockets::keep_alive(&socket)?;
        net::listen(&socket, BACKLOG)?;
    }
    Ok(socket)
}
