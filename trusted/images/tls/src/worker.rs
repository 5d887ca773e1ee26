//! One thread with its own epoll, and the connections that it carries.

use std::io::{PipeReader, Read};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::context::EventContext;
use crate::end::{Buffers, StreamEnd};
use crate::handshake::VisitorHandshake;
use crate::metrics::{Counter, WorkerMetrics};
use crate::pool::{Done, WorkerCommand, WorkerPool};
use crate::relay::{NEAR, StreamRelay};
use crate::service::PreparedService;
use crate::sockets::ListeningSocket;
use crate::table::{self, ConnectionId, ConnectionTable, OpenConnection};
use crate::upstream::Upstream;

/// Deadlines may be missed by this much, so that one sweep handles many of them.
const SWEEP_GAP: Duration = Duration::from_millis(250);
const MAX_ACCEPTS: usize = 64;
/// The epoll tokens of listeners start here. Lower tokens belong to connections.
const LISTENERS: u64 = 1 << 63;
const WAKE: u64 = u64::MAX;

pub struct EpollWorker {
    pool: &'static WorkerPool,
    metrics: &'static WorkerMetrics,
    commands: mpsc::Receiver<WorkerCommand>,
    wake_reader: PipeReader,
    listeners: Vec<ListeningSocket>,
    /// While descriptors are short, listeners go unwatched until the next sweep.
    is_paused: bool,
    table: ConnectionTable,
    buffers: Buffers,
    /// Dropped when the last connection has ended.
    draining: Option<Done>,
}

impl EpollWorker {
    pub fn new(
        pool: &'static WorkerPool,
        metrics: &'static WorkerMetrics,
        commands: mpsc::Receiver<WorkerCommand>,
        wake_reader: PipeReader,
    ) -> std::io::Result<Self> {
        let table = ConnectionTable::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        epoll::add(&table.epoll, &wake_reader, EventData::new_u64(WAKE), EventFlags::IN)?;
        let (listeners, is_paused, buffers, draining) = Default::default();
        Ok(Self {
            pool,
            metrics,
            commands,
            wake_reader,
            listeners,
            is_paused,
            table,
            buffers,
            draining,
        })
    }

    pub fn run(mut self) {
        donjon_keystore::WipingHeap::spare_large_blocks();
        let Some(mut service) = self.await_service() else { return };
        let (mut events, mut swept) = (Vec::with_capacity(256), Instant::now());
        loop {
            let next_sweep = self.table.next_deadline.map(|it| it.max(swept + SWEEP_GAP));
            let patience = next_sweep.map(|it| it.saturating_duration_since(Instant::now()));
            let patience = patience.and_then(|it| Timespec::try_from(it).ok());
            events.clear();
            // After an interruption there are no events.
            let _ = epoll::wait(&self.table.epoll, spare_capacity(&mut events), patience.as_ref());

            let context = EventContext::new(self.pool, self.metrics, &service);
            let mut has_commands = false;
            for event in &events {
                match { event.data }.u64() {
                    WAKE => has_commands = true,
                    token @ LISTENERS.. => self.accept_some(&context, (token - LISTENERS) as usize),
                    token => {
                        let (id, side) = table::locate(token);
                        if let Some(connection) = self.table.take(id) {
                            self.advance(&context, id, connection, side, event.flags);
                        }
                    }
                }
            }
            if next_sweep.is_some_and(|it| it <= context.now) {
                swept = context.now;
                self.sweep(&context);
            }
            if has_commands {
                self.run_commands(&mut service);
            }
            self.metrics.handshakes.store(self.table.handshakes(), Relaxed);
            self.draining.take_if(|_| self.table.is_empty());
        }
    }

    /// A worker that was given the service first may have handed connections over already.
    fn await_service(&mut self) -> Option<Arc<PreparedService>> {
        let mut commands = Vec::new();
        let mut service = loop {
            commands.push(self.commands.recv().ok()?);
            if let Some(WorkerCommand::Serve(service, ..)) = commands.last() {
                break service.clone();
            }
        };
        commands.into_iter().for_each(|command| self.run_command(command, &mut service));
        Some(service)
    }

    fn run_commands(&mut self, service: &mut Arc<PreparedService>) {
        let _ = self.wake_reader.read(&mut [0; 1024]);
        while let Ok(command) = self.commands.try_recv() {
            self.run_command(command, service);
        }
    }

    fn run_command(&mut self, command: WorkerCommand, service: &mut Arc<PreparedService>) {
        match command {
            WorkerCommand::Serve(next, listeners, _done) => {
                *service = next;
                self.listen_to(listeners);
            }
            WorkerCommand::Take(socket, peer, tunnel) => {
                self.begin(
                    &EventContext::new(self.pool, self.metrics, service),
                    socket,
                    peer,
                    tunnel,
                );
            }
            WorkerCommand::Drain(done) => {
                self.listen_to(Vec::new());
                self.draining = Some(done);
            }
        }
    }

    fn listen_to(&mut self, listeners: Vec<ListeningSocket>) {
        self.pause_listeners();
        self.listeners = listeners;
        self.resume_listeners();
    }

    fn pause_listeners(&mut self) {
        for listener in self.listeners.iter().filter(|_| !self.is_paused) {
            let _ = epoll::delete(&self.table.epoll, &listener.socket);
        }
        self.is_paused = true;
    }

    fn resume_listeners(&mut self) {
        let flags = EventFlags::IN | EventFlags::EXCLUSIVE;
        for (token, listener) in (LISTENERS..).zip(&self.listeners).filter(|_| self.is_paused) {
            let data = EventData::new_u64(token);
            if let Err(error) = epoll::add(&self.table.epoll, &listener.socket, data, flags) {
                let line = format!("a worker cannot watch {}: {error}", listener.address);
                self.pool.core.logs.remark(&line);
            }
        }
        self.is_paused = false;
    }

    /// Usually only one connection is waiting, and asking for a second would waste a system call.
    /// In a flood, more are accepted at once.
    fn accept_some(&mut self, context: &EventContext, index: usize) {
        for _ in 0..(self.table.handshakes() / 16).clamp(1, MAX_ACCEPTS) {
            if !self.accept(context, index) {
                break;
            }
        }
    }

    /// Returns whether there was a connection.
    fn accept(&mut self, context: &EventContext, index: usize) -> bool {
        let Some(listener) = self.listeners.get(index) else { return false };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = match rustix::net::acceptfrom_with(&listener.socket, flags) {
            Ok((socket, peer)) => (socket.into(), peer.and_then(|it| it.try_into().ok())),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                context
                    .count_and_log(Counter::RefusedAtLimit, format_args!("cannot accept: {error}"));
                if self.table.drop_oldest_handshake() {
                    context.metrics.add(Counter::DroppedHandshakes, 1);
                } else {
                    self.pause_listeners();
                    self.table.wake_by(context.now);
                }
                return false;
            }
            // Another worker was first, or the peer has gone.
            Err(_) => return false,
        };
        context.metrics.add(Counter::Accepted, 1);
        let (Some(peer), true) = (peer, context.has_free_slot()) else { return true };
        let tunnel = listener.tunnel.clone();
        match self.pool.much_idler_than(self.metrics) {
            Some(other) => other.send(WorkerCommand::Take(socket, peer, tunnel)),
            None => self.begin(context, socket, peer, tunnel),
        }
        true
    }

    fn begin(
        &mut self,
        context: &EventContext,
        socket: TcpStream,
        peer: SocketAddr,
        tunnel: Option<Arc<Upstream>>,
    ) {
        let id = self.table.new_id();
        if let Some(upstream) = tunnel {
            if let Some(relay) =
                StreamRelay::open(context, StreamEnd::new(socket), &upstream, Vec::new(), &[])
            {
                self.table.put(id, OpenConnection::Relay(relay).into());
            }
            return;
        }
        // Stalled handshakes become the oldest and are dropped first, so they cannot keep a real
        // client out.
        self.metrics.handshakes.store(self.table.handshakes(), Relaxed);
        if self.pool.has_too_many_handshakes(self.table.handshakes())
            && self.table.drop_oldest_handshake()
        {
            context.metrics.add(Counter::DroppedHandshakes, 1);
        }
        let connection = OpenConnection::Handshake(VisitorHandshake::new(context, socket, peer));
        self.advance(context, id, connection.into(), NEAR, EventFlags::IN);
    }

    fn advance(
        &mut self,
        context: &EventContext,
        id: ConnectionId,
        mut connection: Box<OpenConnection>,
        side: usize,
        events: EventFlags,
    ) {
        let is_alive = match &mut *connection {
            OpenConnection::Relay(relay) => relay.advance(context, &mut self.buffers, side, events),
            OpenConnection::Handshake(handshake) => {
                match handshake.advance(context, &mut self.buffers) {
                    Some(true) => return self.join(context, id, *connection),
                    progress => progress.is_some(),
                }
            }
        };
        if is_alive {
            self.table.put(id, connection);
        }
    }

    fn join(&mut self, context: &EventContext, id: ConnectionId, connection: OpenConnection) {
        let OpenConnection::Handshake(handshake) = connection else { return };
        if let Some(relay) = handshake.join(context, &self.table.epoll, &self.buffers.plain) {
            self.table.put(id, OpenConnection::Relay(relay).into());
        }
    }

    fn sweep(&mut self, context: &EventContext) {
        self.table.sweep(context.now, |connection| match connection {
            OpenConnection::Handshake(_) => context.metrics.add(Counter::DroppedHandshakes, 1),
            OpenConnection::Relay(relay) => relay.expire(context),
        });
        self.resume_listeners();
    }
}
