//! The workload's TCP connections to the outside.
//!
//! The workload's `connect` must not block a non-blocking socket, and must not succeed before the
//! peer has answered. So the relay starts the connection on the workload's socket, and lets the SYN
//! fall into a listener that drops everything. Meanwhile the relay dials on the host. If that
//! succeeds, a proxy socket connects to the workload's socket, which TCP knows as a simultaneous
//! open. If it fails, an ICMP error makes the workload's socket fail the same way.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use donjon_protocol::network::Transport::Tcp;
use rustix::event::epoll::EventFlags;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, sockopt};

use super::connections::Connections;
use super::icmp::Packet;
use super::lookups::{self, LookupWaiter};
use super::names::RuleDecision;
use super::namespaces::WireSide;
use super::netlink::LOOPBACK;
use super::notifications::SocketCall;
use super::reactor::{EventSource, Message, SourceId};
use super::relay::RelayContext;
use super::{sockets, sys};

const MAX_PENDING: usize = 4096;
/// How long a caller is held while the host names of the rules are looked up. Within that time, a
/// refusal can still be the result of `connect` itself.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(100);

/// The workload's socket is connecting.
struct Dial {
    syn: Packet,
    /// The listener that keeps the SYN from being refused.
    sink: OwnedFd,
    /// `None` while host names are looked up.
    host: Option<OwnedFd>,
}

#[derive(Default)]
pub struct OutboundConnects {
    /// Calls that wait for a lookup, with the address as they gave it.
    held: BTreeMap<SourceId, (SocketCall, SocketAddr)>,
    /// The oldest first.
    pending: BTreeMap<SourceId, Dial>,
}

/// Where a connection to this address really goes.
fn destination(given: SocketAddr) -> SocketAddr {
    let mut to = sockets::canonical(given);
    if to.ip().is_unspecified() {
        to.set_ip(sockets::loopback(to.ip()));
    }
    to
}

impl OutboundConnects {
    pub fn connect(&mut self, cx: &mut RelayContext, call: SocketCall, given: SocketAddr) {
        let to = destination(given);
        if to.port() == 0 || sockets::is_on_wire(to.ip()) {
            return;
        }
        // Erlang's distribution binds its sockets to the loopback interface, to keep them inside
        // the sandbox.
        if sys::bound_interface(call.socket.as_fd()) == Ok(LOOPBACK) {
            if !to.ip().is_loopback() {
                call.answer(Err(Errno::NETUNREACH));
            }
            return;
        }
        let is_sink = || self.pending.values().any(|dial| dial.syn.to == to);
        if to.ip().is_loopback() && cx.namespaces.is_listening(to) && !is_sink() {
            return;
        }
        let id = cx.reactor.new_id();
        match cx.names.judge(Tcp, to) {
            RuleDecision::Allowed => self.allow(cx, id, call, given),
            RuleDecision::Refused => refuse(cx, call, to),
            RuleDecision::LookUp(names) => {
                match lookups::start(cx, names, LookupWaiter::Dial(id)) {
                    Ok(()) => {
                        self.held.insert(id, (call, given));
                        cx.reactor.after(LOOKUP_TIMEOUT, Message::ReleaseCaller(id));
                    }
                    Err(error) => call.answer(Err(error)),
                }
            }
        }
    }

    pub fn on_looked_up(&mut self, cx: &mut RelayContext, id: SourceId) {
        if let Some((call, given)) = self.held.remove(&id) {
            match cx.names.allows(Tcp, destination(given)) {
                true => self.allow(cx, id, call, given),
                false => refuse(cx, call, destination(given)),
            }
        } else {
            self.dial(cx, id);
        }
    }

    pub fn release_caller(&mut self, cx: &mut RelayContext, id: SourceId) {
        if let Some((call, given)) = self.held.remove(&id) {
            self.start(cx, id, call, given);
        }
    }

    fn allow(&mut self, cx: &mut RelayContext, id: SourceId, call: SocketCall, given: SocketAddr) {
        self.start(cx, id, call, given);
        self.dial(cx, id);
    }

    /// Sets the workload's socket connecting, and lets its caller go.
    fn start(&mut self, cx: &mut RelayContext, id: SourceId, call: SocketCall, given: SocketAddr) {
        if self.pending.len() >= MAX_PENDING {
            // The workload has most likely given up on the oldest, which the relay cannot see.
            cx.log(format!("over {MAX_PENDING} connections wait for an answer; the oldest fail"));
            let oldest = self.pending.pop_first();
            oldest.inspect(|(_, dial)| cx.icmp.reject(dial.syn, Errno::HOSTUNREACH));
        }
        let is_blocking =
            rustix::fs::fcntl_getfl(&call.socket).is_ok_and(|it| !it.contains(OFlags::NONBLOCK));
        match send_syn(cx, &call.socket, given, is_blocking) {
            Ok(dial) => {
                self.pending.insert(id, dial);
                // A blocking caller goes on into the kernel, and waits for the same connection.
                if !is_blocking {
                    call.answer(Err(Errno::INPROGRESS));
                }
            }
            Err(None) => {}
            Err(Some(result)) => call.answer(result),
        }
    }

    /// The one place where the relay opens a TCP connection on the host.
    fn dial(&mut self, cx: &mut RelayContext, id: SourceId) {
        let Some(dial) = self.pending.get_mut(&id) else { return };
        let Packet { from, to, .. } = dial.syn;
        let dialled = if cx.names.allows(Tcp, to) {
            cx.announce_contact();
            cx.host.dial(Tcp, sockets::chosen_source(from.ip(), to.ip()), to).and_then(|host| {
                cx.reactor.watch(&host, EventSource::Dial, id, EventFlags::OUT).map(|()| host)
            })
        } else {
            cx.log_refusal(Tcp, to);
            Err(if to.ip().is_loopback() { Errno::CONNREFUSED } else { Errno::ACCESS })
        };
        match dialled {
            Ok(host) => dial.host = Some(host),
            Err(error) => {
                cx.note_shortage(error);
                let syn = dial.syn;
                self.pending.remove(&id);
                cx.icmp.reject(syn, error);
            }
        }
    }

    pub fn on_answered(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        connections: &mut Connections,
    ) {
        let Some(Dial { syn, sink, host: Some(host) }) = self.pending.remove(&id) else {
            return;
        };
        cx.reactor.forget(&host);
        let joined = sockopt::socket_error(&host).flatten().and_then(|()| {
            if connections.is_full() {
                let most = connections.most;
                cx.log(format!("connection refused: an enclave may have {most} at once"));
                return Err(Errno::CONNREFUSED);
            }
            let proxy = bind_as_peer(cx, syn.from, syn.to)?;
            sockets::start_connecting(&proxy, syn.from).map(|()| proxy)
        });
        drop(sink);
        match joined {
            Ok(proxy) => connections.add(&mut cx.reactor, host, proxy, None),
            // The peer took the connection, and has reset it already.
            Err(Errno::CONNRESET | Errno::PIPE) => cx.icmp.reject(syn, Errno::CONNREFUSED),
            Err(error) => {
                cx.note_shortage(error);
                cx.icmp.reject(syn, error);
            }
        }
    }
}

fn refuse(cx: &mut RelayContext, call: SocketCall, to: SocketAddr) {
    cx.log_refusal(Tcp, to);
    // On the loopback the kernel refuses, as it does any port that nothing listens on.
    if !to.ip().is_loopback() {
        call.answer(Err(Errno::ACCESS));
    }
}

/// Sinks and proxy sockets for one peer all have its address and port.
fn bind_as_peer(cx: &RelayContext, workload: SocketAddr, peer: SocketAddr) -> Result<OwnedFd> {
    let socket =
        cx.namespaces.socket(WireSide::between(workload.ip(), peer.ip()), Tcp, peer.ip())?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &peer).map(|()| socket)
}

/// On failure, gives the result of the call, or `None` if the kernel is to carry it out.
fn send_syn(
    cx: &mut RelayContext,
    socket: &OwnedFd,
    given: SocketAddr,
    is_blocking: bool,
) -> std::result::Result<Dial, Option<Result<()>>> {
    let (failed, to) = (|error| Some(Err(error)), destination(given));
    let sink = sockets::local_address(socket).and_then(|from| {
        let sink = bind_as_peer(cx, from, to)?;
        sys::drop_all_packets(&sink)?;
        net::listen(&sink, 0).map(|()| sink)
    });
    let sink = match sink {
        // The workload has begun to listen there itself.
        Err(Errno::ADDRINUSE) => return Err(None),
        sink => sink.inspect_err(|error| cx.note_shortage(*error)).map_err(failed)?,
    };
    rustix::io::ioctl_fionbio(socket, true).map_err(failed)?;
    let started = net::connect(socket, &given);
    rustix::io::ioctl_fionbio(socket, !is_blocking).map_err(failed)?;
    match started {
        Err(Errno::INPROGRESS) => {}
        // The caller is asking about a connection that it started earlier.
        Err(Errno::ALREADY) => return Err(None),
        result => return Err(Some(result)),
    }
    let reuses_address = sockopt::socket_reuseaddr(socket).map_err(failed)?;
    let sequence = Some(sys::initial_sequence_number(socket.as_fd()).map_err(failed)?);
    if reuses_address {
        sockopt::set_socket_reuseaddr(socket, true).map_err(failed)?;
    }
    let from = sockets::local_address(socket).map_err(failed)?;
    Ok(Dial { syn: Packet { from, to, sequence }, sink, host: None })
}
