//! The enclave's shared state, and the threads that keep it going.

use std::io::PipeWriter;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use donjon_platform::{Host, Incoming, Notices, Platform};
use donjon_protocol::control::{Ask, Phase, Reply};
use donjon_protocol::crypto::{Signed, Statement};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{IDENTITY_VARIABLE, Identity};
use donjon_protocol::session::{MAX_MESSAGE, Status};
use donjon_protocol::state::Mark;
use parking_lot::{Condvar, Mutex};

use crate::access::{Access, Caller};
use crate::audit::Audit;
use crate::cluster::Cluster;
use crate::folder::Folder;
use crate::gate::Gate;
use crate::logs::Logs;
use crate::run::Run;
use crate::seats::Seats;
use crate::signer::Signer;
use crate::stdio::Stdio;
use crate::store::{Sealed, Store};
use crate::{Deployment, Image, spawn, unlock};

/// How long logs, audit entries and unsynced writes wait in memory before they are sealed.
const SEALING_DELAY: Duration = Duration::from_secs(1);

static ENCLAVE: OnceLock<Enclave> = OnceLock::new();

/// Sets the enclave up, takes over the standard streams, and lets sessions in. If any of that
/// fails, the process ends.
pub fn main(image: &'static dyn Image) -> &'static Enclave {
    match (Enclave::start(image).and_then(Enclave::serve), ENCLAVE.get()) {
        (Ok(()), _) => enclave(),
        (Err(fault), Some(enclave)) => enclave.abort(fault),
        (Err(fault), None) => {
            eprintln!("{fault}");
            image.terminate(1)
        }
    }
}

/// It is there before any method of the image is called.
pub fn enclave() -> &'static Enclave {
    ENCLAVE.get().expect("the enclave has started")
}

/// For code that can also run before [`main`].
pub fn started() -> Option<&'static Enclave> {
    ENCLAVE.get()
}

pub struct Enclave {
    pub identity: Identity,
    pub folder: Folder,
    pub cluster: Cluster,
    pub(crate) image: &'static dyn Image,
    pub(crate) platform: Box<dyn Platform>,
    pub(crate) host: Arc<Host>,
    pub(crate) signer: Signer,
    pub(crate) gate: Gate,
    pub(crate) seats: Seats,
    pub(crate) access: Access,
    pub(crate) audit: Audit,
    pub(crate) logs: Logs,
    pub(crate) store: OnceLock<Store>,
    pub(crate) deployments: Mutex<Vec<Deployment>>,
    pub(crate) run: OnceLock<Run>,
    pub(crate) stdin: Mutex<Option<PipeWriter>>,
    pub(crate) unlocking: Mutex<()>,
    pub(crate) deploying: Mutex<()>,
    /// Held while a workload arrives. An exit waits for it, or a crash loop could not be mended.
    pub(crate) uploading: Mutex<()>,
    /// Set once an exit has been asked for.
    pub(crate) ending: OnceLock<Phase>,
    /// Set once it ends at once, so that a client that comes back waits for the next one.
    pub(crate) aborting: OnceLock<()>,
    pub(crate) stdio: Stdio,
    state: Mutex<State>,
    state_changed: Condvar,
    pub(crate) unsealed: mpsc::SyncSender<()>,
}

#[derive(Clone)]
pub(crate) enum State {
    Empty,
    Locked { sealed: Sealed, reason: &'static str },
    Broken(Fault),
    Booting,
    Running,
}

impl Enclave {
    /// Sets the enclave up and takes over the standard streams. Nothing is served until
    /// [`Enclave::serve`].
    fn start(image: &'static dyn Image) -> Result<&'static Self, Fault> {
        let identity = std::env::var(IDENTITY_VARIABLE).map_err(Fault::host)?;
        let identity = Identity::from_hex(&identity).map_err(Fault::host)?;
        let platform = donjon_platform::select(identity.platform);
        platform.confine()?;
        let (notices, host) = Notices::open(identity.platform).map_err(Fault::host)?;
        let (signer, gate) = (Signer::generate()?, Gate::new()?);
        let (stdio, stdin) = Stdio::capture().map_err(Fault::host)?;
        let (unsealed, work) = mpsc::sync_channel(1);
        let request_limit = MAX_MESSAGE.min(identity.limits.memory as usize / 4);
        let seats = Seats::new(identity.owner, platform.seats(), request_limit);
        let enclave = ENCLAVE.get_or_init(|| Self {
            cluster: Cluster::default(),
            folder: Folder::new(unsealed.clone()),
            image,
            platform,
            host: host.into(),
            signer,
            gate,
            seats,
            access: Access::new(&identity),
            audit: Audit::default(),
            logs: Logs::default(),
            store: OnceLock::new(),
            deployments: Mutex::default(),
            run: OnceLock::new(),
            stdin: Some(stdin).into(),
            unlocking: Mutex::default(),
            deploying: Mutex::default(),
            uploading: Mutex::default(),
            ending: OnceLock::new(),
            aborting: OnceLock::new(),
            stdio,
            state: State::Booting.into(),
            state_changed: Condvar::new(),
            unsealed,
            identity,
        });
        spawn("donjon-host", move || enclave.heed(notices))?;
        spawn("donjon-output", move || {
            loop {
                enclave.stdio.wait_for_output();
                enclave.drain_output();
            }
        })?;
        if enclave.identity.name.is_some() {
            spawn("donjon-sealer", move || enclave.seal_in_background(&work))?;
        }
        Ok(enclave)
    }

    /// Opens the sealed store if there is one, and lets sessions in.
    fn serve(&'static self) -> Result<(), Fault> {
        if self.identity.name.is_some() {
            self.note_own("boot", &self.identity.digest().to_string());
            unlock::unattended(self);
        } else {
            self.enter(State::Running);
        }
        spawn("donjon-gate", move || self.gate.serve(self))
    }

    fn heed(&'static self, mut notices: Notices) {
        loop {
            match notices.receive() {
                Ok(Incoming::Connection(socket)) => self.gate.admit(socket),
                Ok(Incoming::Dialled(socket, ticket)) => self.image.dialled(ticket, socket.into()),
                Ok(Incoming::Stop) => self.shut_down(Phase::Stopped),
                Ok(Incoming::Abort(fault)) => self.abort_for_host(&fault),
                Err(_) => self.abort(Fault::interrupted("the launcher has gone")),
            }
        }
    }

    fn seal_in_background(&self, work: &mpsc::Receiver<()>) {
        for () in work {
            std::thread::sleep(SEALING_DELAY);
            let _ = work.try_recv();
            match self.flush() {
                Ok(()) => self.store.get().into_iter().for_each(|it| self.folder.compact(it)),
                Err(_) => drop(self.unsealed.try_send(())),
            }
        }
    }

    /// Seals all that waits in memory.
    pub(crate) fn flush(&self) -> Result<(), Fault> {
        let Some(store) = self.store.get() else { return Ok(()) };
        self.folder.sync(store).and(self.audit.flush(store)).and(self.logs.flush(store))
    }

    /// What the host does not take now stays in memory for the next try.
    pub(crate) fn flush_audit(&self) {
        let _ = self.store.get().map(|store| self.audit.flush(store));
    }

    pub(crate) fn note(&self, caller: &Caller, operation: &str, target: &str, allowed: bool) {
        self.audit.note(caller.name(), operation, target, allowed);
        let _ = self.unsealed.try_send(());
    }

    pub(crate) fn note_own(&self, operation: &str, target: &str) {
        self.audit.note("(enclave)", operation, target, true);
        let _ = self.unsealed.try_send(());
    }

    /// Adds a line of Donjon's own to the log.
    pub fn remark(&self, line: &str) {
        self.logs.write(format!("donjon: {line}\n").as_bytes());
        let _ = self.unsealed.try_send(());
    }

    pub(crate) fn drain_output(&self) {
        self.stdio.drain(|stream, bytes| self.print(stream, bytes));
    }

    pub(crate) fn state(&self) -> State {
        self.state.lock().clone()
    }

    pub(crate) fn enter(&self, state: State) {
        self.report(match state {
            State::Empty | State::Booting => Phase::Starting,
            State::Locked { .. } => Phase::Locked,
            State::Broken(_) => Phase::Damaged,
            State::Running => Phase::Running,
        });
        *self.state.lock() = state;
        self.state_changed.notify_all();
    }

    pub(crate) fn report(&self, phase: Phase) {
        // Only the host's own display and restarts depend on this.
        let _ = self.host.ask(&Ask::Report(phase));
    }

    /// The sealed store, or why it is not open.
    pub fn store(&self) -> Result<&Store, Fault> {
        self.store.get().ok_or_else(|| match self.state() {
            State::Broken(fault) => fault,
            State::Locked { reason, .. } => Fault::failed(format!(
                "the enclave is locked: {reason}; its owner opens it with `donjon unlock`"
            )),
            _ => Fault::failed("the enclave has no sealed state until its owner has connected"),
        })
    }

    pub fn wait_until_booted(&self) -> Result<(), Fault> {
        self.store()?;
        let mut state = self.state.lock();
        self.state_changed.wait_while(&mut state, |state| matches!(state, State::Booting));
        match &*state {
            State::Broken(fault) => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn boots_within(&self, limit: Duration) -> bool {
        let booting = |state: &mut State| matches!(state, State::Booting);
        !self.state_changed.wait_while_for(&mut self.state.lock(), booting, limit).timed_out()
    }

    pub(crate) fn status(&self, seen: Option<Mark>, booted: bool) -> Result<Status, Fault> {
        match self.state() {
            State::Empty => return Ok(Status::Empty),
            State::Locked { sealed, reason } => {
                return Ok(Status::Locked { salt: sealed.salt(), reason: reason.into() });
            }
            _ => {}
        }
        let store = self.store()?;
        seen.map_or(Ok(()), |seen| store.check(&seen))?;
        if booted {
            self.wait_until_booted()?;
        }
        if self.ending.get().is_some() || self.aborting.get().is_some() {
            return Err(Fault::interrupted("the enclave is shutting down"));
        }
        let deployments = self.deployments.lock().iter().map(|it| it.id).collect();
        Ok(Status::Open { mark: store.witness().ok(), deployments })
    }

    /// Signs with the key that the evidence vouches for.
    pub fn sign<T: Statement>(&self, statement: &T) -> Signed<T> {
        self.signer.sign(statement)
    }

    /// The loopback port of the host's name server, if the enclave may connect anywhere.
    pub fn resolver(&self) -> Option<u16> {
        match self.host.ask(&Ask::Resolver) {
            Ok(Reply::Port(port)) => port,
            _ => None,
        }
    }

    /// See [`Platform::listen`].
    pub fn listen(&self, socket: BorrowedFd, backlog: i32) -> Option<std::io::Result<()>> {
        self.platform.listen(&self.host, socket, backlog)
    }
}
