//! What a worker counts, and the log of what goes wrong.

use std::fmt::Arguments;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use donjon_core::Core;
use donjon_protocol::text::Escaped;
use parking_lot::Mutex;

/// Each kind of trouble is logged at most once in this time. Strangers cause most of it, and must
/// not be able to flood the log.
const QUIET: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Counter {
    Accepted,
    RefusedAtLimit,
    FullHandshakes,
    ResumedHandshakes,
    FailedHandshakes,
    /// Handshakes that took too long, or were dropped for newer ones.
    DroppedHandshakes,
    BackendFailures,
    IdleTimeouts,
    Proofs,
    /// Bytes of plaintext from those who connected.
    BytesIn,
    BytesOut,
}

impl Counter {
    pub const ALL: [(Self, &str); 11] = [
        (Self::Accepted, "accepted_total"),
        (Self::RefusedAtLimit, "refused_at_limit_total"),
        (Self::FullHandshakes, "full_handshakes_total"),
        (Self::ResumedHandshakes, "resumed_handshakes_total"),
        (Self::FailedHandshakes, "failed_handshakes_total"),
        (Self::DroppedHandshakes, "dropped_handshakes_total"),
        (Self::BackendFailures, "backend_failures_total"),
        (Self::IdleTimeouts, "idle_timeouts_total"),
        (Self::Proofs, "proofs_total"),
        (Self::BytesIn, "received_bytes_total"),
        (Self::BytesOut, "sent_bytes_total"),
    ];
}

/// Aligned, so that no two workers write to one cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct WorkerMetrics {
    counters: [AtomicU64; Counter::ALL.len()],
    pub open: AtomicUsize,
    pub handshakes: AtomicUsize,
}

impl WorkerMetrics {
    pub fn add(&self, counter: Counter, amount: usize) {
        self.counters[counter as usize].fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }
}

/// When each kind of trouble was last logged.
#[derive(Default)]
pub struct ThrottledLog(Mutex<[Option<Instant>; Counter::ALL.len()]>);

impl ThrottledLog {
    pub fn log(&self, core: &Core, kind: Counter, now: Instant, message: Arguments) {
        let last = &mut self.0.lock()[kind as usize];
        if last.is_none_or(|last| last + QUIET <= now) {
            *last = Some(now);
            core.logs.remark(&Escaped(&message.to_string()).to_string());
        }
    }
}
