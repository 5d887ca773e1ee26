//! The core's end of the sockets to one boot's main process, which may be hostile.
//!
//! No descriptor is ever taken from it, and each of its messages has a limit.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use donjon_core::{Core, Invocation, PartBatches, Requester, Responder};
use donjon_protocol::encoding::read_frame;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Envelope, MAX_MESSAGE};
use donjon_workload::messages::{
    self, ControlMessage, ImageRequest, ValueResult, WorkloadEvent, WorkloadRequest,
};
use donjon_workload::socket;
use parking_lot::{Condvar, Mutex};

/// How long the process may leave its orders unread.
const ORDER_PATIENCE: Duration = Duration::from_secs(5);
/// The most idle sockets that are kept. Each one keeps a thread alive in the process.
const MOST_IDLE: usize = 16;
const MAX_EVENT: usize = 128 << 10;

type RequestSocket = BufReader<UnixStream>;

pub struct WorkerProcess {
    orders: Mutex<UnixStream>,
    is_ready: AtomicBool,
    /// The process's own statement of why it ends. It is set once the last event has been read.
    stated_cause: OnceLock<Option<Fault>>,
    /// Sockets for one request at a time.
    idle: Mutex<Vec<RequestSocket>>,
    /// The socket for calls that are answered out of their order.
    shared: Mutex<Option<UnixStream>>,
    calls: Mutex<WorkerCalls>,
    /// Notified when the process ends, and for each `Settled`.
    changed: Condvar,
}

#[derive(Default)]
struct WorkerCalls {
    last_id: u64,
    waiting: BTreeMap<u64, Responder>,
    /// How many `Settle`s have been sent, and how many answered.
    settles: (u64, u64),
    /// Why the process has ended.
    ended: Option<Fault>,
}

impl WorkerProcess {
    /// Also returns the socket for the process to inherit. `serve` answers what the process asks.
    pub fn new(
        core: &'static Core,
        serve: fn(WorkloadRequest) -> ValueResult,
    ) -> io::Result<(Arc<Self>, OwnedFd)> {
        let ((orders, control), (asks, theirs)) = (UnixStream::pair()?, UnixStream::pair()?);
        orders.set_write_timeout(Some(ORDER_PATIENCE))?;
        socket::send_with(&orders, &ControlMessage::Welcome(core.identity.clone().into()), theirs)?;
        let events = orders.try_clone()?;
        let (is_ready, stated_cause, idle, shared, calls, changed) = Default::default();
        let orders = orders.into();
        let worker =
            Arc::new(Self { orders, is_ready, stated_cause, idle, shared, calls, changed });
        let listener = worker.clone();
        donjon_core::spawn("donjon-events", move || listener.listen(core, &events))
            .and(donjon_core::spawn_with_stack("donjon-asks", super::STACK, move || {
                _ = answer(core, &asks, serve)
            }))
            .map_err(io::Error::other)?;
        Ok((worker, control.into()))
    }

    fn listen(&self, core: &Core, events: &UnixStream) {
        let mut stated_cause = None;
        while let Ok(event) = read_frame(events, MAX_EVENT) {
            match event {
                WorkloadEvent::Ready => self.is_ready.store(true, Relaxed),
                WorkloadEvent::Ending(why) => _ = stated_cause.get_or_insert(why),
                WorkloadEvent::Called(id, function, count, allowed) => {
                    core.callers.directs.note_calls(id, &function, count, allowed)
                }
                WorkloadEvent::Settled => {
                    self.calls.lock().settles.1 += 1;
                    self.changed.notify_all();
                }
            }
        }
        self.stated_cause.get_or_init(|| stated_cause);
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    /// For a process that has exited.
    pub fn stated_cause(&self) -> Option<Fault> {
        // Shut the socket down, or the reader might never see its end: a copy of the process's
        // descriptor may lie in the queue of a socket that nobody reads any more.
        let _ = self.orders.lock().shutdown(std::net::Shutdown::Both);
        self.stated_cause.wait().clone()
    }

    pub fn order(&self, order: &ControlMessage) -> io::Result<()> {
        socket::send(&self.orders.lock(), order)
    }

    pub fn order_with(&self, order: &ControlMessage, descriptor: impl AsFd) -> io::Result<()> {
        socket::send_with(&self.orders.lock(), order, descriptor)
    }

    /// Returns whether the process has closed these direct connections in time, or has ended.
    pub fn settle(&self, closed: Vec<u64>) -> bool {
        let orders = self.orders.lock();
        let number = {
            let sent = &mut self.calls.lock().settles.0;
            *sent += 1;
            *sent
        };
        let _ = socket::send(&orders, &ControlMessage::Settle(closed));
        drop(orders);
        let is_open = |calls: &mut WorkerCalls| calls.settles.1 < number && calls.ended.is_none();
        !self.changed.wait_while_for(&mut self.calls.lock(), is_open, ORDER_PATIENCE).timed_out()
    }

    fn new_socket(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.order_with(&ControlMessage::Serve, theirs).map(|()| ours)
    }

    pub fn request(&self, request: ImageRequest) -> io::Result<ValueResult> {
        self.exchange(request, |_| Ok(()))
    }

    pub fn unpack(&self, id: u64, parts: PartBatches) -> io::Result<ValueResult> {
        let mut uploaded = Ok(());
        let send =
            |stream: &UnixStream| send_parts(stream, parts).map(|outcome| uploaded = outcome);
        let unpacked = self.exchange(ImageRequest::Unpack(id), send)?;
        Ok(uploaded.and(unpacked))
    }

    fn exchange(
        &self,
        request: ImageRequest,
        send_more: impl FnOnce(&UnixStream) -> io::Result<()>,
    ) -> io::Result<ValueResult> {
        let stream = self.idle.lock().pop();
        let mut stream = stream.map_or_else(|| self.new_socket().map(BufReader::new), Ok)?;
        socket::send(stream.get_ref(), &Envelope { id: 0, body: request })?;
        send_more(stream.get_ref())?;
        let is_abandoned =
            Requester::current().is_some_and(|it| it.goes_before(stream.get_ref().as_fd()));
        if is_abandoned {
            stream.get_ref().shutdown(std::net::Shutdown::Write)?;
        }
        let answer: Envelope<ValueResult> = read_frame(&mut stream, MAX_MESSAGE)?;
        let mut idle = self.idle.lock();
        if idle.len() < MOST_IDLE && !is_abandoned {
            idle.push(stream);
        }
        Ok(answer.body)
    }

    /// Returns before the answer. `broken` is called if the process stops making sense.
    pub fn begin(
        self: &Arc<Self>,
        call: Invocation,
        responder: Responder,
        broken: fn(&Arc<Self>) -> Fault,
    ) {
        let id = {
            let mut calls = self.calls.lock();
            if let Some(why) = calls.ended.clone() {
                drop(calls);
                return responder.respond(Err(why));
            }
            calls.last_id += 1;
            let id = calls.last_id;
            calls.waiting.insert(id, responder);
            id
        };
        let sent = (|| {
            let mut shared = self.shared.lock();
            let stream = match &*shared {
                Some(stream) => stream,
                None => shared.insert(self.new_shared_socket(broken)?),
            };
            socket::send(stream, &Envelope { id, body: ImageRequest::Call(call) })
        })();
        if sent.is_err() {
            broken(self);
        }
    }

    fn new_shared_socket(
        self: &Arc<Self>,
        broken: fn(&Arc<Self>) -> Fault,
    ) -> io::Result<UnixStream> {
        let (worker, stream) = (self.clone(), self.new_socket()?);
        let mut answers = BufReader::new(stream.try_clone()?);
        let deliver = move || {
            while let Ok(Envelope { id, body }) = read_frame(&mut answers, MAX_MESSAGE) {
                let responder = worker.calls.lock().waiting.remove(&id);
                responder.into_iter().zip([body]).for_each(|(it, outcome)| it.respond(outcome));
            }
            broken(&worker);
        };
        donjon_core::spawn_with_stack("donjon-answers", super::STACK, deliver)
            .map_err(io::Error::other)?;
        Ok(stream)
    }

    /// Fails the calls that are still waiting.
    pub fn end(&self, why: &Fault) {
        let waiting = {
            let mut calls = self.calls.lock();
            calls.ended = Some(why.clone());
            std::mem::take(&mut calls.waiting)
        };
        self.changed.notify_all();
        waiting.into_values().for_each(|responder| responder.respond(Err(why.clone())));
    }

    /// Why the process has ended, if it ends within `patience`.
    pub fn ends_within(&self, patience: Duration) -> Option<Fault> {
        let mut calls = self.calls.lock();
        self.changed.wait_while_for(&mut calls, |calls| calls.ended.is_none(), patience);
        calls.ended.clone()
    }
}

fn answer(
    core: &Core,
    asks: &UnixStream,
    serve: fn(WorkloadRequest) -> ValueResult,
) -> io::Result<()> {
    // A snapshot of Lua's globals can be as large as the memory.
    let limit = socket::UNLIMITED.min(core.identity.limits.memory as usize);
    let mut reader = BufReader::new(asks);
    loop {
        socket::send(asks, &serve(read_frame(&mut reader, limit)?))?;
    }
}

/// The inner result is that of the upload. The receiver is told of the end either way.
pub fn send_parts(link: &UnixStream, parts: PartBatches) -> io::Result<Result<(), Fault>> {
    let mut uploaded = Ok(());
    for batch in parts.map_while(|batch| batch.map_err(|fault| uploaded = Err(fault)).ok()) {
        socket::send(link, &Some(batch))?;
    }
    socket::send(link, &messages::PartBatch::None).map(|()| uploaded)
}
