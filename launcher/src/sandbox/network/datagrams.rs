//! UDP in both directions.
//!
//! A *flow* is the traffic between one socket of the workload's and one peer. It begins with a
//! visitor's datagram to a published port, or with a datagram of the workload's that arrives at a
//! *capture socket*. That is a socket with the wildcard address, on a port that a rule allows.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use donjon_protocol::network::Transport::Udp;
use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use super::flows::{FlowRoute, Flows};
use super::icmp::Packet;
use super::link::Bind;
use super::lookups::{self, LookupWaiter};
use super::names::RuleDecision;
use super::namespaces::WireSide;
use super::reactor::{EventSource, Message, SourceId};
use super::relay::RelayContext;
use super::{sockets, sys};

/// Large enough for any datagram.
pub const BUFFER: usize = 64 << 10;
/// One socket takes the bursts of many peers. The kernel lowers it to `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 4 << 20;

/// A datagram of the workload's that waits while host names are looked up.
pub struct HeldDatagram {
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
}

struct Published {
    socket: OwnedFd,
    inside: Bind,
}

struct CaptureSocket {
    socket: OwnedFd,
    side: WireSide,
    port: u16,
}

#[derive(Default)]
pub struct Datagrams {
    published: HashMap<SourceId, Published>,
    captures: HashMap<SourceId, CaptureSocket>,
    capture_ports: BTreeSet<u16>,
    pub flows: Flows,
}

impl Datagrams {
    pub fn open_captures(&mut self, cx: &mut RelayContext) -> Result<()> {
        self.capture_ports = cx.policy.udp_destination_ports();
        for side in [WireSide::Gateway, WireSide::Workload] {
            for port in self.capture_ports.clone() {
                self.open_capture(cx, side, port)?;
            }
        }
        Ok(())
    }

    fn open_capture(&mut self, cx: &mut RelayContext, side: WireSide, port: u16) -> Result<()> {
        for any in cx.namespaces.families() {
            let (id, socket) = (cx.reactor.new_id(), cx.namespaces.socket(side, Udp, any)?);
            net::bind(&socket, &SocketAddr::new(any, port))?;
            receive_from_many(cx, &socket, any, EventSource::UdpCapture, id)?;
            self.captures.insert(id, CaptureSocket { socket, side, port });
        }
        Ok(())
    }

    /// Closes the relay's sockets on this port of the workload's namespace.
    pub fn vacate(&mut self, port: u16) {
        self.captures
            .retain(|_, capture| capture.side != WireSide::Workload || capture.port != port);
        self.flows
            .remove_where(|flow| flow.side() == WireSide::Workload && flow.proxy_port == port);
    }

    pub fn restore_capture(&mut self, cx: &mut RelayContext, port: u16) {
        let is_open =
            self.captures.values().any(|it| it.side == WireSide::Workload && it.port == port);
        if self.capture_ports.contains(&port) && !is_open {
            // The kernel reports a socket as closed just before it frees the port.
            if self.open_capture(cx, WireSide::Workload, port).is_err() {
                self.vacate(port);
                cx.reactor.after(Duration::from_millis(100), Message::RestoreCapture(port));
            }
        }
    }

    pub fn add_port(
        &mut self,
        cx: &RelayContext,
        id: SourceId,
        socket: OwnedFd,
        inside: Bind,
    ) -> Result<()> {
        receive_from_many(cx, &socket, inside.address.ip(), EventSource::UdpPort, id)?;
        self.published.insert(id, Published { socket, inside });
        Ok(())
    }

    pub fn remove_port(&mut self, cx: &RelayContext, id: SourceId) {
        if let Some(Published { socket, .. }) = self.published.remove(&id) {
            cx.reactor.forget(socket);
            self.flows.remove_where(
                |flow| matches!(flow.route, FlowRoute::Published(port, _) if port == id),
            );
        }
    }

    /// A visitor's datagram.
    pub fn on_published(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        buffer: &mut [u8],
    ) -> Option<()> {
        let Published { socket, inside } = self.published.get(&id)?;
        let datagram = sys::receive_datagram(socket, buffer).ok()?;
        cx.announce_contact();
        let (peer, mut workload) = (sockets::canonical(datagram.source), inside.address);
        if !cx.policy.may_show_visitor_at(peer.ip()) {
            return None;
        }
        if workload.ip().is_unspecified() {
            // The address that the workload's answer will come from.
            workload.set_ip(match peer.ip() {
                peer if peer.is_loopback() => sockets::loopback(peer),
                peer => WireSide::Workload.address(peer),
            });
        }
        let route = FlowRoute::Published(id, datagram.destination.map(|it| it.to_canonical()));
        let flow = match self.flows.find(workload, peer) {
            Some(flow) => flow,
            None => {
                let proxy = cx.namespaces.proxy_for_visitor(Udp, peer, workload);
                let added = proxy.and_then(|proxy| {
                    self.flows.add(cx, proxy, workload, peer, FlowRoute::Published(id, None))
                });
                added.inspect_err(|error| cx.note_shortage(*error)).ok()?
            }
        };
        let flow = self.flows.touch(flow)?;
        flow.route = route;
        let _ = net::send(&flow.proxy, &buffer[..datagram.length], SendFlags::empty());
        Some(())
    }

    /// A peer's answer to a socket that is not published.
    pub fn on_host_end(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        buffer: &mut [u8],
    ) -> Option<()> {
        let flow = self.flows.touch(id)?;
        let FlowRoute::Own(host) = &flow.route else { return None };
        match net::recv(host, &mut *buffer, RecvFlags::empty()) {
            Ok((length, _)) => drop(net::send(&flow.proxy, &buffer[..length], SendFlags::empty())),
            Err(Errno::AGAIN) => return None,
            Err(error) => cx.icmp.reject(flow.packet(), error),
        }
        Some(())
    }

    pub fn on_proxy_end(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        buffer: &mut [u8],
    ) -> Option<()> {
        let flow = self.flows.touch(id)?;
        match sys::receive_datagram(&flow.proxy, buffer) {
            // The proxy socket may have received another socket's datagram before it was connected,
            // so the datagram's own source is used.
            Ok(datagram) => {
                let to = flow.peer;
                self.send(cx, datagram.source, to, &buffer[..datagram.length]);
            }
            Err(Errno::AGAIN) => return None,
            // The workload has closed its socket.
            Err(_) => self.flows.remove(id),
        }
        Some(())
    }

    pub fn on_capture(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        buffer: &mut [u8],
    ) -> Option<()> {
        let capture = self.captures.get(&id)?;
        let datagram = sys::receive_datagram(&capture.socket, buffer).ok()?;
        let (from, to) = (datagram.source, SocketAddr::new(datagram.destination?, capture.port));
        if to.ip().is_multicast() || to.ip() == Ipv4Addr::BROADCAST {
            return None;
        }
        if sockets::is_on_wire(to.ip()) || WireSide::between(from.ip(), to.ip()) != capture.side {
            cx.icmp.reject(Packet { from, to, sequence: None }, Errno::CONNREFUSED);
        } else {
            self.send(cx, from, to, &buffer[..datagram.length]);
        }
        Some(())
    }

    fn send(&mut self, cx: &mut RelayContext, from: SocketAddr, to: SocketAddr, bytes: &[u8]) {
        if self.flows.find(from, to).is_none()
            && let RuleDecision::LookUp(names) = cx.names.judge(Udp, to)
        {
            let held = HeldDatagram { from, to, bytes: bytes.into() };
            let _ = lookups::start(cx, names, LookupWaiter::Datagram(held));
        } else {
            self.send_if_allowed(cx, from, to, bytes);
        }
    }

    pub fn on_looked_up(
        &mut self,
        cx: &mut RelayContext,
        HeldDatagram { from, to, bytes }: HeldDatagram,
    ) {
        self.send_if_allowed(cx, from, to, &bytes);
    }

    fn send_if_allowed(
        &mut self,
        cx: &mut RelayContext,
        from: SocketAddr,
        to: SocketAddr,
        bytes: &[u8],
    ) {
        let id = self.flows.find(from, to).map_or_else(|| self.begin_flow(cx, from, to), Ok);
        let sent = id.and_then(|id| match &self.flows.touch(id).ok_or(Errno::AGAIN)?.route {
            FlowRoute::Own(host) => net::send(host, bytes, SendFlags::empty()).map(drop),
            FlowRoute::Published(id, local) => {
                let socket = &self.published.get(id).ok_or(Errno::AGAIN)?.socket;
                // An answer cannot come from the address of a broadcast.
                let sent = local.map(|local| sys::send_datagram(socket, bytes, local, to));
                match sent {
                    Some(Ok(())) => Ok(()),
                    _ => net::sendto(socket, bytes, SendFlags::empty(), &to).map(drop),
                }
            }
        });
        match sent {
            Ok(()) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE) => {}
            Err(error) => {
                cx.note_shortage(error);
                cx.icmp.reject(Packet { from, to, sequence: None }, error);
            }
        }
    }

    /// The only place that lets the workload send to a peer that has not sent to it first.
    fn begin_flow(
        &mut self,
        cx: &mut RelayContext,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Result<SourceId> {
        if !cx.names.allows(Udp, to) {
            cx.log_refusal(Udp, to);
            return Err(Errno::CONNREFUSED);
        }
        cx.announce_contact();
        // What a published socket sends comes from its port on the host, as peers expect.
        let source = sockets::chosen_source(from.ip(), to.ip());
        let route = match self.published.iter().find(|(_, it)| is_bound_to(it.inside, from)) {
            Some((id, _)) => FlowRoute::Published(*id, source),
            None => FlowRoute::Own(cx.host.dial(Udp, source, to)?),
        };
        let proxy = cx.namespaces.socket(WireSide::between(from.ip(), to.ip()), Udp, to.ip())?;
        net::bind(&proxy, &to)?;
        net::connect(&proxy, &from)?;
        self.flows.add(cx, proxy, from, to, route)
    }
}

fn receive_from_many(
    cx: &RelayContext,
    socket: &OwnedFd,
    like: IpAddr,
    source: EventSource,
    id: SourceId,
) -> Result<()> {
    sockopt::set_socket_recv_buffer_size(socket, RECEIVE_BUFFER)?;
    sys::report_destinations(socket, like.is_ipv6())?;
    cx.reactor.watch_input(socket, source, id)
}

fn is_bound_to(Bind { address, is_dual_stack, .. }: Bind, source: SocketAddr) -> bool {
    let has_address = [source.ip(), sockets::wildcard(source.ip())].contains(&address.ip());
    address.port() == source.port() && (has_address || is_dual_stack)
}
