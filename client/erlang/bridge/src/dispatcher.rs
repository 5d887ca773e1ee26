//! Carries the requests of any number of callers to one enclave, and blocks none of them for long.
//!
//! A session carries one request at a time, so a slow call holds up no other. A caller first tries
//! briefly on its own thread. Whatever takes longer, connecting included, goes to a worker thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_protocol::session::{Answer, Request};
use donjon_session::pool::{Exchange, PoolRules, SessionLease, SessionPool};
use donjon_session::{Caller, Error};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::ErrorReason;

/// Half of what an enclave allows one token.
const MAX_SESSIONS: usize = 16;
/// Larger answers are not decoded on the caller's thread.
const SMALL_ANSWER: usize = 4096;
/// Neither the BEAM nor the node goes on running in a forked child.
const POOL_RULES: PoolRules = PoolRules {
    max_sessions: MAX_SESSIONS,
    checks_for_fork: false,
    probe_limit: Some(SMALL_ANSWER),
};
/// How often a worker checks whether its caller still waits.
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How long spare workers and sessions are kept.
const LINGER: Duration = Duration::from_secs(2);

pub type RequestOutcome = Result<Answer, ErrorReason>;

/// A caller whose answer was not there at once.
pub trait WaitingCaller: Send {
    fn is_waiting(&self) -> bool;
    /// Runs on a worker thread.
    fn answer(self: Box<Self>, outcome: RequestOutcome);
}

pub enum Attempt {
    Done(RequestOutcome),
    /// Pass it to [`Dispatcher::finish`].
    Pending(PendingRequest),
}

pub struct PendingRequest(RequestStage);

enum RequestStage {
    /// Without a request, the caller only waits for a live session.
    Unsent(Option<Box<Request>>),
    Sent(SessionLease),
}

impl PendingRequest {
    pub fn unsent(request: Request) -> Self {
        Self(RequestStage::Unsent(Some(request.into())))
    }

    /// Is answered by `Done` once there is an attested session.
    pub fn connection() -> Self {
        Self(RequestStage::Unsent(None))
    }
}

pub struct Dispatcher {
    caller: Mutex<Caller>,
    state: Mutex<DispatchState>,
    work: Condvar,
}

struct DispatchState {
    pool: SessionPool,
    /// Only one session is opened at a time, so that short calls share few sessions.
    connecting: bool,
    /// Set when connecting fails although other sessions are open. The next try waits until then.
    back_off_until: Option<Instant>,
    unsent: VecDeque<(Option<Request>, Box<dyn WaitingCaller>)>,
    sent: VecDeque<(SessionLease, Box<dyn WaitingCaller>)>,
    workers: usize,
}

impl DispatchState {
    fn may_connect(&self) -> bool {
        !self.connecting
            && self.pool.has_room()
            && (self.pool.is_empty() || self.back_off_until.is_none_or(|end| end < Instant::now()))
    }

    fn has_work(&self) -> bool {
        !self.sent.is_empty()
            || !self.unsent.is_empty() && (self.pool.has_idle() || self.may_connect())
    }
}

impl Dispatcher {
    pub fn new(caller: Caller) -> Arc<Self> {
        let state = DispatchState {
            pool: SessionPool::new(POOL_RULES),
            connecting: false,
            back_off_until: None,
            unsent: VecDeque::new(),
            sent: VecDeque::new(),
            workers: 0,
        };
        Arc::new(Self { caller: caller.into(), state: state.into(), work: Condvar::new() })
    }

    /// Later sessions are opened as this caller. Those that are open stay.
    pub fn set_caller(&self, caller: Caller) {
        *self.caller.lock() = caller;
    }

    /// Takes about `patience` at most, if the request is small.
    pub fn attempt(self: &Arc<Self>, request: Request, patience: Duration) -> Attempt {
        let mut state = self.state.lock();
        let lease = if state.unsent.is_empty() { state.pool.lease_idle() } else { None };
        drop(state);
        let Some(mut lease) = lease else {
            return Attempt::Pending(PendingRequest::unsent(request));
        };
        let polled = lease.session().and_then(|session| {
            session.submit(request)?;
            session.poll_small(patience, SMALL_ANSWER)
        });
        match polled {
            Ok(None) => Attempt::Pending(PendingRequest(RequestStage::Sent(lease))),
            Ok(Some((_, answer))) => Attempt::Done(self.conclude(lease, Ok(answer))),
            Err(error) => Attempt::Done(self.conclude(lease, Err(error))),
        }
    }

    /// Returns at once. The waiter is answered later, unless it stops waiting.
    pub fn finish(self: &Arc<Self>, pending: PendingRequest, waiter: Box<dyn WaitingCaller>) {
        let mut state = self.state.lock();
        match pending.0 {
            RequestStage::Sent(lease) => state.sent.push_back((lease, waiter)),
            RequestStage::Unsent(request) => {
                // While calls hang, abandoned requests must not pile up behind them.
                while state.unsent.front().is_some_and(|(_, waiter)| !waiter.is_waiting()) {
                    let abandoned = state.unsent.pop_front();
                    MutexGuard::unlocked(&mut state, || drop(abandoned));
                }
                state.unsent.push_back((request.map(|it| *it), waiter));
            }
        }
        self.wake_worker(&mut state);
    }

    /// Ends a request, and gives its lease back.
    fn conclude(
        self: &Arc<Self>,
        mut lease: SessionLease,
        exchange: Exchange<Answer>,
    ) -> RequestOutcome {
        let answer = lease.settle(exchange);
        let mut state = self.state.lock();
        if !lease.has_session() {
            state.pool.close_idle();
        }
        state.pool.give_back(lease);
        self.wake_worker(&mut state);
        drop(state);
        Ok(answer?)
    }

    /// Starts a worker if there is work and none is asleep.
    fn wake_worker(self: &Arc<Self>, state: &mut DispatchState) {
        if state.has_work() && !self.work.notify_one() && state.workers <= MAX_SESSIONS {
            let dispatcher = self.clone();
            let thread = std::thread::Builder::new().name("donjon-pool".into());
            // If no thread can be started, the work waits for another worker or for its timeout.
            state.workers += usize::from(thread.spawn(move || dispatcher.run_worker()).is_ok());
        }
    }

    fn run_worker(self: &Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if let Some((lease, waiter)) = state.sent.pop_front() {
                MutexGuard::unlocked(&mut state, || self.await_answer(lease, waiter));
            } else if state.has_work() {
                match state.pool.lease_idle() {
                    Some(lease) => {
                        let (request, waiter) = state.unsent.pop_front().expect("there is work");
                        self.wake_worker(&mut state);
                        MutexGuard::unlocked(&mut state, || self.send(lease, request, waiter));
                    }
                    None if state.may_connect() => self.connect(&mut state),
                    None => {}
                }
            } else if self.work.wait_for(&mut state, LINGER).timed_out()
                && state.sent.is_empty()
                && state.unsent.is_empty()
            {
                state.pool.close_spare(LINGER / 2);
                state.workers -= 1;
                return;
            }
        }
    }

    /// No request is tied to the new session, because a full enclave may be slow to admit it.
    fn connect(&self, state: &mut MutexGuard<DispatchState>) {
        state.connecting = true;
        let connected = MutexGuard::unlocked(state, || {
            let caller = self.caller.lock().clone();
            caller.connect()
        });
        state.connecting = false;
        match connected {
            Ok(session) => state.pool.add(session.into()),
            Err(_) if !state.pool.is_empty() => {
                state.back_off_until = Some(Instant::now() + LINGER);
            }
            Err(error) => {
                let (failure, unsent) =
                    (ErrorReason::from(error), std::mem::take(&mut state.unsent));
                MutexGuard::unlocked(state, || {
                    unsent.into_iter().for_each(|(_, waiter)| waiter.answer(Err(failure.clone())));
                });
            }
        }
    }

    fn send(
        self: &Arc<Self>,
        mut lease: SessionLease,
        request: Option<Request>,
        waiter: Box<dyn WaitingCaller>,
    ) {
        let request = request.filter(|_| waiter.is_waiting());
        match request.map(|request| lease.session()?.submit(request)) {
            None => waiter.answer(self.conclude(lease, Ok(Ok(Answer::Done)))),
            Some(Ok(_)) => self.await_answer(lease, waiter),
            Some(Err(error)) => waiter.answer(self.conclude(lease, Err(error))),
        }
    }

    fn await_answer(self: &Arc<Self>, mut lease: SessionLease, waiter: Box<dyn WaitingCaller>) {
        let exchange = loop {
            match lease.session().and_then(|session| session.poll(CANCEL_CHECK_INTERVAL)) {
                Ok(Some((_, answer))) => break Ok(answer),
                Ok(None) if waiter.is_waiting() => {}
                Ok(None) => break Err(Error::Lost("the caller has gone".into())),
                Err(error) => break Err(error),
            }
        };
        waiter.answer(self.conclude(lease, exchange));
    }
}
