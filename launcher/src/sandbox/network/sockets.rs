//! Addresses, and the sockets that the relay makes inside the sandbox.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use donjon_protocol::network::Transport;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::namespaces::{Namespaces, WireSide};

pub const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
pub const ANY_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
pub const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

pub fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { ANY_IPV4 } else { ANY_IPV6 }
}

/// IPv4 in its own form, as it is on the wire.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// Whether it is the workload's own address or the gateway's, which nothing outside can have.
pub fn is_on_wire(address: IpAddr) -> bool {
    WireSide::Workload.has(address) || WireSide::Gateway.has(address)
}

/// The source address of the workload's traffic, unless it is the one that any socket would get.
pub fn chosen_source(from: IpAddr, to: IpAddr) -> Option<IpAddr> {
    let is_default = WireSide::Workload.has(from) || (to.is_loopback() && from == loopback(to));
    (!is_default).then_some(from)
}

pub fn local_address(socket: impl AsFd) -> Result<SocketAddr> {
    net::getsockname(socket)?.try_into().map(canonical)
}

/// In the namespace that this thread is in. It does not block.
pub fn open(transport: Transport, like: IpAddr) -> Result<OwnedFd> {
    let kind = if transport == Transport::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
    net::socket_with(family(like), kind, FLAGS, None)
}

pub fn start_connecting(socket: impl AsFd, to: SocketAddr) -> Result<()> {
    match net::connect(socket, &to) {
        Err(Errno::INPROGRESS) => Ok(()),
        other => other,
    }
}

/// The workload's own keepalive reaches only the relay, so the relay must notice a dead peer.
pub fn keep_alive(socket: impl AsFd) -> Result<()> {
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_AFTER)?;
    sockopt::set_socket_keepalive(&socket, true)
}

/// Closes it so that its peer gets an error, and not the end of the stream.
pub fn reset(socket: OwnedFd) {
    let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
}

impl Namespaces {
    /// A socket that may be bound to any address, beside the relay's other sockets.
    pub fn socket(&self, side: WireSide, transport: Transport, like: IpAddr) -> Result<OwnedFd> {
        self.enter(side)?;
        let socket = open(transport, like)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if like.is_ipv6() {
            sockopt::set_ipv6_freebind(&socket, true)?;
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        Ok(socket)
    }

    /// A proxy socket for a visitor, connecting to the workload. It has another port than the
    /// visitor only if that one is taken, as it may be on the workload's loopback.
    pub fn proxy_for_visitor(
        &self,
        transport: Transport,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Result<OwnedFd> {
        if is_on_wire(from.ip()) {
            return Err(Errno::ADDRINUSE);
        }
        let side = WireSide::between(from.ip(), to.ip());
        let from_port = |port| {
            let socket = self.socket(side, transport, from.ip())?;
            // A link-local address needs the interface, and the host's number for it means nothing.
            let from = match from {
                SocketAddr::V6(from) => {
                    SocketAddrV6::new(*from.ip(), port, 0, side.interface().index).into()
                }
                SocketAddr::V4(_) => SocketAddr::new(from.ip(), port),
            };
            net::bind(&socket, &from)?;
            start_connecting(&socket, to).map(|()| socket)
        };
        from_port(from.port()).or_else(|_| from_port(0))
    }

    /// Whether a TCP socket of the workload's listens there. Binding tells without disturbing it.
    pub fn is_listening(&self, address: SocketAddr) -> bool {
        let probe = self.socket(WireSide::Workload, Transport::Tcp, address.ip());
        probe.is_ok_and(|probe| net::bind(probe, &address) == Err(Errno::ADDRINUSE))
    }
}
