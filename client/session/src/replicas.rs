//! Spreads a caller's sessions over replicas, and passes over those that do not answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use donjon_protocol::crypto::random;
use parking_lot::Mutex;

use crate::caller::EnclaveRoute;
use crate::endpoint::RESTART_PATIENCE;
use crate::{Error, Result, Session};

/// For this long after it has failed, a replica is tried last.
const TRIED_LAST_FOR: Duration = Duration::from_secs(10);

pub struct Replicas {
    /// The serial number of the roster that lists these replicas.
    pub serial: u64,
    routes: Vec<(EnclaveRoute, Mutex<Option<Instant>>)>,
    turn: AtomicUsize,
}

impl Replicas {
    pub fn new(serial: u64, routes: impl Iterator<Item = EnclaveRoute>) -> Arc<Self> {
        let routes = routes.map(|route| (route, Mutex::default())).collect();
        // Start at random. Otherwise a program with a caller in each thread would send them all to
        // one replica.
        let turn = usize::from(u16::from_le_bytes(random())).into();
        Arc::new(Self { serial, routes, turn })
    }

    /// Never waits for a lock, because another thread may have held it during a fork.
    pub fn connect(&self) -> Result<Session> {
        let deadline = Instant::now() + RESTART_PATIENCE;
        // A server's forked workers all inherit the same counter, so the process id spreads them.
        let turn = self.turn.fetch_add(1, Relaxed) + std::process::id() as usize;
        let mut order: Vec<_> = self.routes.iter().collect();
        order.rotate_left(turn % self.routes.len().max(1));
        order.sort_by_cached_key(|(_, failed)| {
            failed.try_lock().and_then(|it| *it).filter(|at| at.elapsed() < TRIED_LAST_FOR)
        });
        loop {
            let (mut errors, mut last_resort) = (Vec::new(), None);
            for (route, failed) in &order {
                match route.connect() {
                    Ok(session) if session.roster().is_some() => return Ok(session),
                    // This replica has been expelled, or has no grant for this caller.
                    Ok(session) => last_resort = Some(session),
                    Err(error) => errors.push(error),
                }
                failed.try_lock().iter_mut().for_each(|it| **it = Some(Instant::now()));
            }
            if let Some(session) = last_resort {
                return Ok(session);
            }
            if !errors.iter().any(Error::is_interruption) || Instant::now() > deadline {
                return Err(errors.into_iter().next().unwrap_or_else(Error::unexpected));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
