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

use crate::metrics::{Counter, ThrottledLog, WorkerMetrics};
use crate::prover::Prover;
use crate::service::PreparedService;
use crate::sockets::ListeningSocket;
use crate::upstream::Upstream;
use crate::worker::EpollWorker;

/// An SGX enclave has a fixed number of threads.
const MAX_WORKERS: usize = 64;
/// Descriptors for sessions, listeners and the workers themselves.
const RESERVED_DESCRIPTORS: u64 = 1024;

/// A worker drops this once it has carried out the command.
pub type Done = mpsc::Sender<()>;

pub enum WorkerCommand {
    Serve(Arc<PreparedService>, Vec<ListeningSocket>, Done),
    /// A connection that a busier worker accepted, and where it goes if it is for a tunnel.
    Take(TcpStream, SocketAddr, Option<Arc<Upstream>>),
    Drain(Done),
}

/// How the enclave's memory and descriptors are shared out.
pub struct Capacity {
    pub connections: usize,
    handshakes: usize,
    /// Divided among the open connections, to give the size of one read.
    pub buffers: usize,
}

impl Capacity {
    fn new(memory: u64) -> Self {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let descriptors = limit.saturating_sub(RESERVED_DESCRIPTORS).max(limit / 2);
        // A peer can make rustls hold 64K of a handshake message.
        let handshakes = (descriptors / 4).min(memory / (384 << 10)) as usize;
        Self {
            connections: (descriptors / 8 * 3).min(memory / (128 << 10)) as usize,
            handshakes,
            buffers: memory as usize / 32,
        }
    }
}

pub struct WorkerHandle {
    commands: mpsc::Sender<WorkerCommand>,
    wake_writer: PipeWriter,
    metrics: WorkerMetrics,
}

impl WorkerHandle {
    pub fn send(&self, command: WorkerCommand) {
        // Both errors can be ignored: a worker ends only with the process, and a full pipe will
        // wake it anyway.
        let _ = self.commands.send(command);
        let _ = (&self.wake_writer).write(&[0]);
    }
}

pub struct WorkerPool {
    pub core: &'static Core,
    workers: Vec<WorkerHandle>,
    pub capacity: Capacity,
    /// Connections that are past their handshake.
    pub open: AtomicUsize,
    pub trouble_log: ThrottledLog,
    pub prover: Prover,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(1 << 20).spawn(work).map(drop)
}

impl WorkerPool {
    pub fn start(core: &'static Core) -> io::Result<&'static Self> {
        let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS);
        let (mut workers, mut inboxes) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let ((commands, inbox), (wake_reader, wake_writer)) = (mpsc::channel(), io::pipe()?);
            rustix::io::ioctl_fionbio(&wake_writer, true)?;
            workers.push(WorkerHandle { commands, wake_writer, metrics: WorkerMetrics::default() });
            inboxes.push((inbox, wake_reader));
        }
        let pool: &Self = Box::leak(Box::new(Self {
            core,
            workers,
            capacity: Capacity::new(core.identity.limits.memory),
            open: AtomicUsize::new(0),
            trouble_log: ThrottledLog::default(),
            prover: Prover::start(core)?,
        }));
        for (handle, (inbox, wake_reader)) in pool.workers.iter().zip(inboxes) {
            let worker = EpollWorker::new(pool, &handle.metrics, inbox, wake_reader)?;
            spawn("tls-worker", move || worker.run())?;
        }
        Ok(pool)
    }

    /// Returns once every new connection is served by `service`. Open connections go on as they
    /// were.
    pub fn serve(&self, service: &Arc<PreparedService>, listeners: &[ListeningSocket]) {
        let _ = self
            .broadcast(|done| WorkerCommand::Serve(service.clone(), listeners.to_vec(), done))
            .recv();
    }

    /// Takes no more connections. Returns when the last one has ended, or after `patience`.
    pub fn drain(&self, patience: Duration) {
        let _ = self.broadcast(WorkerCommand::Drain).recv_timeout(patience);
    }

    fn broadcast(&self, command: impl Fn(Done) -> WorkerCommand) -> mpsc::Receiver<()> {
        let (done, all_done) = mpsc::channel();
        self.workers.iter().for_each(|worker| worker.send(command(done.clone())));
        all_done
    }

    /// A worker with far fewer connections than `own`, if there is one. The kernel wakes the same
    /// worker whenever that is idle, which would leave all the long connections with it.
    pub fn much_idler_than(&self, own: &WorkerMetrics) -> Option<&WorkerHandle> {
        let idlest = self.workers.iter().min_by_key(|worker| worker.metrics.open.load(Relaxed))?;
        let (least, own) = (idlest.metrics.open.load(Relaxed), own.open.load(Relaxed));
        (own > least + least / 4 + 1).then_some(idlest)
    }

    /// Whether there are too many handshakes in all, and a worker that has `own` of them has at
    /// least its share.
    pub fn has_too_many_handshakes(&self, own: usize) -> bool {
        let all =
            || self.workers.iter().map(|worker| worker.metrics.handshakes.load(Relaxed)).sum();
        own * self.workers.len() >= self.capacity.handshakes && self.capacity.handshakes <= all()
    }

    pub fn metrics(&self) -> sites::Metrics {
        let sum = |read: &dyn Fn(&WorkerMetrics) -> u64| -> u64 {
            self.workers.iter().map(|worker| read(&worker.metrics)).sum()
        };
        let gauges = [
            ("workers", self.workers.len() as u64),
            ("open_connections", self.open.load(Relaxed) as u64),
            ("open_handshakes", sum(&|it| it.handshakes.load(Relaxed) as u64)),
        ];
        let counters = Counter::ALL.map(|(counter, name)| (name, sum(&|it| it.get(counter))));
        gauges.into_iter().chain(counters).map(|(name, value)| (name.into(), value)).collect()
    }
}
