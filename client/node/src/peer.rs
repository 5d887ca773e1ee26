//! One connected node. Its thread reads its messages, and answers the quick calls itself.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use donjon_erlang_bridge::{Attempt, ErrorReason, PendingRequest, RequestOutcome, WaitingCaller};
use donjon_protocol::session::{Answer, MAX_MESSAGE, MAX_VALUE, Request};
use donjon_protocol::text::Size;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::net::SendFlags;

use crate::message::{PeerRequest, ReplyTo, parse, refuse};
use crate::reader::SpinningReader;
use crate::{NodeState, invalid};

/// How long a call may keep the peer's next message waiting.
const PATIENCE: Duration = Duration::from_micros(500);
/// Larger requests are sent by a worker, because sending them can block.
const SMALL_REQUEST: usize = 16 << 10;
/// How much of an oversized message is kept: enough to tell who waits for its answer.
const HEAD_SIZE: usize = 16 << 10;
/// How often a tick is sent. It is shorter than any sensible `net_ticktime`.
const TICK: Duration = Duration::from_secs(1);
/// How long a peer may leave its answers unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// While a peer's backlog is larger than this, its messages are left unread.
const MAX_BACKLOG: usize = 64 << 20;
/// The memory that a call is assumed to need in addition to its message.
const CALL_OVERHEAD: usize = 512;

struct ConnectedPeer {
    node: Arc<NodeState>,
    socket: TcpStream,
    state: Mutex<PeerState>,
    drained: Condvar,
    unsent: Condvar,
}

#[derive(Default)]
struct PeerState {
    is_closed: bool,
    /// The size of the calls under way, and of the answers not yet sent.
    backlog: usize,
    /// What the socket did not take at once. `None` unless the writing thread is at work.
    outbox: Option<Vec<u8>>,
    /// The processes with a plain call under way, and their calls that wait behind it.
    queues: HashMap<Vec<u8>, VecDeque<QueuedCall>>,
}

type QueuedCall = (Result<Request, ErrorReason>, ForwardedCall);

struct ForwardedCall {
    peer: Arc<ConnectedPeer>,
    reply_to: ReplyTo,
    size: usize,
}

pub fn serve(socket: TcpStream, node: &Arc<NodeState>) -> io::Result<()> {
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let peer = Arc::new(ConnectedPeer {
        node: node.clone(),
        socket,
        state: Mutex::default(),
        drained: Condvar::new(),
        unsent: Condvar::new(),
    });
    let writer = peer.clone();
    let writing = std::thread::Builder::new()
        .spawn(move || writer.keep_writing().map_err(|_| writer.close()));
    let ended = writing.and_then(|_| peer.read());
    peer.close();
    ended
}

impl ConnectedPeer {
    fn read(self: &Arc<Self>) -> io::Result<()> {
        let mut source = BufReader::with_capacity(64 << 10, SpinningReader::new(&self.socket));
        loop {
            let mut header = [0; 4];
            source.read_exact(&mut header)?;
            let (size, excess) = match u32::from_be_bytes(header) as usize {
                0 => continue,
                size @ ..=MAX_MESSAGE => (size, 0),
                size => (HEAD_SIZE, size - HEAD_SIZE),
            };
            let mut frame = vec![0; size];
            source.read_exact(&mut frame)?;
            let ask = if excess == 0 {
                parse(&frame, &self.node.local).ok_or_else(|| invalid("a message is malformed"))?
            } else {
                // Refuse only this call, because hanging up would fail the peer's other calls too.
                io::copy(&mut source.by_ref().take(excess as u64), &mut io::sink())?;
                let why = format!("the arguments are larger than {}", Size(MAX_VALUE as u64));
                refuse(&frame, ErrorReason::new("limit", why), &self.node.local)
            };
            match ask {
                None => {}
                Some(PeerRequest::Answered(frames)) => self.write(&frames),
                Some(PeerRequest::Call(request, reply_to)) => {
                    self.begin(
                        request,
                        ForwardedCall { peer: self.clone(), reply_to, size: size + CALL_OVERHEAD },
                    );
                }
            }
        }
    }

    fn begin(&self, request: Result<Request, ErrorReason>, call: ForwardedCall) {
        let mut state = self.state.lock();
        self.drained.wait_while(&mut state, |it| it.backlog > MAX_BACKLOG && !it.is_closed);
        if state.is_closed {
            return;
        }
        state.backlog += call.size;
        if let ReplyTo::Plain { from } = &call.reply_to {
            match state.queues.entry(from.clone()) {
                Entry::Occupied(mut queue) => return queue.get_mut().push_back((request, call)),
                Entry::Vacant(queue) => drop(queue.insert(VecDeque::new())),
            }
        }
        drop(state);
        let dispatcher = &self.node.dispatcher;
        match request {
            Ok(request) if call.size > SMALL_REQUEST => {
                dispatcher.finish(PendingRequest::unsent(request), Box::new(call))
            }
            Ok(request) => match dispatcher.attempt(request, PATIENCE) {
                Attempt::Done(outcome) => call.end(outcome),
                Attempt::Pending(pending) => dispatcher.finish(pending, Box::new(call)),
            },
            Err(why) => call.end(Err(why)),
        }
    }

    /// Gives the call that waited behind this one.
    fn retire(&self, call: &ForwardedCall) -> Option<QueuedCall> {
        let mut state = self.state.lock();
        state.backlog -= call.size;
        self.drained.notify_one();
        let ReplyTo::Plain { from } = &call.reply_to else { return None };
        let next = state.queues.get_mut(from)?.pop_front();
        if next.is_none() {
            state.queues.remove(from);
        }
        next
    }

    /// Never waits, so a peer that does not read holds up no other.
    fn write(&self, mut frames: &[u8]) {
        let mut state = self.state.lock();
        if state.outbox.is_none() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            frames = &frames[rustix::net::send(&self.socket, frames, flags).unwrap_or(0)..];
        }
        if !frames.is_empty() {
            state.backlog += frames.len();
            state.outbox.get_or_insert_default().extend_from_slice(frames);
            self.unsent.notify_one();
        }
    }

    /// Sends the outbox, or a tick when there is nothing to send, because a peer drops a silent
    /// connection.
    fn keep_writing(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        while !state.is_closed {
            if let Some(frames) = state.outbox.as_mut().map(std::mem::take) {
                MutexGuard::unlocked(&mut state, || (&self.socket).write_all(&frames))?;
                state.backlog -= frames.len();
                state.outbox.take_if(|more| more.is_empty());
                self.drained.notify_one();
            } else if self.unsent.wait_for(&mut state, TICK).timed_out() {
                MutexGuard::unlocked(&mut state, || self.write(&[0; 4]));
            }
        }
        Ok(())
    }

    fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let mut state = self.state.lock();
        state.is_closed = true;
        state.queues.clear();
        self.drained.notify_all();
        self.unsent.notify_all();
    }
}

impl ForwardedCall {
    fn end(mut self, mut outcome: RequestOutcome) {
        loop {
            let result = outcome.and_then(|answer| match answer {
                Answer::Returned(value, _) => Ok(value),
                _ => Err(ErrorReason::new("bad_result", "the answer does not fit")),
            });
            self.peer.write(&self.reply_to.answer(result, &self.peer.node.local));
            match self.peer.retire(&self) {
                None => return,
                Some((Err(why), next)) => (self, outcome) = (next, Err(why)),
                Some((Ok(request), next)) => {
                    return self
                        .peer
                        .node
                        .dispatcher
                        .finish(PendingRequest::unsent(request), Box::new(next));
                }
            }
        }
    }
}

impl WaitingCaller for ForwardedCall {
    fn is_waiting(&self) -> bool {
        !self.peer.state.lock().is_closed
    }

    fn answer(self: Box<Self>, outcome: RequestOutcome) {
        self.end(outcome);
    }
}
