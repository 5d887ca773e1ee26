//! The workers, one for each core, and what they share.

use std::io::{self, PipeWriter, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use donjon_core::Core;
use donjon_protocol::sites;
use rustix::process::Resource;

use crate::metrics::{Complaints, Counter, Metrics};
use crate::prover::Prover;
use crate::service::Service;
use crate::sockets::Listener;
use crate::target::Target;
use crate::worker::Worker;

/// An SGX enclave has a fixed number of threads.
const MAX_WORKERS: usize = 64;
/// Descriptors for sessions, listeners and the workers themselves.
const RESERVED_DESCRIPTORS: u64 = 1024;

/// An order has been carried out when this is dropped.
pub type Done = mpsc::Sender<()>;

pub enum Order {
    Serve(Arc<Service>, Vec<Listener>, Done),
    /// A connection that a busier worker accepted, and where it goes if it is for a tunnel.
    Take(TcpStream, SocketAddr, Option<Arc<Target>>),
    Drain(Done),
}

/// How the enclave's memory and descriptors are shared out.
pub struct Capacity {
    pub connections: usize,
    greetings: usize,
    /// Divided among the open connections, to give the size of one read.
    pub buffers: usize,
}

impl Capacity {
    fn new(memory: u64) -> Self {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let descriptors = limit.saturating_sub(RESERVED_DESCRIPTORS).max(limit / 2);
        // A peer can make rustls hold 64K of a handshake message.
        let greetings = (descriptors / 4).min(memory / (384 << 10)) as usize;
        Self {
            connections: (descriptors / 8 * 3).min(memory / (128 << 10)) as usize,
            greetings,
            buffers: memory as usize / 32,
        }
    }
}

pub struct Post {
    orders: mpsc::Sender<Order>,
    bell: PipeWriter,
    metrics: Metrics,
}

impl Post {
    pub fn send(&self, order: Order) {
        // A worker ends only with the process, and a full pipe has rung already.
        let _ = self.orders.send(order);
        let _ = (&self.bell).write(&[0]);
    }
}

pub struct Crew {
    pub core: &'static Core,
    posts: Vec<Post>,
    pub capacity: Capacity,
    /// Connections that are past their handshake.
    pub open: AtomicUsize,
    pub complaints: Complaints,
    pub prover: Prover,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(1 << 20).spawn(work).map(drop)
}

impl Crew {
    pub fn start(core: &'static Core) -> io::Result<&'static Self> {
        let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS);
        let (mut posts, mut inboxes) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let ((orders, inbox), (ear, bell)) = (mpsc::channel(), io::pipe()?);
            rustix::io::ioctl_fionbio(&bell, true)?;
            posts.push(Post { orders, bell, metrics: Metrics::default() });
            inboxes.push((inbox, ear));
        }
        let crew: &Self = Box::leak(Box::new(Self {
            core,
            posts,
            capacity: Capacity::new(core.identity.limits.memory),
            open: AtomicUsize::new(0),
            complaints: Complaints::default(),
            prover: Prover::start(core)?,
        }));
        for (post, (inbox, ear)) in crew.posts.iter().zip(inboxes) {
            let worker = Worker::new(crew, &post.metrics, inbox, ear)?;
            spawn("tls-worker", move || worker.run())?;
        }
        Ok(crew)
    }

    /// Returns when every new connection meets `service`. Those that are open go on as they were.
    pub fn serve(&self, service: &Arc<Service>, listeners: &[Listener]) {
        let _ = self.order(|done| Order::Serve(service.clone(), listeners.to_vec(), done)).recv();
    }

    /// Takes no more connections, and returns when the last has ended or `patience` has.
    pub fn drain(&self, patience: Duration) {
        let _ = self.order(Order::Drain).recv_timeout(patience);
    }

    fn order(&self, order: impl Fn(Done) -> Order) -> mpsc::Receiver<()> {
        let (done, all_done) = mpsc::channel();
        self.posts.iter().for_each(|post| post.send(order(done.clone())));
        all_done
    }

    /// The kernel wakes the same worker for as long as it is ever idle, which would leave all the
    /// long connections with that one.
    pub fn much_idler_than(&self, own: &Metrics) -> Option<&Post> {
        let idlest = self.posts.iter().min_by_key(|post| post.metrics.open.load(Relaxed))?;
        let (least, own) = (idlest.metrics.open.load(Relaxed), own.open.load(Relaxed));
        (own > least + least / 4 + 1).then_some(idlest)
    }

    /// Whether there are too many handshakes, and a worker with `own` has its share of them.
    pub fn is_crowded(&self, own: usize) -> bool {
        let all = || self.posts.iter().map(|post| post.metrics.greetings.load(Relaxed)).sum();
        own * self.posts.len() >= self.capacity.greetings && self.capacity.greetings <= all()
    }

    pub fn metrics(&self) -> sites::Metrics {
        let sum = |read: &dyn Fn(&Metrics) -> u64| -> u64 {
            self.posts.iter().map(|post| read(&post.metrics)).sum()
        };
        let gauges = [
            ("workers", self.posts.len() as u64),
            ("open_connections", self.open.load(Relaxed) as u64),
            ("open_handshakes", sum(&|it| it.greetings.load(Relaxed) as u64)),
        ];
        let counters = Counter::ALL.map(|(counter, name)| (name, sum(&|it| it.get(counter))));
        gauges.into_iter().chain(counters).map(|(name, value)| (name.into(), value)).collect()
    }
}
