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

use crate::crew::{Crew, Done, Order};
use crate::end::{Buffers, End};
use crate::greeting::Greeting;
use crate::metrics::{Counter, Metrics};
use crate::relay::{NEAR, Relay};
use crate::service::Service;
use crate::sockets::Listener;
use crate::table::{self, Flow, Id, Table};
use crate::target::Target;
use crate::turn::Turn;

/// Deadlines are kept to within this, so that many of them cost one look.
const SWEEP_GAP: Duration = Duration::from_millis(250);
const MAX_ACCEPTS: usize = 64;
/// The tokens of listeners start here. Those below are connections'.
const LISTENERS: u64 = 1 << 63;
const BELL: u64 = u64::MAX;

pub struct Worker {
    crew: &'static Crew,
    metrics: &'static Metrics,
    orders: mpsc::Receiver<Order>,
    bell: PipeReader,
    listeners: Vec<Listener>,
    /// While descriptors are short, listeners go unwatched until the next sweep.
    is_resting: bool,
    table: Table,
    buffers: Buffers,
    /// Is dropped when the last connection has ended.
    draining: Option<Done>,
}

impl Worker {
    pub fn new(
        crew: &'static Crew,
        metrics: &'static Metrics,
        orders: mpsc::Receiver<Order>,
        bell: PipeReader,
    ) -> std::io::Result<Self> {
        let table = Table::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        epoll::add(&table.epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let (listeners, is_resting, buffers, draining) = Default::default();
        Ok(Self { crew, metrics, orders, bell, listeners, is_resting, table, buffers, draining })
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

            let turn = Turn::new(self.crew, self.metrics, &service);
            let mut has_orders = false;
            for event in &events {
                match { event.data }.u64() {
                    BELL => has_orders = true,
                    token @ LISTENERS.. => self.accept_some(&turn, (token - LISTENERS) as usize),
                    token => {
                        let (id, side) = table::locate(token);
                        if let Some(flow) = self.table.take(id) {
                            self.advance(&turn, id, flow, side, event.flags);
                        }
                    }
                }
            }
            if next_sweep.is_some_and(|it| it <= turn.now) {
                swept = turn.now;
                self.sweep(&turn);
            }
            if has_orders {
                self.obey(&mut service);
            }
            self.metrics.greetings.store(self.table.greetings(), Relaxed);
            self.draining.take_if(|_| self.table.is_empty());
        }
    }

    /// A worker that was given the service first may have handed connections over already.
    fn await_service(&mut self) -> Option<Arc<Service>> {
        let mut orders = Vec::new();
        let mut service = loop {
            orders.push(self.orders.recv().ok()?);
            if let Some(Order::Serve(service, ..)) = orders.last() {
                break service.clone();
            }
        };
        orders.into_iter().for_each(|order| self.carry_out(order, &mut service));
        Some(service)
    }

    fn obey(&mut self, service: &mut Arc<Service>) {
        let _ = self.bell.read(&mut [0; 1024]);
        while let Ok(order) = self.orders.try_recv() {
            self.carry_out(order, service);
        }
    }

    fn carry_out(&mut self, order: Order, service: &mut Arc<Service>) {
        match order {
            Order::Serve(next, listeners, _done) => {
                *service = next;
                self.listen_to(listeners);
            }
            Order::Take(socket, peer, tunnel) => {
                self.begin(&Turn::new(self.crew, self.metrics, service), socket, peer, tunnel);
            }
            Order::Drain(done) => {
                self.listen_to(Vec::new());
                self.draining = Some(done);
            }
        }
    }

    fn listen_to(&mut self, listeners: Vec<Listener>) {
        self.rest();
        self.listeners = listeners;
        self.wake();
    }

    fn rest(&mut self) {
        for listener in self.listeners.iter().filter(|_| !self.is_resting) {
            let _ = epoll::delete(&self.table.epoll, &listener.socket);
        }
        self.is_resting = true;
    }

    fn wake(&mut self) {
        let flags = EventFlags::IN | EventFlags::EXCLUSIVE;
        for (token, listener) in (LISTENERS..).zip(&self.listeners).filter(|_| self.is_resting) {
            let data = EventData::new_u64(token);
            if let Err(error) = epoll::add(&self.table.epoll, &listener.socket, data, flags) {
                let line = format!("a worker cannot watch {}: {error}", listener.address);
                self.crew.core.logs.remark(&line);
            }
        }
        self.is_resting = false;
    }

    /// As a rule one connection waits, and asking for a second is a system call wasted. In a flood
    /// more are taken at once.
    fn accept_some(&mut self, turn: &Turn, index: usize) {
        for _ in 0..(self.table.greetings() / 16).clamp(1, MAX_ACCEPTS) {
            if !self.accept(turn, index) {
                break;
            }
        }
    }

    /// Gives whether there was a connection.
    fn accept(&mut self, turn: &Turn, index: usize) -> bool {
        let Some(listener) = self.listeners.get(index) else { return false };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = match rustix::net::acceptfrom_with(&listener.socket, flags) {
            Ok((socket, peer)) => (socket.into(), peer.and_then(|it| it.try_into().ok())),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                turn.complain(Counter::RefusedAtLimit, format_args!("cannot accept: {error}"));
                if self.table.drop_oldest_greeting() {
                    turn.metrics.add(Counter::DroppedHandshakes, 1);
                } else {
                    self.rest();
                    self.table.wake_by(turn.now);
                }
                return false;
            }
            // Another worker was first, or the peer has gone.
            Err(_) => return false,
        };
        turn.metrics.add(Counter::Accepted, 1);
        let (Some(peer), true) = (peer, turn.has_room()) else { return true };
        let tunnel = listener.tunnel.clone();
        match self.crew.much_idler_than(self.metrics) {
            Some(post) => post.send(Order::Take(socket, peer, tunnel)),
            None => self.begin(turn, socket, peer, tunnel),
        }
        true
    }

    fn begin(
        &mut self,
        turn: &Turn,
        socket: TcpStream,
        peer: SocketAddr,
        tunnel: Option<Arc<Target>>,
    ) {
        let id = self.table.new_id();
        if let Some(target) = tunnel {
            if let Some(relay) = Relay::open(turn, End::new(socket), &target, Vec::new(), &[]) {
                self.table.put(id, Flow::Relay(relay).into());
            }
            return;
        }
        // Those that stall are the oldest, so they cannot keep a real client out.
        self.metrics.greetings.store(self.table.greetings(), Relaxed);
        if self.crew.is_crowded(self.table.greetings()) && self.table.drop_oldest_greeting() {
            turn.metrics.add(Counter::DroppedHandshakes, 1);
        }
        let flow = Flow::Greeting(Greeting::new(turn, socket, peer));
        self.advance(turn, id, flow.into(), NEAR, EventFlags::IN);
    }

    fn advance(
        &mut self,
        turn: &Turn,
        id: Id,
        mut flow: Box<Flow>,
        side: usize,
        events: EventFlags,
    ) {
        let is_alive = match &mut *flow {
            Flow::Relay(relay) => relay.advance(turn, &mut self.buffers, side, events),
            Flow::Greeting(greeting) => match greeting.advance(turn, &mut self.buffers) {
                Some(true) => return self.join(turn, id, *flow),
                progress => progress.is_some(),
            },
        };
        if is_alive {
            self.table.put(id, flow);
        }
    }

    fn join(&mut self, turn: &Turn, id: Id, flow: Flow) {
        let Flow::Greeting(greeting) = flow else { return };
        if let Some(relay) = greeting.join(turn, &self.table.epoll, &self.buffers.plain) {
            self.table.put(id, Flow::Relay(relay).into());
        }
    }

    fn sweep(&mut self, turn: &Turn) {
        self.table.sweep(turn.now, |flow| match flow {
            Flow::Greeting(_) => turn.metrics.add(Counter::DroppedHandshakes, 1),
            Flow::Relay(relay) => relay.expire(turn),
        });
        self.wake();
    }
}
