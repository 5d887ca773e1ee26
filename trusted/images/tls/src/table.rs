//! A worker's connections, and what its epoll watches of them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::end::StreamEnd;
use crate::handshake::VisitorHandshake;
use crate::relay::{FAR, NEAR, StreamRelay};

pub enum OpenConnection {
    Handshake(VisitorHandshake),
    Relay(StreamRelay),
}

impl OpenConnection {
    pub fn deadline(&self) -> Instant {
        match self {
            Self::Handshake(handshake) => handshake.deadline,
            Self::Relay(relay) => relay.deadline,
        }
    }
}

/// A connection's number. None is used twice, so a late event finds nothing.
pub type ConnectionId = u64;

pub struct ConnectionTable {
    pub epoll: OwnedFd,
    /// Kept apart from the relays, so that the oldest handshake is easy to find and drop.
    handshakes: BTreeMap<ConnectionId, Box<OpenConnection>>,
    relays: BTreeMap<ConnectionId, Box<OpenConnection>>,
    last_id: ConnectionId,
    /// No deadline is earlier.
    pub next_deadline: Option<Instant>,
}

/// The connection and the side that an event is about.
pub fn locate(token: u64) -> (ConnectionId, usize) {
    (token / 2, (token % 2) as usize)
}

impl ConnectionTable {
    pub fn new(epoll: OwnedFd) -> Self {
        let (handshakes, relays) = Default::default();
        Self { epoll, handshakes, relays, last_id: 0, next_deadline: None }
    }

    pub fn new_id(&mut self) -> ConnectionId {
        self.last_id += 1;
        self.last_id
    }

    pub fn handshakes(&self) -> usize {
        self.handshakes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.handshakes.is_empty() && self.relays.is_empty()
    }

    pub fn take(&mut self, id: ConnectionId) -> Option<Box<OpenConnection>> {
        self.relays.remove(&id).or_else(|| self.handshakes.remove(&id))
    }

    /// A connection that cannot be watched is dropped. Closing a socket ends its watch.
    pub fn put(&mut self, id: ConnectionId, mut connection: Box<OpenConnection>) {
        self.wake_by(connection.deadline());
        let (is_watched, group) = match &mut *connection {
            OpenConnection::Handshake(handshake) => {
                let interest = handshake.interest();
                (watch(&self.epoll, &mut handshake.end, 2 * id, interest), &mut self.handshakes)
            }
            OpenConnection::Relay(relay) => {
                let is_watched = [NEAR, FAR].into_iter().all(|side| {
                    let interest = relay.interest(side);
                    watch(&self.epoll, &mut relay.ends[side], 2 * id + side as u64, interest)
                });
                (is_watched, &mut self.relays)
            }
        };
        if is_watched {
            group.insert(id, connection);
        }
    }

    pub fn wake_by(&mut self, deadline: Instant) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |it| it.min(deadline)));
    }

    pub fn drop_oldest_handshake(&mut self) -> bool {
        self.handshakes.pop_first().is_some()
    }

    /// Passes each connection whose deadline has passed to `expire`, and drops it.
    pub fn sweep(&mut self, now: Instant, expire: impl Fn(&OpenConnection)) {
        for group in [&mut self.handshakes, &mut self.relays] {
            group.retain(|_, connection| {
                let is_late = connection.deadline() <= now;
                if is_late {
                    expire(connection);
                }
                !is_late
            });
        }
        let all = self.handshakes.values().chain(self.relays.values());
        self.next_deadline = all.map(|connection| connection.deadline()).min();
    }
}

/// Epoll reports a hang-up whatever is asked for, so a socket of no interest is taken out.
fn watch(epoll: &OwnedFd, end: &mut StreamEnd, token: u64, interest: EventFlags) -> bool {
    let data = EventData::new_u64(token);
    match std::mem::replace(&mut end.watched, interest) {
        before if before == interest => Ok(()),
        before if before.is_empty() => epoll::add(epoll, &end.socket, data, interest),
        _ if interest.is_empty() => epoll::delete(epoll, &end.socket),
        _ => epoll::modify(epoll, &end.socket, data, interest),
    }
    .is_ok()
}
