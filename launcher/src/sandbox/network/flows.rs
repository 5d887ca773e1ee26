//! The table of UDP flows, which is bounded and forgets those that have gone quiet.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Result;

use super::icmp::Packet;
use super::namespaces::WireSide;
use super::reactor::{EventSource, Message, SourceId};
use super::relay::RelayContext;
use super::sockets;

const MAX_FLOWS: usize = 4096;
/// What RFC 4787 asks of a NAT.
const IDLE_LIFE: Duration = Duration::from_secs(120);
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// How a flow's datagrams leave the host.
pub enum FlowRoute {
    /// Through a socket of its own, which is connected to the peer.
    Own(OwnedFd),
    /// Through this published port, and from this one of the host's addresses.
    Published(SourceId, Option<IpAddr>),
}

pub struct UdpFlow {
    pub workload: SocketAddr,
    pub peer: SocketAddr,
    /// It is connected to the workload's socket.
    pub proxy: OwnedFd,
    pub proxy_port: u16,
    pub route: FlowRoute,
    used: Instant,
}

impl UdpFlow {
    pub fn side(&self) -> WireSide {
        WireSide::between(self.workload.ip(), self.peer.ip())
    }

    pub fn packet(&self) -> Packet {
        Packet { from: self.workload, to: self.peer, sequence: None }
    }
}

#[derive(Default)]
pub struct Flows {
    flows: HashMap<SourceId, UdpFlow>,
    ids: HashMap<(SocketAddr, SocketAddr), SourceId>,
    is_sweep_due: bool,
}

impl Flows {
    pub fn find(&self, workload: SocketAddr, peer: SocketAddr) -> Option<SourceId> {
        self.ids.get(&(workload, peer)).copied()
    }

    /// Counts as use.
    pub fn touch(&mut self, id: SourceId) -> Option<&mut UdpFlow> {
        let flow = self.flows.get_mut(&id)?;
        flow.used = Instant::now();
        Some(flow)
    }

    pub fn add(
        &mut self,
        cx: &mut RelayContext,
        proxy: OwnedFd,
        workload: SocketAddr,
        peer: SocketAddr,
        route: FlowRoute,
    ) -> Result<SourceId> {
        if self.flows.len() >= MAX_FLOWS.min(super::descriptors() / 16) {
            self.make_room();
        }
        let (id, proxy_port) = (cx.reactor.new_id(), sockets::local_address(&proxy)?.port());
        cx.reactor.watch_input(&proxy, EventSource::FlowProxyEnd, id)?;
        if let FlowRoute::Own(host) = &route {
            cx.reactor.watch_input(host, EventSource::FlowHostEnd, id)?;
        }
        self.flows
            .insert(id, UdpFlow { workload, peer, proxy, proxy_port, route, used: Instant::now() });
        self.ids.insert((workload, peer), id);
        self.plan_sweep(cx);
        Ok(id)
    }

    /// Ends the eighth of the flows that have been quiet longest. Ending many at once keeps a flood
    /// from causing a search of the table for each datagram.
    fn make_room(&mut self) {
        let mut uses: Vec<_> = self.flows.values().map(|flow| flow.used).collect();
        let last = *uses.select_nth_unstable(self.flows.len() / 8).1;
        self.remove_where(|flow| flow.used <= last);
    }

    pub fn remove(&mut self, id: SourceId) {
        if let Some(flow) = self.flows.remove(&id) {
            self.ids.remove(&(flow.workload, flow.peer));
        }
    }

    pub fn remove_where(&mut self, is_over: impl Fn(&UdpFlow) -> bool) {
        for (_, flow) in self.flows.extract_if(|_, flow| is_over(flow)) {
            self.ids.remove(&(flow.workload, flow.peer));
        }
    }

    pub fn expire(&mut self, cx: &mut RelayContext) {
        self.remove_where(|flow| flow.used.elapsed() >= IDLE_LIFE);
        self.is_sweep_due = false;
        self.plan_sweep(cx);
    }

    fn plan_sweep(&mut self, cx: &mut RelayContext) {
        if !self.is_sweep_due && !self.flows.is_empty() {
            self.is_sweep_due = true;
            cx.reactor.after(SWEEP_INTERVAL, Message::ExpireFlows);
        }
    }
}
