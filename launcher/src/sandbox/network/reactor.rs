//! What the relay waits for: sockets, timers, and messages from other threads.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use donjon_protocol::control::Traffic;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec};
use rustix::io::Result;

/// A workload can both stall the relay and cause refusals. Once this many messages are queued,
/// further refusals are dropped.
const LONGEST_QUEUE: usize = 4096;

/// Never used twice, so that a late event finds nothing.
pub type SourceId = u64;

/// What a descriptor is to the relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventSource {
    Mailbox,
    Notifications,
    Closings,
    Icmp,
    Listener,
    Dial,
    HostEnd,
    ProxyEnd,
    UdpPort,
    UdpCapture,
    FlowHostEnd,
    FlowProxyEnd,
}

impl EventSource {
    const ALL: [Self; 12] = [
        Self::Mailbox,
        Self::Notifications,
        Self::Closings,
        Self::Icmp,
        Self::Listener,
        Self::Dial,
        Self::HostEnd,
        Self::ProxyEnd,
        Self::UdpPort,
        Self::UdpCapture,
        Self::FlowHostEnd,
        Self::FlowProxyEnd,
    ];
}

pub enum Message {
    Refused(String),
    LookedUp(Vec<String>),
    /// The caller of this dial has waited long enough for a lookup.
    ReleaseCaller(SourceId),
    /// Whether this listener is Erlang's distribution, if the node has said.
    Distribution(SourceId, Option<bool>),
    ResumeAccepting(SourceId),
    /// The workload has opened this port, which no rule publishes.
    Unpublished(SourceId),
    /// The capture socket for this port could not be opened earlier, and is to be tried again.
    RestoreCapture(u16),
    ExpireFlows,
    Route(Traffic, Vec<OwnedFd>, mpsc::Sender<()>),
    CloseParked,
    /// The sender is dropped when no connection has anything left for the host.
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Mailbox {
    sender: mpsc::Sender<Message>,
    wake: Arc<OwnedFd>,
    queued: Arc<AtomicUsize>,
}

impl Mailbox {
    pub fn post(&self, message: Message) {
        if matches!(message, Message::Refused(_)) && self.queued.load(Relaxed) >= LONGEST_QUEUE {
            return;
        }
        self.queued.fetch_add(1, Relaxed);
        let _ = self.sender.send(message);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

pub struct Reactor {
    epoll: OwnedFd,
    last_id: SourceId,
    timers: BTreeMap<(Instant, SourceId), Message>,
    messages: mpsc::Receiver<Message>,
    pub mailbox: Mailbox,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let wake =
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        let (sender, messages) = mpsc::channel();
        let mailbox = Mailbox { sender, wake, queued: Arc::default() };
        let reactor = Self { epoll, last_id: 0, timers: BTreeMap::new(), messages, mailbox };
        // Each write is an edge, so the counter need not be read.
        reactor.watch(
            &reactor.mailbox.wake,
            EventSource::Mailbox,
            0,
            EventFlags::IN | EventFlags::ET,
        )?;
        Ok(reactor)
    }

    pub fn new_id(&mut self) -> SourceId {
        self.last_id += 1;
        self.last_id
    }

    /// Until it is closed, or [`Self::forget`] is called.
    pub fn watch(
        &self,
        what: impl AsFd,
        source: EventSource,
        id: SourceId,
        flags: EventFlags,
    ) -> Result<()> {
        epoll::add(&self.epoll, what, EventData::new_u64(id << 8 | source as u64), flags)
    }

    pub fn watch_input(&self, what: impl AsFd, source: EventSource, id: SourceId) -> Result<()> {
        self.watch(what, source, id, EventFlags::IN)
    }

    pub fn forget(&self, what: impl AsFd) {
        let _ = epoll::delete(&self.epoll, what);
    }

    pub fn after(&mut self, delay: Duration, message: Message) {
        let id = self.new_id();
        self.timers.insert((Instant::now() + delay, id), message);
    }

    /// Waits for events, the next timer or `deadline`, whichever comes first.
    pub fn wait<'a>(
        &self,
        events: &'a mut Vec<epoll::Event>,
        deadline: Option<Instant>,
    ) -> impl Iterator<Item = (EventSource, SourceId, EventFlags)> + use<'a> {
        let deadline = self.timers.keys().next().map(|it| it.0).into_iter().chain(deadline).min();
        let timeout = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|it| Timespec::try_from(it).ok());
        // It fails only when it is interrupted.
        let _ = epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref());
        events.drain(..).map(|event| {
            let token = event.data.u64();
            (EventSource::ALL[usize::from(token as u8)], token >> 8, event.flags)
        })
    }

    /// One that was posted, or whose time has come.
    pub fn next_message(&mut self) -> Option<Message> {
        let posted = self.messages.try_recv().ok();
        posted.inspect(|_| _ = self.mailbox.queued.fetch_sub(1, Relaxed)).or_else(|| {
            self.timers
                .first_entry()
                .filter(|it| it.key().0 <= Instant::now())
                .map(|it| it.remove())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_dropped_and_other_messages_are_not() {
        let mut reactor = Reactor::new().unwrap();
        for _ in 0..2 {
            (0..2 * LONGEST_QUEUE)
                .for_each(|_| reactor.mailbox.post(Message::Refused("no".into())));
            reactor.mailbox.post(Message::ExpireFlows);
            let queued: Vec<_> = std::iter::from_fn(|| reactor.next_message()).collect();
            assert!(matches!(queued[LONGEST_QUEUE..], [Message::ExpireFlows]));
        }
    }
}
