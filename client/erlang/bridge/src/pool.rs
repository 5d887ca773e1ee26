//! Sessions with one enclave, shared by any number of callers.
//!
//! A session carries one request at a time, so a slow call holds up no other. A caller first tries
//! on its own thread, briefly. What takes longer goes to a thread of the pool.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use donjon_protocol::session::{Answer, Request};
use donjon_session::{Caller, Session};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Failure;

/// Half of what an enclave allows one token.
const MOST_SESSIONS: usize = 16;
/// Larger answers are not decoded on the caller's thread.
const SMALL_ANSWER: usize = 4096;
/// No enclave restarts faster than this, so a session used since need not be checked.
const FRESH: Duration = Duration::from_millis(1);
/// How often a thread looks whether its caller still waits.
const GLANCE: Duration = Duration::from_millis(50);
/// How long spare threads and sessions are kept.
const LINGER: Duration = Duration::from_secs(2);

pub type Outcome = Result<Answer, Failure>;

/// Whoever wants an outcome that was not there at once.
pub trait Waiter: Send {
    fn is_waiting(&self) -> bool;
    /// Runs on a thread of the pool.
    fn answer(self: Box<Self>, outcome: Outcome);
}

pub enum Attempt {
    Done(Outcome),
    /// For [`Pool::finish`].
    Pending(Pending),
}

pub struct Pending(Stage);

enum Stage {
    /// Without a request, all that is wanted is a live session.
    Unsent(Option<Box<Request>>),
    Sent(Box<Session>),
}

impl Pending {
    pub fn unsent(request: Request) -> Self {
        Self(Stage::Unsent(Some(request.into())))
    }

    /// Answered by `Done` once there is an attested session.
    pub fn connection() -> Self {
        Self(Stage::Unsent(None))
    }
}

pub struct Pool {
    caller: Mutex<Caller>,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    /// With the time of their last use, the latest last.
    idle: Vec<(Box<Session>, Instant)>,
    /// Idle or in use.
    open: usize,
    /// One at a time, so that short calls share few sessions.
    connecting: bool,
    /// A connection failed beside live sessions: the next waits until then.
    calm_until: Option<Instant>,
    unsent: VecDeque<(Option<Request>, Box<dyn Waiter>)>,
    sent: VecDeque<(Box<Session>, Box<dyn Waiter>)>,
    threads: usize,
}

impl State {
    fn may_connect(&self) -> bool {
        !self.connecting
            && self.open < MOST_SESSIONS
            && (self.open == 0 || self.calm_until.is_none_or(|end| end < Instant::now()))
    }

    fn has_work(&self) -> bool {
        !self.sent.is_empty()
            || !self.unsent.is_empty() && (!self.idle.is_empty() || self.may_connect())
    }

    /// An idle session whose enclave has not gone meanwhile.
    fn take_session(&mut self) -> Option<Box<Session>> {
        while let Some((mut session, used)) = self.idle.pop() {
            let is_quiet =
                |it: &mut Session| matches!(it.poll_small(Duration::ZERO, SMALL_ANSWER), Ok(None));
            if used.elapsed() < FRESH || is_quiet(&mut session) {
                return Some(session);
            }
            self.open -= 1;
        }
        None
    }
}

impl Pool {
    pub fn new(caller: Caller) -> Arc<Self> {
        Arc::new(Self { caller: caller.into(), state: Mutex::default(), work: Condvar::new() })
    }

    /// For the sessions to come.
    pub fn renew(&self, caller: Caller) {
        *self.caller.lock() = caller;
    }

    /// Takes about `patience` at most, if the request is small.
    pub fn attempt(self: &Arc<Self>, request: Request, patience: Duration) -> Attempt {
        let mut state = self.state.lock();
        let session = if state.unsent.is_empty() { state.take_session() } else { None };
        drop(state);
        let Some(mut session) = session else { return Attempt::Pending(Pending::unsent(request)) };
        match session.submit(request).and_then(|_| session.poll_small(patience, SMALL_ANSWER)) {
            Ok(None) => Attempt::Pending(Pending(Stage::Sent(session))),
            Ok(Some((_, answer))) => Attempt::Done(self.conclude(session, Ok(answer))),
            Err(error) => Attempt::Done(self.conclude(session, Err(error.into()))),
        }
    }

    /// Returns at once. The waiter is answered, unless it stops waiting.
    pub fn finish(self: &Arc<Self>, pending: Pending, waiter: Box<dyn Waiter>) {
        let mut state = self.state.lock();
        match pending.0 {
            Stage::Sent(session) => state.sent.push_back((session, waiter)),
            Stage::Unsent(request) => {
                // Calls that hang must not make those behind them pile up.
                while state.unsent.front().is_some_and(|(_, waiter)| !waiter.is_waiting()) {
                    let abandoned = state.unsent.pop_front();
                    MutexGuard::unlocked(&mut state, || drop(abandoned));
                }
                state.unsent.push_back((request.map(|it| *it), waiter));
            }
        }
        self.rouse(&mut state);
    }

    /// Takes a session back. An outer error is the session's, and an inner one the request's.
    fn conclude(
        self: &Arc<Self>,
        session: Box<Session>,
        ended: Result<donjon_session::Result<Answer>, Failure>,
    ) -> Outcome {
        let is_sound =
            ended.as_ref().is_ok_and(|it| !it.as_ref().is_err_and(|e| e.is_interruption()));
        let mut state = self.state.lock();
        if is_sound {
            state.idle.push((session, Instant::now()));
        } else {
            // The others lead to the same enclave, which may be dead or cut off.
            state.open -= 1 + state.idle.len();
            state.idle.clear();
        }
        self.rouse(&mut state);
        drop(state);
        Ok(ended??)
    }

    fn rouse(self: &Arc<Self>, state: &mut State) {
        if state.has_work() && !self.work.notify_one() && state.threads <= MOST_SESSIONS {
            let pool = self.clone();
            let thread = std::thread::Builder::new().name("donjon-pool".into());
            // Without a thread, the work waits for another's turn or for its timeout.
            state.threads += usize::from(thread.spawn(move || pool.serve()).is_ok());
        }
    }

    fn serve(self: &Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            if let Some((session, waiter)) = state.sent.pop_front() {
                MutexGuard::unlocked(&mut state, || self.await_answer(session, waiter));
            } else if state.has_work() {
                match state.take_session() {
                    Some(session) => {
                        let (request, waiter) = state.unsent.pop_front().expect("there is work");
                        self.rouse(&mut state);
                        MutexGuard::unlocked(&mut state, || self.send(session, request, waiter));
                    }
                    None if state.may_connect() => self.connect(&mut state),
                    None => {}
                }
            } else if self.work.wait_for(&mut state, LINGER).timed_out()
                && state.sent.is_empty()
                && state.unsent.is_empty()
            {
                while state.idle.len() > 1 && state.idle[0].1.elapsed() >= LINGER / 2 {
                    state.idle.remove(0);
                    state.open -= 1;
                }
                state.threads -= 1;
                return;
            }
        }
    }

    /// No call is tied to a connection that is being made: it may have to wait for a seat.
    fn connect(&self, state: &mut MutexGuard<State>) {
        state.connecting = true;
        let connected = MutexGuard::unlocked(state, || {
            let caller = self.caller.lock().clone();
            caller.connect()
        });
        state.connecting = false;
        match connected {
            Ok(session) => {
                state.open += 1;
                state.idle.push((session.into(), Instant::now()));
            }
            Err(_) if state.open > 0 => state.calm_until = Some(Instant::now() + LINGER),
            Err(error) => {
                let (failure, unsent) = (Failure::from(error), std::mem::take(&mut state.unsent));
                MutexGuard::unlocked(state, || {
                    unsent.into_iter().for_each(|(_, waiter)| waiter.answer(Err(failure.clone())));
                });
            }
        }
    }

    fn send(
        self: &Arc<Self>,
        mut session: Box<Session>,
        request: Option<Request>,
        waiter: Box<dyn Waiter>,
    ) {
        match request.filter(|_| waiter.is_waiting()).map(|request| session.submit(request)) {
            None => waiter.answer(self.conclude(session, Ok(Ok(Answer::Done)))),
            Some(Ok(_)) => self.await_answer(session, waiter),
            Some(Err(error)) => waiter.answer(self.conclude(session, Err(error.into()))),
        }
    }

    fn await_answer(self: &Arc<Self>, mut session: Box<Session>, waiter: Box<dyn Waiter>) {
        let ended = loop {
            match session.poll(GLANCE) {
                Ok(Some((_, answer))) => break Ok(answer),
                Ok(None) if waiter.is_waiting() => {}
                Ok(None) => break Err(Failure::new("interrupted", "the caller has gone")),
                Err(error) => break Err(error.into()),
            }
        };
        waiter.answer(self.conclude(session, ended));
    }
}
