//! Opens a published port on the host for as long as the workload has it open inside.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use donjon_protocol::network::{self, Transport};
use rustix::fs::inotify;
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};

use super::datagrams::Datagrams;
use super::link::{self, Bind};
use super::listeners::Listeners;
use super::namespaces::WireSide;
use super::notifications::SocketCall;
use super::reactor::{EventSource, Message, SourceId};
use super::relay::RelayContext;
use super::{distribution, sockets};

const MAX_OPEN: usize = 16384;
/// TCP sockets that have been bound to a port of the workload's choice, and do not listen yet.
const MAX_BOUND: usize = 4096;
const EPMD_PORT: u16 = 4369;
/// A port that is closed again within this time was only being tried, and is not worth a line in
/// the log.
const TRIAL: Duration = Duration::from_millis(100);

/// An open port of the workload's. The relay has to notice when it is closed.
struct Port {
    inside: Bind,
    /// The watches on the workload's sockets. With `SO_REUSEPORT` it has several.
    sockets: BTreeSet<i32>,
}

#[derive(Default)]
pub struct OpenPorts {
    open: BTreeMap<SourceId, Port>,
    /// The cookies of the TCP sockets that the workload has bound to a port of its own choice. A
    /// port that the kernel chose is not published.
    bound: VecDeque<u64>,
    /// An inotify instance, which tells when a socket is closed without holding it open.
    closings: Option<OwnedFd>,
    pub listeners: Listeners,
    pub datagrams: Datagrams,
}

impl OpenPorts {
    pub fn bind(&mut self, cx: &mut RelayContext, call: SocketCall, given: SocketAddr) {
        let address = sockets::canonical(given);
        let is_own =
            |ip: IpAddr| WireSide::Workload.has(ip) || ip.is_loopback() || ip.is_unspecified();
        let result = (|| {
            // The workload's namespace would take any address, so the host is asked.
            if !is_own(address.ip()) {
                cx.host.try_bind(Transport::Udp, SocketAddr::new(address.ip(), 0))?;
            }
            // The kernel may not have set up the workload's own address of IPv6 yet.
            if address.is_ipv6() && !address.ip().is_unspecified() {
                sockopt::set_ipv6_freebind(&call.socket, true)?;
            }
            match call.transport {
                // The relay binds, since it has the right to low ports.
                _ if address.port() == 0 => net::bind(&call.socket, &given),
                Transport::Tcp => self.bind_tcp(&call, given),
                Transport::Udp => self.bind_udp(cx, &call, given),
            }
        })();
        call.answer(result);
    }

    fn bind_tcp(&mut self, call: &SocketCall, given: SocketAddr) -> Result<()> {
        net::bind(&call.socket, &given)?;
        if self.bound.len() == MAX_BOUND {
            self.bound.pop_front();
        }
        self.bound.push_back(sockopt::socket_cookie(&call.socket)?);
        Ok(())
    }

    fn bind_udp(
        &mut self,
        cx: &mut RelayContext,
        call: &SocketCall,
        given: SocketAddr,
    ) -> Result<()> {
        let inside = describe(call, sockets::canonical(given))?;
        self.on_closings(cx);
        self.datagrams.vacate(given.port());
        let bound = self.open(cx, call, inside, || net::bind(&call.socket, &given));
        self.restore_capture(cx, given.port());
        bound
    }

    pub fn listen(&mut self, cx: &mut RelayContext, call: SocketCall, backlog: i32) {
        let cookie = sockopt::socket_cookie(&call.socket);
        let Some(index) = self.bound.iter().rposition(|it| Ok(*it) == cookie) else { return };
        let inside = sockets::local_address(&call.socket).and_then(|it| describe(&call, it));
        let Ok(inside) = inside else { return };
        if inside.address.port() == EPMD_PORT || call.program == "epmd" {
            return;
        }
        self.on_closings(cx);
        // QEMU asks for a queue of one, which would turn away all but the first of a crowd.
        let backlog = if cx.policy.launcher_port.is_some() { link::BACKLOG } else { backlog };
        let result = self.open(cx, &call, inside, || net::listen(&call.socket, backlog));
        if result.is_ok() {
            self.bound.remove(index);
        }
        call.answer(result);
    }

    /// `open_inside` is called only after the host's port has been opened, since it cannot be
    /// undone.
    fn open(
        &mut self,
        cx: &mut RelayContext,
        call: &SocketCall,
        inside: Bind,
        open_inside: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Bind { transport, address, .. } = inside;
        let mut is_published = cx.policy.publishes(transport, address.port());
        if is_published
            && address.ip().is_loopback()
            && !cx.policy.may_show_visitor_at(address.ip())
        {
            let port = network::Ports::one(transport, address.port());
            cx.log(format!("no visitor reaches a VM's loopback; bind port {port} to 0.0.0.0"));
            is_published = false;
        }
        if transport == Transport::Tcp && address.ip().is_loopback() && !is_published {
            return open_inside();
        }
        let mut known = self.open.iter().find(|(_, port)| port.inside == inside).map(|it| *it.0);
        // A port with no watch is most likely left over from a socket that has been closed.
        if let Some(id) = known.take_if(|id| self.open[id].sockets.is_empty()) {
            self.close(cx, id);
            self.datagrams.vacate(address.port());
        }
        if known.is_none() && self.open.len() >= MAX_OPEN {
            cx.log(format!(
                "port refused: an enclave may have {MAX_OPEN} fixed ports open at once"
            ));
            return Err(Errno::NOBUFS);
        }
        let outside = (is_published && known.is_none()).then(|| publish(cx, inside)).transpose()?;
        open_inside()?;
        let id = known.unwrap_or_else(|| cx.reactor.new_id());
        match (outside, transport) {
            (Some(socket), Transport::Tcp) => self.listeners.add(cx, id, socket, address)?,
            (Some(socket), Transport::Udp) => self.datagrams.add_port(cx, id, socket, inside)?,
            (None, _) if known.is_some() || address.ip().is_loopback() => {}
            (None, _) => cx.reactor.after(TRIAL, Message::Unpublished(id)),
        }
        let watch = self.watch(cx, &call.socket);
        let port = self.open.entry(id).or_insert(Port { inside, sockets: BTreeSet::new() });
        // Without a watch, the host's port stays open until a visitor finds that the workload's is not.
        port.sockets.extend(watch);
        Ok(())
    }

    fn watch(&mut self, cx: &RelayContext, socket: &OwnedFd) -> Result<i32> {
        let closings = match &mut self.closings {
            Some(closings) => closings,
            none => {
                let closings =
                    inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
                cx.reactor.watch_input(&closings, EventSource::Closings, 0)?;
                none.insert(closings)
            }
        };
        let flags = inotify::WatchFlags::CLOSE_WRITE | inotify::WatchFlags::ONESHOT;
        inotify::add_watch(closings, format!("/proc/thread-self/fd/{}", socket.as_raw_fd()), flags)
    }

    pub fn on_closings(&mut self, cx: &mut RelayContext) {
        let Some(closings) = &self.closings else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let (mut events, mut closed) =
            (inotify::Reader::new(closings, &mut buffer), BTreeSet::new());
        while let Ok(event) = events.next() {
            closed.insert(event.wd());
        }
        if closed.is_empty() {
            return;
        }
        let ended = self.open.iter_mut().filter_map(|(id, port)| {
            let was_watched = !port.sockets.is_empty();
            port.sockets.retain(|watch| !closed.contains(watch));
            (was_watched && port.sockets.is_empty()).then_some(*id)
        });
        ended.collect::<Vec<_>>().into_iter().for_each(|id| self.close(cx, id));
    }

    /// A visitor was refused inside. A listener can be shut down without being closed.
    pub fn on_refusing(&mut self, cx: &mut RelayContext, id: SourceId) {
        if self.open.get(&id).is_some_and(|port| !cx.namespaces.is_listening(port.inside.address)) {
            self.close(cx, id);
        }
    }

    fn close(&mut self, cx: &mut RelayContext, id: SourceId) {
        let Some(Port { inside, .. }) = self.open.remove(&id) else { return };
        match inside.transport {
            Transport::Tcp => {
                let socket = self.listeners.remove(id);
                socket.into_iter().for_each(|it| cx.handover.park(&cx.reactor, inside, it));
            }
            Transport::Udp => {
                self.datagrams.remove_port(cx, id);
                self.restore_capture(cx, inside.address.port());
            }
        }
    }

    /// Datagrams to a port of the loopback go to the host's, unless the workload has that port.
    pub fn restore_capture(&mut self, cx: &mut RelayContext, number: u16) {
        let has_it = |it: &Bind| it.transport == Transport::Udp && it.address.port() == number;
        if !self.open.values().any(|port| has_it(&port.inside)) {
            self.datagrams.restore_capture(cx, number);
        }
    }

    pub fn report_unpublished(&self, cx: &mut RelayContext, id: SourceId) {
        let Some(Bind { transport, address, .. }) = self.open.get(&id).map(|it| it.inside) else {
            return;
        };
        let rule = network::Ports::one(transport, address.port());
        let line = format!("port {rule} cannot be reached from outside; add --allow-listen {rule}");
        match transport {
            Transport::Udp => cx.log(line),
            Transport::Tcp => distribution::ask(cx, address.port(), |is_distribution| {
                (is_distribution == Some(false)).then_some(Message::Refused(line))
            }),
        }
    }
}

fn describe(call: &SocketCall, address: SocketAddr) -> Result<Bind> {
    let is_dual_stack = address.ip() == sockets::ANY_IPV6 && !sockopt::ipv6_v6only(&call.socket)?;
    Ok(Bind { transport: call.transport, address, is_dual_stack })
}

/// The workload's own address stands for all of the host's.
fn publish(cx: &mut RelayContext, mut request: Bind) -> Result<OwnedFd> {
    if request.transport == Transport::Tcp
        && let Some(socket) = cx.handover.unpark(&cx.reactor, request)
    {
        return Ok(socket);
    }
    if WireSide::Workload.has(request.address.ip()) {
        request.address.set_ip(sockets::wildcard(request.address.ip()));
    }
    cx.launcher.bind(request)
}
