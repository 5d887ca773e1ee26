//! What the network does while one workload gives way to the next.
//!
//! Published ports stay open on the host, and visitors wait in their queues. The core hears of the
//! new workload's first contact with the outside before it happens, since that decides whether a
//! failed deploy's data can be put back.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use donjon_protocol::control::Traffic;

use super::connections::Connections;
use super::link::{Bind, LauncherClient};
use super::listeners::close;
use super::reactor::{Message, Reactor};

/// How long the old workload has to take the visitors that were let through to it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after its boot a workload may open a port, and still get the visitors that wait there.
const LATE_LISTENER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Handover {
    traffic: Traffic,
    /// When the ports that are still parked are to be closed, if a timer is set for that.
    parked_until: Option<Instant>,
    has_announced: bool,
    /// The host's listeners of ports that the workload has closed.
    parked: Vec<(Bind, OwnedFd)>,
    /// The pipes that the core waits on until they are dropped, and the time at which they are
    /// dropped at the latest.
    draining: Option<(Vec<OwnedFd>, Instant)>,
}

impl Handover {
    pub fn route(&mut self, reactor: &mut Reactor, traffic: Traffic, done: Vec<OwnedFd>) {
        let begins = self.traffic == Traffic::Free && traffic == Traffic::Held;
        (self.traffic, self.has_announced) = (traffic, false);
        self.draining = begins.then(|| (done, Instant::now() + DRAIN_TIMEOUT));
        if traffic == Traffic::Free
            && self.parked_until.replace(Instant::now() + LATE_LISTENER).is_none()
        {
            reactor.after(LATE_LISTENER, Message::CloseParked);
        }
    }

    pub fn close_parked(&mut self, reactor: &mut Reactor) {
        let Some(until) = self.parked_until.take().filter(|_| self.traffic == Traffic::Free) else {
            return;
        };
        match until.checked_duration_since(Instant::now()) {
            None => self.parked.drain(..).for_each(|(_, socket)| close(reactor, &socket)),
            Some(left) => {
                self.parked_until = Some(until);
                reactor.after(left, Message::CloseParked);
            }
        }
    }

    /// Releases the core once the old workload has taken its visitors, or its time is up. Until
    /// then, gives the time by which to call this again.
    pub fn drain(&mut self, connections: &Connections) -> Option<Instant> {
        self.draining
            .take_if(|(_, end)| *end <= Instant::now() || !connections.has_unanswered_visitor());
        self.draining.as_ref().map(|(_, end)| *end)
    }

    pub fn holds_visitors(&self) -> bool {
        self.traffic == Traffic::Held
    }

    /// Comes before anything is let through. The relay stands still until the core has taken note.
    pub fn announce_contact(&mut self, launcher: &LauncherClient) {
        if self.traffic != Traffic::Free && !std::mem::replace(&mut self.has_announced, true) {
            launcher.announce_contact();
        }
    }

    /// The workload has closed this port.
    pub fn park(&mut self, reactor: &Reactor, port: Bind, socket: OwnedFd) {
        match self.traffic {
            Traffic::Free => close(reactor, &socket),
            _ => {
                reactor.forget(&socket);
                self.parked.push((port, socket));
            }
        }
    }

    /// The workload opens this port. Gives the host's listener, if there still is one for it.
    pub fn unpark(&mut self, reactor: &Reactor, port: Bind) -> Option<OwnedFd> {
        if let Some(index) = self.parked.iter().position(|(parked, _)| *parked == port) {
            return Some(self.parked.swap_remove(index).1);
        }
        // The same number at another address may be in the way.
        let is_in_the_way = |(parked, _): &mut (Bind, OwnedFd)| {
            let (old, new) = (parked.address, port.address);
            let is_wide = old.ip().is_unspecified() || new.ip().is_unspecified();
            old.port() == new.port()
                && is_wide
                && (old.is_ipv4() == new.is_ipv4() || parked.is_dual_stack || port.is_dual_stack)
        };
        self.parked.extract_if(.., is_in_the_way).for_each(|(_, socket)| close(reactor, &socket));
        None
    }
}
