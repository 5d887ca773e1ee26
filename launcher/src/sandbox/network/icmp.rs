//! ICMP's "destination unreachable", by which a failure outside becomes an error of the workload's
//! socket, and by which the relay learns of datagrams that nothing took.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, SocketType, ipproto};

use super::namespaces::{Namespaces, WireSide};
use super::netlink::octets;
use super::reactor::{EventSource, Reactor, SourceId};
use super::sockets;

const UNREACHABLE_V4: u8 = 3;
const UNREACHABLE_V6: u8 = 1;
const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;
/// The time to live that the relay writes into the packets that it quotes. By this value it
/// recognises its own ICMP messages.
const OWN_MARK: u8 = 0;

/// A packet of the workload's, as far as an error quotes it.
#[derive(Clone, Copy)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// Of a SYN. A datagram has none.
    pub sequence: Option<u32>,
}

/// A raw socket in the workload's namespace for IPv4, and one for IPv6 if that works.
pub struct Icmp(Vec<OwnedFd>);

impl Icmp {
    pub fn open(namespaces: &Namespaces, reactor: &Reactor) -> Result<Self> {
        namespaces.enter(WireSide::Workload)?;
        let sockets = (0..).zip(namespaces.families()).map(|(id, like)| {
            let protocol = Some(if like.is_ipv4() { ipproto::ICMP } else { ipproto::ICMPV6 });
            let socket =
                net::socket_with(sockets::family(like), SocketType::RAW, sockets::FLAGS, protocol)?;
            reactor.watch_input(&socket, EventSource::Icmp, id).map(|()| socket)
        });
        sockets.collect::<Result<_>>().map(Self)
    }

    /// Makes the socket that sent `packet` fail with `error`, or the nearest that ICMP has.
    pub fn reject(&self, packet: Packet, error: Errno) {
        let Some(socket) = self.0.get(usize::from(packet.to.is_ipv6())) else { return };
        let workload = SocketAddr::new(sockets::loopback(packet.to.ip()), 0);
        // If it is lost, the workload's next SYN is refused.
        let _ = net::sendto(socket, &unreachable(packet, error), SendFlags::empty(), &workload);
    }

    /// The destination of a datagram that no socket in the sandbox took.
    pub fn next_undelivered(&self, id: SourceId) -> Option<SocketAddr> {
        let mut message = [0; 128];
        let socket = self.0.get(id as usize)?;
        let (length, _, sender) = net::recvfrom(socket, &mut message, RecvFlags::empty()).ok()?;
        let sender = SocketAddr::try_from(sender?).ok()?;
        quoted_udp_destination(&message[..length], sender.is_ipv6())
    }
}

fn unreachable(Packet { from, to, sequence }: Packet, error: Errno) -> Vec<u8> {
    let (code_v4, code_v6) = match error {
        Errno::CONNREFUSED => (3, 4),
        Errno::NETUNREACH | Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL => (0, 0),
        Errno::ACCESS | Errno::PERM => (13, 1),
        _ => (1, 3),
    };
    let protocol = if sequence.is_some() { TCP } else { UDP };
    #[rustfmt::skip]
    let headers: &[u8] = match to {
        SocketAddr::V4(_) => &[
            UNREACHABLE_V4, code_v4, 0, 0, 0, 0, 0, 0, // ICMP
            0x45, 0, 0, 28, 0, 0, 0, 0, OWN_MARK, protocol, 0, 0, // IP, up to its addresses
        ],
        SocketAddr::V6(_) => &[
            UNREACHABLE_V6, code_v6, 0, 0, 0, 0, 0, 0, // ICMP
            0x60, 0, 0, 0, 0, 8, protocol, OWN_MARK, // IP, up to its addresses
        ],
    };
    let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
    let sequence = sequence.unwrap_or(0).to_be_bytes();
    let mut message = [headers, &octets(from.ip()), &octets(to.ip()), &ports, &sequence].concat();
    // For IPv6 the kernel does this.
    if to.is_ipv4() {
        let words = message.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
        let checksum = !((words.sum::<u32>() - 1) % 0xffff + 1) as u16;
        message[2..4].copy_from_slice(&checksum.to_be_bytes());
    }
    message
}

/// Only the kernel and the relay write these. A raw socket of IPv4 gets the outer IP header too.
fn quoted_udp_destination(message: &[u8], is_ipv6: bool) -> Option<SocketAddr> {
    let after_ipv4_header = |packet: &[u8]| Some(usize::from(packet.first()? & 0xf) * 4);
    let message = if is_ipv6 { message } else { message.get(after_ipv4_header(message)?..)? };
    let quoted = message.get(8..)?;
    if *quoted.get(if is_ipv6 { 7 } else { 8 })? == OWN_MARK {
        return None;
    }
    let (address, udp) = match (is_ipv6, message[0]) {
        (false, UNREACHABLE_V4) if quoted.get(9) == Some(&UDP) => {
            (IpAddr::from(*quoted.get(16..)?.first_chunk::<4>()?), after_ipv4_header(quoted)?)
        }
        (true, UNREACHABLE_V6) if quoted.get(6) == Some(&UDP) => {
            (IpAddr::from(*quoted.get(24..)?.first_chunk::<16>()?), 40)
        }
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(*quoted.get(udp + 2..)?.first_chunk()?)))
}
