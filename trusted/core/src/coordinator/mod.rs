//! An enrolled enclave's dealings with its coordinator: it gets its key and a term, and has its
//! changes recorded.
//!
//! The clock is the host's. It decides only how long to wait, and never what is allowed.

mod connection;

use std::net::TcpStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use donjon_protocol::coordinator::{
    CoordinatorAddress, CoordinatorAnswer, CoordinatorTask, Position, Term,
};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_store::{Coordination, Store};
use parking_lot::{Condvar, Mutex};

use self::connection::CoordinatorConnection;
use crate::common::CommonParts;
use crate::evidence::Attester;
use crate::logs::CoreLogs;

/// For this long after an outage has begun, changes wait. Later ones fail after one try.
const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How often an enclave that changes nothing asks whether it is still the one that may run.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub struct CoordinatorLink {
    logs: &'static CoreLogs,
    /// Held during an exchange, and locked before `state`.
    connection: Mutex<CoordinatorConnection>,
    dialled: mpsc::SyncSender<TcpStream>,
    state: Mutex<ContactState>,
    fenced: Condvar,
}

#[derive(Default)]
struct ContactState {
    /// `None` until this boot's term is on the disk.
    newest: Option<Position>,
    outage: Option<Outage>,
    /// Why this copy must end.
    fence: Option<Fault>,
    is_by_owner: bool,
    is_vouched_for: bool,
    has_recorded: bool,
}

struct Outage {
    since: Instant,
    last_try: Instant,
    cause: Fault,
}

fn unfitting() -> Fault {
    Fault::host("the coordinator gave an answer that does not fit")
}

impl CoordinatorLink {
    pub fn new(
        common: CommonParts,
        address: &'static CoordinatorAddress,
        attester: &'static Attester,
    ) -> Self {
        let (CommonParts { identity, host, logs, .. }, (sender, dialled)) =
            (common, mpsc::sync_channel(1));
        let connection = CoordinatorConnection {
            identity,
            address,
            host,
            attester,
            dialled,
            dials: 0,
            stream: None,
        };
        let (state, fenced) = Default::default();
        Self { logs, connection: connection.into(), dialled: sender, state, fenced }
    }

    /// A connection that nobody waits for is dropped.
    pub fn dialled(&self, socket: TcpStream) {
        let _ = self.dialled.try_send(socket);
    }

    pub fn store_key(&self, salt: Nonce) -> Result<Secret, Fault> {
        match self.noting(self.connection.lock().ask(&CoordinatorTask::Key(salt)))? {
            CoordinatorAnswer::Key(key) => Ok(key),
            _ => Err(unfitting()),
        }
    }

    /// Fences every other copy. A fault of the kind `State` says that this one is not the newest.
    pub fn claim(&self, found: Option<Position>, is_by_owner: bool) -> Result<Term, Fault> {
        let mut state = self.state.lock();
        (state.newest, state.fence, state.is_by_owner) = (None, None, is_by_owner);
        drop(state);
        let task = CoordinatorTask::Claim { found, is_by_owner };
        match self.noting(self.connection.lock().ask(&task))? {
            CoordinatorAnswer::Term(term) => Ok(term),
            _ => Err(unfitting()),
        }
    }

    /// Has the state that this boot has found recorded. It may hold changes that no earlier boot could
    /// have recorded, and whatever runs now will build on them.
    pub fn begin(&self, store: &Store, term: Term) -> Result<(), Fault> {
        store
            .begin_term(term)
            .and_then(|()| self.record())
            .map_err(|fault| Fault::host(fault.message))
    }

    /// See [`Coordination::is_vouched_for`].
    pub fn vouch(&self) {
        self.state.lock().is_vouched_for = true;
    }

    /// Keeps in touch with the coordinator. Returns only when this copy must end, with the reason.
    pub fn await_fence(&self, store: &Store) -> Fault {
        loop {
            let mut state = self.state.lock();
            self.fenced.wait_while_for(&mut state, |it| it.fence.is_none(), HEARTBEAT);
            if let Some(fault) = &state.fence {
                return fault.clone();
            }
            let (has_term, is_by_owner) = (state.newest.is_some(), state.is_by_owner);
            drop(state);
            if has_term {
                let _ = self.record();
                continue;
            }
            match self.claim(store.found_position(), is_by_owner) {
                Ok(term) => _ = self.begin(store, term),
                Err(fault) if fault.kind == FaultKind::State => _ = self.fence(&fault.message),
                Err(_) => {}
            }
        }
    }

    fn fence(&self, why: &str) -> Fault {
        let fault = Fault::interrupted(format!("this copy of the enclave is fenced: {why}"));
        self.state.lock().fence = Some(fault.clone());
        self.fenced.notify_all();
        fault
    }

    /// One try. Threads that have waited for the connection share a failure.
    fn record(&self) -> Result<(), Fault> {
        let arrival = Instant::now();
        let connection = self.connection.try_lock_for(PATIENCE);
        let state = self.state.lock();
        let (mut connection, position) = match (connection, &*state) {
            (_, ContactState { fence: Some(fault), .. }) => return Err(fault.clone()),
            (Some(connection), ContactState { newest: Some(position), outage, .. })
                if outage.as_ref().is_none_or(|it| it.last_try <= arrival) =>
            {
                (connection, position.clone())
            }
            (_, ContactState { outage: Some(outage), .. }) => return Err(outage.cause.clone()),
            _ => return Err(Fault::host("the coordinator has not recorded the state in time")),
        };
        drop(state);
        match self.noting(connection.ask(&CoordinatorTask::Record(position)))? {
            CoordinatorAnswer::Done => {}
            CoordinatorAnswer::Fenced => {
                return Err(self.fence("the coordinator has let another take its place"));
            }
            _ => return Err(unfitting()),
        }
        let mut state = self.state.lock();
        (state.has_recorded, state.is_vouched_for) = (true, false);
        if state.outage.take().is_some() {
            drop(state);
            self.logs.remark("the coordinator is in contact again");
        }
        Ok(())
    }

    /// Begins or prolongs an outage, and logs each new cause.
    fn noting<T>(&self, answer: Result<T, Fault>) -> Result<T, Fault> {
        let Err(cause) = &answer else { return answer };
        let (mut state, now) = (self.state.lock(), Instant::now());
        let is_news = state.outage.as_ref().is_none_or(|it| it.cause.message != cause.message);
        let since = state.outage.as_ref().map_or(now, |it| it.since);
        state.outage = Some(Outage { since, last_try: now, cause: Fault::host(&cause.message) });
        drop(state);
        if is_news {
            self.logs.remark(&cause.message);
        }
        answer
    }
}

impl Coordination for CoordinatorLink {
    fn offer(&self, position: Position) {
        self.state.lock().newest = Some(position);
    }

    fn confirm(&self) -> Result<(), Fault> {
        let mut pause = FIRST_PAUSE;
        loop {
            let Err(fault) = self.record() else { return Ok(()) };
            let state = self.state.lock();
            let is_short = state.outage.as_ref().is_some_and(|it| it.since.elapsed() < PATIENCE);
            if state.fence.is_some() || !is_short {
                return Err(fault);
            }
            drop(state);
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
        }
    }

    fn try_confirm(&self) -> Result<(), Fault> {
        let outage = self.state.lock().outage.as_ref().map(|it| it.cause.clone());
        outage.map_or_else(|| self.record(), Err)
    }

    fn await_contact(&self) -> Result<(), Fault> {
        let state = self.state.lock();
        let is_in_contact = state.outage.is_none() && state.fence.is_none();
        drop(state);
        if is_in_contact { Ok(()) } else { self.confirm() }
    }

    fn has_recorded(&self) -> bool {
        self.state.lock().has_recorded
    }

    fn is_vouched_for(&self) -> bool {
        self.state.lock().is_vouched_for
    }
}
