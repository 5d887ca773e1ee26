//! Two ends that are joined: how bytes, half-closes and resets pass between them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use crate::end::{Buffers, End, Input, Output};
use crate::metrics::Counter;
use crate::target::Target;
use crate::turn::{Seat, Turn};

/// How long a peer may go on sending to an end that has gone. Closing at once would reset it,
/// and lose the last of its answer.
const LINGER: Duration = Duration::from_secs(5);

/// The socket that was accepted.
pub const NEAR: usize = 0;
/// The socket that was dialled.
pub const FAR: usize = 1;

pub struct Relay {
    pub ends: [End; 2],
    pub deadline: Instant,
    target: Arc<Target>,
    lingering: bool,
    _seat: Seat,
}

impl Relay {
    /// Dials `target`, and sends it `header` outside any TLS, then `first`.
    pub fn open(
        turn: &Turn,
        near: End,
        target: &Arc<Target>,
        header: Vec<u8>,
        first: &[u8],
    ) -> Option<Self> {
        let protocol = near.tls.as_ref().and_then(|tls| tls.alpn_protocol());
        let dial = || {
            target.dial(turn.core(), protocol).inspect_err(|error| blame(turn, target, error)).ok()
        };
        let Some((_seat, mut far)) = turn.seat().and_then(|seat| Some((seat, dial()?))) else {
            near.reset_on_drop();
            return None;
        };
        far.prefix(header);
        far.send(first);
        turn.metrics.add(Counter::BytesIn, first.len());
        let deadline = turn.now + turn.service.timeouts.connect;
        let mut relay =
            Self { ends: [near, far], deadline, target: target.clone(), lingering: false, _seat };
        relay.ends[NEAR].flush();
        relay.settle(turn).then_some(relay)
    }

    pub fn interest(&self, side: usize) -> EventFlags {
        let end = &self.ends[side];
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.may_read(side));
        interest.set(EventFlags::OUT, end.connecting || end.has_unsent());
        interest
    }

    /// This is what bounds memory: an end is read only while the other has nothing waiting.
    fn may_read(&self, side: usize) -> bool {
        let end = &self.ends[side];
        end.is_reading() && !end.connecting && (!end.is_ready() || self.ends[1 - side].takes_more())
    }

    /// Gives false once the connection is over.
    pub fn advance(
        &mut self,
        turn: &Turn,
        buffers: &mut Buffers,
        side: usize,
        events: EventFlags,
    ) -> bool {
        if self.ends[side].connecting {
            self.ends[side].finish_connecting();
        }
        if events != EventFlags::OUT && self.may_read(side) {
            let plain = self.ends[side].receive(buffers, turn.batch);
            self.ends[1 - side].send(plain);
            turn.metrics.add([Counter::BytesIn, Counter::BytesOut][side], plain.len());
        }
        self.ends[side].flush();
        self.settle(turn)
    }

    fn settle(&mut self, turn: &Turn) -> bool {
        let [near, far] = &mut self.ends;
        near.close_output(&far.input);
        far.close_output(&near.input);

        for side in [NEAR, FAR] {
            let (end, other) = (&self.ends[side], &self.ends[1 - side]);
            if other.is_ready() && other.has_unsent() {
                continue;
            }
            match (&end.input, end.output) {
                (Input::Failed(error), _) => {
                    if side == FAR {
                        blame(turn, &self.target, error);
                    }
                    other.reset_on_drop();
                    return false;
                }
                (Input::Open, _) | (_, Output::Open | Output::Closing) => {}
                // Nothing more can come from this end, or go to it.
                _ if !other.is_ready() => {}
                _ if other.tls.is_none() || !other.is_reading() => return false,
                _ if self.lingering => {}
                _ => (self.lingering, self.deadline) = (true, turn.now + LINGER),
            }
        }
        // Or a back end that only sends would be read, for nobody, as long as it liked.
        if self.is_abandoned() && !self.lingering {
            (self.lingering, self.deadline) = (true, turn.now + LINGER);
        }
        if self.ends[FAR].is_ready() && !self.lingering {
            self.deadline = turn.now + turn.service.timeouts.idle;
        }
        true
    }

    /// The client has gone, and the back end has yet to take all that it sent.
    fn is_abandoned(&self) -> bool {
        matches!(self.ends[NEAR].output, Output::Failed(_))
            && self.ends[FAR].output != Output::Closed
    }

    /// The deadline has passed, and the connection is about to be dropped.
    pub fn expire(&self, turn: &Turn) {
        if self.is_abandoned() {
            return self.ends[FAR].reset_on_drop();
        }
        if self.lingering {
            return;
        }
        if !self.ends[FAR].is_ready() {
            blame(turn, &self.target, &io::ErrorKind::TimedOut.into());
            return self.ends[NEAR].reset_on_drop();
        }
        turn.metrics.add(Counter::IdleTimeouts, 1);
        if self.ends.iter().any(End::has_unsent) {
            self.ends.iter().for_each(End::reset_on_drop);
        }
    }
}

fn blame(turn: &Turn, target: &Target, error: &io::Error) {
    turn.complain(Counter::BackendFailures, format_args!("{} failed: {error}", target.address));
}
