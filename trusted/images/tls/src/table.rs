//! A worker's connections, and what its epoll watches of them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};

use crate::end::End;
use crate::greeting::Greeting;
use crate::relay::{FAR, NEAR, Relay};

pub enum Flow {
    Greeting(Greeting),
    Relay(Relay),
}

impl Flow {
    pub fn deadline(&self) -> Instant {
        match self {
            Self::Greeting(greeting) => greeting.deadline,
            Self::Relay(relay) => relay.deadline,
        }
    }
}

/// A connection's number. None is used twice, so a late event finds nothing.
pub type Id = u64;

pub struct Table {
    pub epoll: OwnedFd,
    /// Apart, so that the oldest is at hand to make way.
    greetings: BTreeMap<Id, Box<Flow>>,
    relays: BTreeMap<Id, Box<Flow>>,
    last_id: Id,
    /// No deadline is earlier.
    pub next_deadline: Option<Instant>,
}

/// The connection and the side that an event is about.
pub fn locate(token: u64) -> (Id, usize) {
    (token / 2, (token % 2) as usize)
}

impl Table {
    pub fn new(epoll: OwnedFd) -> Self {
        let (greetings, relays) = Default::default();
        Self { epoll, greetings, relays, last_id: 0, next_deadline: None }
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn greetings(&self) -> usize {
        self.greetings.len()
    }

    pub fn is_empty(&self) -> bool {
        self.greetings.is_empty() && self.relays.is_empty()
    }

    pub fn take(&mut self, id: Id) -> Option<Box<Flow>> {
        self.relays.remove(&id).or_else(|| self.greetings.remove(&id))
    }

    /// A connection that cannot be watched is dropped. Closing a socket ends its watch.
    pub fn put(&mut self, id: Id, mut flow: Box<Flow>) {
        self.wake_by(flow.deadline());
        let (is_watched, group) = match &mut *flow {
            Flow::Greeting(greeting) => {
                let interest = greeting.interest();
                (watch(&self.epoll, &mut greeting.end, 2 * id, interest), &mut self.greetings)
            }
            Flow::Relay(relay) => {
                let is_watched = [NEAR, FAR].into_iter().all(|side| {
                    let interest = relay.interest(side);
                    watch(&self.epoll, &mut relay.ends[side], 2 * id + side as u64, interest)
                });
                (is_watched, &mut self.relays)
            }
        };
        if is_watched {
            group.insert(id, flow);
        }
    }

    pub fn wake_by(&mut self, deadline: Instant) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |it| it.min(deadline)));
    }

    pub fn drop_oldest_greeting(&mut self) -> bool {
        self.greetings.pop_first().is_some()
    }

    /// Shows `expire` each connection whose deadline has passed, and drops it.
    pub fn sweep(&mut self, now: Instant, expire: impl Fn(&Flow)) {
        for group in [&mut self.greetings, &mut self.relays] {
            group.retain(|_, flow| {
                let is_late = flow.deadline() <= now;
                if is_late {
                    expire(flow);
                }
                !is_late
            });
        }
        let all = self.greetings.values().chain(self.relays.values());
        self.next_deadline = all.map(|flow| flow.deadline()).min();
    }
}

/// Epoll reports a hang-up whatever is asked for, so a socket of no interest is taken out.
fn watch(epoll: &OwnedFd, end: &mut End, token: u64, interest: EventFlags) -> bool {
    let data = EventData::new_u64(token);
    match std::mem::replace(&mut end.watched, interest) {
        before if before == interest => Ok(()),
        before if before.is_empty() => epoll::add(epoll, &end.socket, data, interest),
        _ if interest.is_empty() => epoll::delete(epoll, &end.socket),
        _ => epoll::modify(epoll, &end.socket, data, interest),
    }
    .is_ok()
}
