//! The sessions that a program keeps with one enclave, and the rules for using one again.
//!
//! A [`SessionPool`] takes no lock, starts no thread, never waits and never connects by itself. Its
//! users differ in just those things: the PKCS#11 module keeps each pool under a lock that survives
//! a fork, the NIF connects on threads of its own, and the Rust and Lua clients share no pool.
//!
//! The pool never sends a request again, because an interrupted one may have taken effect. A user
//! that knows that its request changes nothing may repeat it under [`Retries`].

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use donjon_protocol::fault::FaultKind;

use crate::{Error, Result, Session};

/// No enclave restarts faster than this, so a session that was used more recently is not probed.
const RECENT: Duration = Duration::from_millis(1);

/// How a request ended. The outer error is the session's, and the inner one is the request's own.
pub type Exchange<T> = Result<Result<T>>;

#[derive(Clone, Copy)]
pub struct PoolRules {
    /// Counts both idle and leased sessions.
    pub max_sessions: usize,
    /// Whether to check, before an idle session is used, that it was not inherited over a fork.
    /// An inherited session refuses to send in any case; with the check it is replaced instead.
    pub checks_for_fork: bool,
    /// If set, an idle session is probed before it is used, and replaced if the enclave has hung up
    /// or has sent a message. The probe does not wait, and ignores a message larger than this.
    pub probe_limit: Option<usize>,
}

pub struct SessionPool {
    rules: PoolRules,
    /// The most recently used session is last.
    idle: Vec<IdleSession>,
    leased: usize,
    /// Tells this pool's leases from those of another pool, or of this one before a reset.
    generation: u64,
}

struct IdleSession {
    /// Boxed because a session is large, and moves in and out of the pool for each request.
    session: Box<Session>,
    /// `None` in a pool that does not probe, which then need not read the clock.
    since: Option<Instant>,
}

/// One of a pool's places, with or without a session. The place stays taken until the lease is
/// passed to [`SessionPool::give_back`].
#[must_use]
pub struct SessionLease {
    session: Option<Box<Session>>,
    generation: u64,
}

impl SessionPool {
    pub fn new(rules: PoolRules) -> Self {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        let generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
        Self { rules, idle: Vec::new(), leased: 0, generation }
    }

    /// Whether there is neither an idle session nor a lease.
    pub fn is_empty(&self) -> bool {
        self.idle.is_empty() && self.leased == 0
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.idle.len() + self.leased < self.rules.max_sessions
    }

    /// Keeps a session for later, or closes it if the pool is full.
    pub fn add(&mut self, session: Box<Session>) {
        if self.has_room() {
            let since = self.rules.probe_limit.map(|_| Instant::now());
            self.idle.push(IdleSession { session, since });
        }
    }

    /// Removes an idle session that is still usable, and closes those that it finds are not.
    pub fn take(&mut self) -> Option<Box<Session>> {
        std::iter::from_fn(|| self.idle.pop()).find_map(|idle| idle.if_usable(self.rules))
    }

    /// Does `work` in an idle session, or else in a new one. This is for a pool that is not shared.
    /// It takes no lease, so a panic in `work` costs the session and leaves its place free.
    pub fn run<T>(
        &mut self,
        connect: impl FnOnce() -> Result<Session>,
        work: impl FnOnce(&mut Session) -> Exchange<T>,
    ) -> Result<T> {
        let mut session = self.take().map_or_else(|| connect().map(Box::new), Ok)?;
        let exchange = work(&mut session);
        if spares_session(&exchange) {
            self.add(session);
        }
        exchange?
    }

    /// Leases an idle session, or else an empty place. `None` if all places are leased.
    pub fn lease(&mut self) -> Option<SessionLease> {
        self.lease_idle().or_else(|| self.has_room().then(|| self.lend(None)))
    }

    /// Leases an idle session, if a usable one is there.
    pub fn lease_idle(&mut self) -> Option<SessionLease> {
        self.take().map(|session| self.lend(Some(session)))
    }

    fn lend(&mut self, session: Option<Box<Session>>) -> SessionLease {
        self.leased += 1;
        SessionLease { session, generation: self.generation }
    }

    /// Frees the lease's place and keeps its session. A lease from before a reset is only dropped.
    pub fn give_back(&mut self, lease: SessionLease) {
        if lease.generation == self.generation {
            self.leased -= 1;
            if let Some(session) = lease.session {
                self.add(session);
            }
        }
    }

    /// For when a session has been lost: the idle ones most likely lead to the same dead enclave,
    /// and each of them could be slow to fail.
    pub fn close_idle(&mut self) {
        self.idle.clear();
    }

    /// Closes the idle sessions that this process has inherited over a fork.
    pub fn close_inherited(&mut self) {
        self.idle.retain(|idle| !idle.session.is_inherited());
    }

    /// Closes the sessions that have been idle for `time`, except the most recently used one. Only
    /// a pool that probes knows for how long its sessions have been idle.
    pub fn close_spare(&mut self, time: Duration) {
        let is_old = |idle: &&IdleSession| idle.since.is_some_and(|since| since.elapsed() >= time);
        let old = self.idle.iter().take_while(is_old).count();
        self.idle.drain(..old.min(self.idle.len().saturating_sub(1)));
    }

    /// Closes the idle sessions and frees every place. Leased sessions close as they come back.
    pub fn reset(&mut self) {
        *self = Self::new(self.rules);
    }
}

impl IdleSession {
    fn if_usable(self, rules: PoolRules) -> Option<Box<Session>> {
        let Self { mut session, since } = self;
        if rules.checks_for_fork && session.is_inherited() {
            return None;
        }
        let probe = rules.probe_limit.filter(|_| since.is_none_or(|it| it.elapsed() >= RECENT));
        let is_quiet = |limit| matches!(session.poll_small(Duration::ZERO, limit), Ok(None));
        probe.is_none_or(is_quiet).then_some(session)
    }
}

impl SessionLease {
    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }

    pub fn fill(&mut self, session: Session) {
        self.session = Some(Box::new(session));
    }

    /// Closes the session, and keeps the place.
    pub fn close(&mut self) {
        self.session = None;
    }

    /// Fails if the lease is empty.
    pub fn session(&mut self) -> Result<&mut Session> {
        self.session.as_deref_mut().ok_or_else(|| Error::lost("it was closed"))
    }

    /// Gives a request's result, and closes the session unless it can carry another request.
    pub fn settle<T>(&mut self, exchange: Exchange<T>) -> Result<T> {
        if !spares_session(&exchange) {
            self.close();
        }
        exchange?
    }
}

/// A session is used again only if the enclave answered on it, and did not say that it is ending.
fn spares_session<T>(exchange: &Exchange<T>) -> bool {
    exchange.as_ref().is_ok_and(|answer| !answer.as_ref().is_err_and(Error::is_interruption))
}

/// For a result that does not say whether its error is the session's or the request's, as those of
/// [`Session::ask`] do not. Only the kinds of fault that concern one request count as the request's.
pub fn attribute_error<T>(result: Result<T>) -> Exchange<T> {
    use FaultKind::{Failed, Missing, Taken};
    match result {
        Err(Error::Enclave(fault)) if matches!(fault.kind, Failed | Missing | Taken) => {
            Ok(Err(fault.into()))
        }
        other => other.map(Ok),
    }
}

/// How often an interrupted request may be sent again. Use it only for a request that changes
/// nothing. Each new session may be with another replica.
pub struct Retries {
    left: usize,
    deadline: Option<Instant>,
}

impl Retries {
    pub fn at_most(count: usize) -> Self {
        Self { left: count, deadline: None }
    }

    /// No retry begins later than `time` from now.
    pub fn within(self, time: Duration) -> Self {
        Self { deadline: Some(Instant::now() + time), ..self }
    }

    /// Whether to try again after `result`. If so, one retry is used up.
    pub fn allow<T>(&mut self, result: &Result<T>) -> bool {
        let is_allowed = result.as_ref().is_err_and(Error::is_interruption)
            && self.left > 0
            && self.deadline.is_none_or(|deadline| Instant::now() < deadline);
        self.left -= usize::from(is_allowed);
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use donjon_protocol::fault::Fault;

    use super::*;

    fn pool(max_sessions: usize) -> SessionPool {
        SessionPool::new(PoolRules { max_sessions, checks_for_fork: true, probe_limit: None })
    }

    fn lost() -> Result<()> {
        Err(Error::lost("it was closed"))
    }

    #[test]
    fn a_full_pool_lends_again_once_a_lease_is_back() {
        let mut pool = pool(2);
        let [first, _second] = [pool.lease(), pool.lease()].map(Option::unwrap);
        assert!(pool.lease().is_none());
        pool.give_back(first);
        assert!(pool.lease_idle().is_none());
        assert!(pool.lease().is_some());
    }

    #[test]
    fn a_lease_from_before_a_reset_or_from_another_pool_frees_no_place() {
        let (mut pool, foreign) = (pool(1), pool(1).lease().unwrap());
        let earlier = pool.lease().unwrap();
        pool.reset();
        let _current = pool.lease().unwrap();
        pool.give_back(earlier);
        pool.give_back(foreign);
        assert!(!pool.has_room());
    }

    #[test]
    fn only_an_answer_that_is_no_interruption_spares_the_session() {
        let fault = |fault: Fault| Err::<(), _>(Error::from(fault));
        assert!(spares_session(&Ok(Ok(()))));
        assert!(spares_session(&Ok(fault(Fault::refused("not this key")))));
        assert!(!spares_session(&Ok(lost())));
        assert!(spares_session(&attribute_error(fault(Fault::missing("no such key")))));
        assert!(!spares_session(&attribute_error(fault(Fault::refused("revoked")))));
        assert!(!spares_session(&attribute_error(fault(Fault::limit("no answer yet")))));
    }

    #[test]
    fn only_interruptions_are_retried_and_only_within_the_limits() {
        let mut retries = Retries::at_most(2);
        assert!(!retries.allow(&Ok(())));
        assert!(!retries.allow::<()>(&Err(Fault::failed("it raised an error").into())));
        assert_eq!([(); 3].map(|()| retries.allow(&lost())), [true, true, false]);
        assert!(!Retries::at_most(2).within(Duration::ZERO).allow(&lost()));
    }
}
