//! What a connection needs of its worker while it handles an event.

use std::fmt::Arguments;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use donjon_core::Core;

use crate::crew::Crew;
use crate::end::{End, MAX_BATCH};
use crate::metrics::{Counter, Metrics};
use crate::service::Service;
use crate::site::Site;

const MIN_BATCH: usize = 8 << 10;

pub struct Turn<'a> {
    pub now: Instant,
    pub service: &'a Service,
    pub metrics: &'static Metrics,
    /// How much may be read at once, and so how much a stalled connection may come to hold.
    pub batch: usize,
    crew: &'static Crew,
}

/// A place among the open connections, which is given back when this is dropped.
pub struct Seat(&'static Crew, &'static Metrics);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
        self.1.open.fetch_sub(1, Relaxed);
    }
}

impl<'a> Turn<'a> {
    pub fn core(&self) -> &'static Core {
        self.crew.core
    }

    pub fn new(crew: &'static Crew, metrics: &'static Metrics, service: &'a Service) -> Self {
        let share = crew.capacity.buffers / (crew.open.load(Relaxed) + 1);
        let batch = (share / MIN_BATCH * MIN_BATCH).clamp(MIN_BATCH, MAX_BATCH);
        Self { now: Instant::now(), service, metrics, batch, crew }
    }

    pub fn complain(&self, counter: Counter, message: Arguments) {
        self.metrics.add(counter, 1);
        self.crew.complaints.log(self.crew.core, counter, self.now, message);
    }

    /// Spares a handshake that could not be given a seat.
    pub fn has_room(&self) -> bool {
        self.admits(self.crew.open.load(Relaxed))
    }

    pub fn seat(&self) -> Option<Seat> {
        self.metrics.open.fetch_add(1, Relaxed);
        let taken = self.crew.open.fetch_add(1, Relaxed);
        Some(Seat(self.crew, self.metrics)).filter(|_| self.admits(taken))
    }

    fn admits(&self, taken: usize) -> bool {
        let limit = self.service.max_connections;
        if taken >= limit {
            let message = format_args!("a connection was refused, at the limit of {limit}");
            self.complain(Counter::RefusedAtLimit, message);
        }
        taken < limit
    }

    pub fn prove(&self, end: End, site: Arc<Site>) {
        let is_queued = self.crew.prover.enqueue(end, site);
        self.metrics.add(if is_queued { Counter::Proofs } else { Counter::RefusedAtLimit }, 1);
    }
}
