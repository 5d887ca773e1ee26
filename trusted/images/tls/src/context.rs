//! What a connection needs of its worker while it handles an event.

use std::fmt::Arguments;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use donjon_core::Core;

use crate::end::{MAX_BATCH, StreamEnd};
use crate::metrics::{Counter, WorkerMetrics};
use crate::pool::WorkerPool;
use crate::service::PreparedService;
use crate::site::PreparedSite;

const MIN_BATCH: usize = 8 << 10;

pub struct EventContext<'a> {
    pub now: Instant,
    pub service: &'a PreparedService,
    pub metrics: &'static WorkerMetrics,
    /// How much may be read at once, and so how much a stalled connection may come to hold.
    pub batch: usize,
    pool: &'static WorkerPool,
}

/// Counts as one open connection until it is dropped.
pub struct ConnectionSlot(&'static WorkerPool, &'static WorkerMetrics);

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
        self.1.open.fetch_sub(1, Relaxed);
    }
}

impl<'a> EventContext<'a> {
    pub fn core(&self) -> &'static Core {
        self.pool.core
    }

    pub fn new(
        pool: &'static WorkerPool,
        metrics: &'static WorkerMetrics,
        service: &'a PreparedService,
    ) -> Self {
        let share = pool.capacity.buffers / (pool.open.load(Relaxed) + 1);
        let batch = (share / MIN_BATCH * MIN_BATCH).clamp(MIN_BATCH, MAX_BATCH);
        Self { now: Instant::now(), service, metrics, batch, pool }
    }

    pub fn count_and_log(&self, counter: Counter, message: Arguments) {
        self.metrics.add(counter, 1);
        self.pool.trouble_log.log(self.pool.core, counter, self.now, message);
    }

    /// Whether a slot is free. Asking early saves a handshake that would be refused afterwards.
    pub fn has_free_slot(&self) -> bool {
        self.admits(self.pool.open.load(Relaxed))
    }

    pub fn take_slot(&self) -> Option<ConnectionSlot> {
        self.metrics.open.fetch_add(1, Relaxed);
        let taken = self.pool.open.fetch_add(1, Relaxed);
        Some(ConnectionSlot(self.pool, self.metrics)).filter(|_| self.admits(taken))
    }

    fn admits(&self, taken: usize) -> bool {
        let limit = self.service.max_connections;
        if taken >= limit {
            let message = format_args!("a connection was refused, at the limit of {limit}");
            self.count_and_log(Counter::RefusedAtLimit, message);
        }
        taken < limit
    }

    pub fn prove(&self, end: StreamEnd, site: Arc<PreparedSite>) {
        let is_queued = self.pool.prover.enqueue(end, site);
        self.metrics.add(if is_queued { Counter::Proofs } else { Counter::RefusedAtLimit }, 1);
    }
}
