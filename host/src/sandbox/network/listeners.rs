//! The host's listeners for published TCP ports, and the visitors that come through them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use donjon_protocol::network::Transport::Tcp;
use rustix::io::{Errno, Result};
use rustix::net;

use super::connections::Connections;
use super::namespaces::Side;
use super::reactor::{Id, Message, Source};
use super::relay::Context;
use super::{distribution, sockets};

/// After a failure that would only be repeated at once, such as a want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// Whether it is known not to be Erlang's distribution.
#[derive(PartialEq)]
enum Clearance {
    /// A question is open from the start, but then the node may not know the port yet. So only a
    /// "yes" counts, and spares the port from looking open until a visitor comes.
    Early,
    Unknown,
    /// A visitor waits for the answer.
    Asked,
    Cleared,
}

struct Listener {
    socket: OwnedFd,
    /// What the workload's socket is bound to.
    inside: SocketAddr,
    clearance: Clearance,
}

#[derive(Default)]
pub struct Listeners(HashMap<Id, Listener>);

impl Listeners {
    pub fn add(
        &mut self,
        cx: &mut Context,
        id: Id,
        socket: OwnedFd,
        inside: SocketAddr,
    ) -> Result<()> {
        let clearance = if cx.policy.is_beam {
            ask(cx, id, inside.port());
            Clearance::Early
        } else {
            cx.reactor.watch_input(&socket, Source::Listener, id)?;
            Clearance::Cleared
        };
        self.0.insert(id, Listener { socket, inside, clearance });
        Ok(())
    }

    pub fn remove(&mut self, cx: &Context, id: Id) {
        if let Some(listener) = self.0.remove(&id) {
            // The launcher may not have closed its copy yet.
            cx.reactor.forget(&listener.socket);
            let _ = net::shutdown(&listener.socket, net::Shutdown::Both);
        }
    }

    pub fn on_distribution(&mut self, cx: &mut Context, id: Id, is_distribution: Option<bool>) {
        let Some(listener) = self.0.get_mut(&id) else { return };
        listener.clearance = match (is_distribution, &listener.clearance) {
            (Some(true), _) => return self.remove(cx, id),
            (_, Clearance::Early) => Clearance::Unknown,
            (Some(false), _) => Clearance::Cleared,
            (None, _) => {
                // Nobody is let in unchecked. The next visitor has the node asked again.
                let _ = net::accept_with(&listener.socket, sockets::FLAGS).map(sockets::reset);
                listener.clearance = Clearance::Unknown;
                return cx.reactor.after(PAUSE, Message::ResumeAccepting(id));
            }
        };
        self.resume(cx, id);
    }

    pub fn resume(&self, cx: &mut Context, id: Id) {
        let Some(listener) = self.0.get(&id) else { return };
        if cx.reactor.watch_input(&listener.socket, Source::Listener, id) == Err(Errno::NOMEM) {
            cx.reactor.after(PAUSE, Message::ResumeAccepting(id));
        }
    }

    pub fn on_visitor(&mut self, cx: &mut Context, id: Id, connections: &mut Connections) {
        let Some(listener) = self.0.get_mut(&id) else { return };
        if listener.clearance != Clearance::Cleared {
            cx.reactor.forget(&listener.socket);
            listener.clearance = Clearance::Asked;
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
        let from =
            from.ok_or(Errno::NOTCONN).and_then(SocketAddr::try_from).map(sockets::canonical);
        let proxy = from.and_then(|from| {
            let mut to = listener.inside;
            if to.ip().is_unspecified() {
                to.set_ip(match sockets::local_address(&visitor)?.ip() {
                    // Such an address means nothing without the host's interface.
                    IpAddr::V6(it) if it.is_unicast_link_local() => {
                        Side::Workload.address(it.into())
                    }
                    dialled => dialled,
                });
            }
            cx.namespaces.visit(Tcp, from, to)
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

fn ask(cx: &Context, id: Id, port: u16) {
    distribution::ask(cx, port, move |answer| Some(Message::Distribution(id, answer)));
}
