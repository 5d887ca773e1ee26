//! The one thread that carries all of a workload's traffic.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use donjon_protocol::network::Transport;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::connections::Connections;
use super::dials::OutboundConnects;
use super::handover::Handover;
use super::host::HostThread;
use super::icmp::Icmp;
use super::link::LauncherClient;
use super::lookups::{LookupWaiter, Lookups};
use super::names::Names;
use super::namespaces::Namespaces;
use super::notifications::{Notifications, SocketOperation};
use super::ports::OpenPorts;
use super::reactor::{EventSource, Mailbox, Message, Reactor, SourceId};
use super::refusals::RefusalLog;
use super::{NetworkPolicy, datagrams, name_server, sockets};
use crate::{Result, Step};

const EVENTS_AT_ONCE: usize = 256;

/// What each part of the relay needs.
pub struct RelayContext {
    pub policy: Arc<NetworkPolicy>,
    pub names: Arc<Names>,
    pub lookups: Lookups,
    pub namespaces: Namespaces,
    pub host: HostThread,
    pub launcher: LauncherClient,
    pub icmp: Icmp,
    pub reactor: Reactor,
    pub handover: Handover,
    refusals: RefusalLog,
}

impl RelayContext {
    pub fn announce_contact(&mut self) {
        self.handover.announce_contact(&self.launcher);
    }

    pub fn log(&mut self, line: String) {
        if let Some(line) = self.refusals.add(line, Instant::now()) {
            self.launcher.log(line);
        }
    }

    /// Programs try ports of their own loopback all the time. Such a refusal is logged only if a
    /// rule names the port, or if something listens on it on the host's loopback. The relay of a VM
    /// or of a shared host does not look at the host's ports.
    pub fn log_refusal(&mut self, transport: Transport, to: SocketAddr) {
        let is_in_use = || self.host.try_bind(transport, to) == Err(Errno::ADDRINUSE);
        let sees_host = !self.policy.is_shared_host() && self.policy.guest.is_none();
        if !to.ip().is_loopback()
            || self.policy.is_wanted(transport, to)
            || (sees_host && is_in_use())
        {
            self.log(self.policy.refusal(transport, to));
        }
    }

    /// Logs an error that comes from the relay's own limit, which the workload cannot know of.
    pub fn note_shortage(&mut self, error: Errno) {
        if error == Errno::MFILE {
            self.log(
                "the network has run out of descriptors; raise the host's `ulimit -Hn`".into(),
            );
        }
    }
}

pub struct NetworkRelay {
    cx: RelayContext,
    notifications: Notifications,
    connections: Connections,
    dials: OutboundConnects,
    ports: OpenPorts,
    datagram: Box<[u8]>,
    flushing: Option<mpsc::Sender<()>>,
}

impl NetworkRelay {
    /// Takes this thread out of the host's network namespace for good.
    pub fn new(
        policy: NetworkPolicy,
        host: HostThread,
        launcher: LauncherClient,
        workload: OwnedFd,
        notifications: OwnedFd,
    ) -> Result<Self> {
        let routes = super::Routes::open().step("read the host's routes")?;
        let (policy, namespaces) = (Arc::new(policy), Namespaces::make(workload)?);
        let names = Names::new(policy.clone(), routes).into();
        let reactor = Reactor::new().step("start the network")?;
        reactor
            .watch_input(&notifications, EventSource::Notifications, 0)
            .step("start the network")?;
        let icmp = Icmp::open(&namespaces, &reactor).step("open the network's ICMP sockets")?;
        let (lookups, handover, refusals) = Default::default();
        let mut cx = RelayContext {
            policy,
            names,
            lookups,
            namespaces,
            host,
            launcher,
            icmp,
            reactor,
            handover,
            refusals,
        };
        name_server::start(&cx).step("start the name server")?;
        let mut ports = OpenPorts::default();
        ports.datagrams.open_captures(&mut cx).step("open the network's UDP sockets")?;
        Ok(Self {
            cx,
            notifications: Notifications(notifications.into()),
            connections: Connections::new(),
            dials: OutboundConnects::default(),
            ports,
            datagram: vec![0; datagrams::BUFFER].into(),
            flushing: None,
        })
    }

    pub fn mailbox(&self) -> Mailbox {
        self.cx.reactor.mailbox.clone()
    }

    pub fn run(mut self) -> ! {
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        loop {
            let is_busy = self.connections.resume();
            let is_flushing = self.flushing.is_some() && self.connections.is_flushed();
            let due =
                self.cx.handover.drain(&self.connections).into_iter().chain(self.cx.refusals.due());
            let deadline = if is_busy || is_flushing { Some(Instant::now()) } else { due.min() };
            let mut is_quiet = true;
            for (source, id, flags) in self.cx.reactor.wait(&mut events, deadline) {
                self.on_event(source, id, flags);
                is_quiet = false;
            }
            if is_flushing && is_quiet {
                self.flushing = None;
            }
            while let Some(id) = self.connections.next_refusing_listener() {
                self.ports.on_refusing(&mut self.cx, id);
            }
            while let Some(message) = self.cx.reactor.next_message() {
                self.on_message(message);
            }
            if self.cx.refusals.due().is_some_and(|due| due <= Instant::now()) {
                let summaries = self.cx.refusals.summaries(Instant::now());
                summaries.into_iter().for_each(|line| self.cx.launcher.log(line));
            }
        }
    }

    fn on_event(&mut self, source: EventSource, id: SourceId, flags: EventFlags) {
        let Self { cx, connections, ports, datagram, .. } = self;
        match source {
            EventSource::HostEnd | EventSource::ProxyEnd => connections.on_event(source, id, flags),
            EventSource::Listener => ports.listeners.on_visitor(cx, id, connections),
            EventSource::Dial => self.dials.on_answered(cx, id, connections),
            EventSource::UdpPort => drop(ports.datagrams.on_published(cx, id, datagram)),
            EventSource::UdpCapture => drop(ports.datagrams.on_capture(cx, id, datagram)),
            EventSource::FlowHostEnd => drop(ports.datagrams.on_host_end(cx, id, datagram)),
            EventSource::FlowProxyEnd => drop(ports.datagrams.on_proxy_end(cx, id, datagram)),
            EventSource::Closings => ports.on_closings(cx),
            EventSource::Notifications if flags.contains(EventFlags::IN) => self.on_call(),
            // The workload's last process has ended.
            EventSource::Notifications => cx.reactor.forget(&self.notifications.0),
            EventSource::Icmp => {
                if let Some(to) = cx.icmp.next_undelivered(id)
                    && !sockets::is_on_wire(to.ip())
                    && !cx.names.allows(Transport::Udp, to)
                {
                    cx.log_refusal(Transport::Udp, to);
                }
            }
            EventSource::Mailbox => {}
        }
    }

    fn on_call(&mut self) {
        let cx = &mut self.cx;
        match self.notifications.next() {
            Ok(Some((call, operation))) => match operation {
                // For UDP this sends nothing, and libc does it to sort the addresses of a name.
                SocketOperation::Connect(_) if call.transport == Transport::Udp => {}
                SocketOperation::Connect(to) => self.dials.connect(cx, call, to),
                SocketOperation::Bind(address) => self.ports.bind(cx, call, address),
                SocketOperation::Listen { backlog } => self.ports.listen(cx, call, backlog),
            },
            Ok(None) => {}
            Err(Errno::PERM) => cx.log(
                "the network cannot see the workload's sockets, so none reaches the outside; the \
                 host's kernel.yama.ptrace_scope must be below 3"
                    .into(),
            ),
            Err(error) => cx.note_shortage(error),
        }
    }

    fn on_message(&mut self, message: Message) {
        let Self { cx, dials, ports, .. } = self;
        match message {
            Message::Refused(line) => cx.log(line),
            Message::LookedUp(names) => {
                for waiter in cx.lookups.finish(&names) {
                    match waiter {
                        LookupWaiter::Dial(id) => dials.on_looked_up(cx, id),
                        LookupWaiter::Datagram(held) => ports.datagrams.on_looked_up(cx, held),
                    }
                }
            }
            Message::ReleaseCaller(id) => dials.release_caller(cx, id),
            Message::Distribution(id, answer) => ports.listeners.on_distribution(cx, id, answer),
            Message::ResumeAccepting(id) => ports.listeners.resume(cx, id),
            Message::Unpublished(id) => ports.report_unpublished(cx, id),
            Message::RestoreCapture(port) => ports.restore_capture(cx, port),
            Message::ExpireFlows => ports.datagrams.flows.expire(cx),
            Message::Route(traffic, done, _taken) => {
                // The ports that the old workload has closed are parked while that still applies.
                ports.on_closings(cx);
                cx.handover.route(&mut cx.reactor, traffic, done);
                ports.listeners.resume_held(cx);
            }
            Message::CloseParked => cx.handover.close_parked(&mut cx.reactor),
            Message::Flush(done) => self.flushing = Some(done),
        }
    }
}
