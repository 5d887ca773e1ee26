//! The host's listeners for published TCP ports, and the visitors that come through them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use donjon_protocol::network::Transport::Tcp;
use rustix::io::{Errno, Result};
use rustix::net;

use super::connections::Connections;
use super::namespaces::WireSide;
use super::reactor::{EventSource, Message, Reactor, SourceId};
use super::relay::RelayContext;
use super::{distribution, sockets};

/// After a failure that would only be repeated at once, such as a want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// How far a listener has been checked not to be Erlang's distribution, which must not be
/// published.
#[derive(PartialEq)]
enum DistributionCheck {
    /// The node is asked as soon as the port opens, when it may not know the port yet. So only a
    /// "yes" counts. That answer closes the host's port at once, and not only when the first
    /// visitor comes.
    Early,
    Unknown,
    /// A visitor waits for the answer.
    Asked,
    Passed,
}

struct HostListener {
    socket: OwnedFd,
    /// What the workload's socket is bound to.
    inside: SocketAddr,
    check: DistributionCheck,
    /// Whether visitors wait for a handover to end.
    is_held: bool,
}

#[derive(Default)]
pub struct Listeners(HashMap<SourceId, HostListener>);

impl Listeners {
    pub fn add(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        socket: OwnedFd,
        inside: SocketAddr,
    ) -> Result<()> {
        let check = if cx.policy.is_beam {
            ask(cx, id, inside.port());
            DistributionCheck::Early
        } else {
            cx.reactor.watch_input(&socket, EventSource::Listener, id)?;
            DistributionCheck::Passed
        };
        self.0.insert(id, HostListener { socket, inside, check, is_held: false });
        Ok(())
    }

    pub fn remove(&mut self, id: SourceId) -> Option<OwnedFd> {
        self.0.remove(&id).map(|listener| listener.socket)
    }

    pub fn resume_held(&mut self, cx: &mut RelayContext) {
        let held =
            self.0.iter_mut().filter_map(|(id, it)| std::mem::take(&mut it.is_held).then_some(*id));
        Vec::from_iter(held).into_iter().for_each(|id| self.resume(cx, id));
    }

    pub fn on_distribution(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        is_distribution: Option<bool>,
    ) {
        let Some(listener) = self.0.get_mut(&id) else { return };
        listener.check = match (is_distribution, &listener.check) {
            (Some(true), _) => return self.remove(id).iter().for_each(|it| close(&cx.reactor, it)),
            (_, DistributionCheck::Early) => DistributionCheck::Unknown,
            (Some(false), _) => DistributionCheck::Passed,
            (None, _) => {
                // No visitor is let in unchecked. The node is asked again when the next visitor
                // comes.
                let _ = net::accept_with(&listener.socket, sockets::FLAGS).map(sockets::reset);
                listener.check = DistributionCheck::Unknown;
                return cx.reactor.after(PAUSE, Message::ResumeAccepting(id));
            }
        };
        self.resume(cx, id);
    }

    pub fn resume(&self, cx: &mut RelayContext, id: SourceId) {
        let Some(listener) = self.0.get(&id) else { return };
        if cx.reactor.watch_input(&listener.socket, EventSource::Listener, id) == Err(Errno::NOMEM)
        {
            cx.reactor.after(PAUSE, Message::ResumeAccepting(id));
        }
    }

    pub fn on_visitor(
        &mut self,
        cx: &mut RelayContext,
        id: SourceId,
        connections: &mut Connections,
    ) {
        let Some(listener) = self.0.get_mut(&id) else { return };
        if cx.handover.holds_visitors() {
            listener.is_held = true;
            return cx.reactor.forget(&listener.socket);
        }
        if listener.check != DistributionCheck::Passed {
            cx.reactor.forget(&listener.socket);
            listener.check = DistributionCheck::Asked;
            return ask(cx, id, listener.inside.port());
        }
        let (visitor, from) = match net::acceptfrom_with(&listener.socket, sockets::FLAGS) {
            Ok(accepted) => accepted,
            Err(Errno::AGAIN | Errno::CONNABORTED) => return,
            Err(error) => {
                cx.note_shortage(error);
                cx.reactor.forget(&listener.socket);
                return cx.reactor.after(PAUSE, Message::ResumeAccepting(id));
            }
        };
        if connections.is_full() {
            let most = connections.most;
            cx.log(format!("visitor refused: an enclave may have {most} connections at once"));
            return sockets::reset(visitor);
        }
        cx.announce_contact();
        let from =
            from.ok_or(Errno::NOTCONN).and_then(SocketAddr::try_from).map(sockets::canonical);
        let proxy = from.and_then(|from| {
            let mut to = listener.inside;
            if to.ip().is_unspecified() {
                to.set_ip(match sockets::local_address(&visitor)?.ip() {
                    // Such an address means nothing without the host's interface.
                    IpAddr::V6(it) if it.is_unicast_link_local() => {
                        WireSide::Workload.address(it.into())
                    }
                    dialled => dialled,
                });
            }
            if ![from, to].iter().all(|end| cx.policy.may_show_visitor_at(end.ip())) {
                return Err(Errno::ACCESS);
            }
            cx.namespaces.proxy_for_visitor(Tcp, from, to)
        });
        match proxy {
            Ok(proxy) => connections.add(&mut cx.reactor, visitor, proxy, Some(id)),
            Err(error) => {
                cx.note_shortage(error);
                sockets::reset(visitor);
            }
        }
    }
}

pub fn close(reactor: &Reactor, listener: &OwnedFd) {
    // The launcher may not have closed its copy yet.
    reactor.forget(listener);
    let _ = net::shutdown(listener, net::Shutdown::Both);
}

fn ask(cx: &RelayContext, id: SourceId, port: u16) {
    distribution::ask(cx, port, move |answer| Some(Message::Distribution(id, answer)));
}
