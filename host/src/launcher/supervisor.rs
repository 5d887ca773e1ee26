//! Keeps a named enclave running: it is started again after any exit that was not asked for.

use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use donjon_protocol::control::Phase;
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::{EnclaveStatus, ResourceUsage};
use parking_lot::{Condvar, Mutex};

use super::{Instance, Launcher, SealedFolder, Setup};
use crate::Result;
use crate::bundle::{Label, Tree};

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// An enclave that has run for this long is started again without the delay that earlier failures
/// have built up.
const STEADY: Duration = Duration::from_secs(10);
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);
const SIZE_LOCK_TIMEOUT: Duration = Duration::from_millis(500);

pub struct EnclaveSupervisor {
    pub label: Label,
    /// The restarts so far, not counting those of the present instance's workload.
    restarts: AtomicU64,
    /// A weak reference, so that the sealed folder is unlocked once the supervising thread has
    /// ended.
    sealed: Weak<Mutex<SealedFolder>>,
    state: Mutex<SupervisorState>,
    changed: Condvar,
}

struct SupervisorState {
    instance: Arc<Instance>,
    stopping: bool,
    finished: bool,
}

impl EnclaveSupervisor {
    pub fn start(
        launcher: &Launcher,
        label: Label,
        tree: Tree,
        sealed: SealedFolder,
    ) -> Result<Arc<Self>> {
        tree.sync()?;
        let (launcher, sealed, wanted) =
            (launcher.clone(), Arc::new(Mutex::new(sealed)), label.clone());
        let watched = Arc::downgrade(&sealed);
        let boot = move || {
            Instance::start(&launcher, Setup::new(&launcher, &wanted, &tree)?, Some(sealed.clone()))
        };
        let state = SupervisorState { instance: boot()?, stopping: false, finished: false };
        let supervisor = Arc::new(Self {
            label,
            restarts: 0.into(),
            sealed: watched,
            state: state.into(),
            changed: Condvar::new(),
        });
        let ours = supervisor.clone();
        let watching = crate::spawn("supervisor", move || {
            ours.supervise(boot);
            ours.state.lock().finished = true;
            ours.changed.notify_all();
        });
        watching.inspect_err(|_| supervisor.instance().kill_after(Duration::ZERO))?;
        Ok(supervisor)
    }

    fn supervise(&self, boot: impl Fn() -> Result<Arc<Instance>>) {
        let name = self.label.identity.name.as_ref().map_or("", |name| name.as_str());
        let mut delay = FIRST_DELAY;
        loop {
            let (instance, since) = (self.instance(), Instant::now());
            let ending = instance.wait();
            if let Some(why) = instance.unsaved() {
                crate::log(format_args!("donjon: {name} has ended, but {why}"));
            }
            if self.state.lock().stopping {
                return;
            }
            let mut pause = Duration::ZERO;
            if ending.phase != Phase::Restarting || since.elapsed() < FIRST_DELAY {
                crate::log(format_args!("donjon: {name} {}; starting it again", ending.how));
                delay = if since.elapsed() > STEADY {
                    FIRST_DELAY
                } else {
                    LONGEST_DELAY.min(delay * 3 / 2)
                };
                pause = delay;
            }
            let instance = loop {
                let mut state = self.state.lock();
                self.changed.wait_while_for(&mut state, |state| !state.stopping, pause);
                if state.stopping {
                    return;
                }
                drop(state);
                match boot() {
                    Ok(instance) => break instance,
                    Err(error) => crate::log(format_args!("donjon: {name}: {error}")),
                }
                pause = LONGEST_DELAY;
            };
            let mut state = self.state.lock();
            self.restarts.fetch_add(1 + state.instance.workload_restarts(), Relaxed);
            state.instance = instance.clone();
            self.changed.notify_all();
            if state.stopping {
                drop(state);
                instance.stop();
            }
        }
    }

    pub fn instance(&self) -> Arc<Instance> {
        self.state.lock().instance.clone()
    }

    /// How often the whole enclave, or only its workload, has been started again.
    pub fn restarts(&self) -> u64 {
        let state = self.state.lock();
        self.restarts.load(Relaxed) + state.instance.workload_restarts()
    }

    /// Waits out a restart.
    fn live_instance(&self) -> std::result::Result<Arc<Instance>, Fault> {
        let between = |state: &mut SupervisorState| {
            !state.stopping
                && (state.instance.has_exited() || state.instance.phase() == Phase::Restarting)
        };
        let mut state = self.state.lock();
        if self.changed.wait_while_for(&mut state, between, RESTART_TIMEOUT).timed_out()
            || state.stopping
        {
            return Err(Fault::failed("the enclave is not running; the host's log says why"));
        }
        Ok(state.instance.clone())
    }

    pub fn admit(&self, client: &TcpStream) -> std::result::Result<(), Fault> {
        let instance = self.live_instance()?;
        crate::frontend::start_session(client, &instance);
        Ok(())
    }

    pub fn status(&self) -> EnclaveStatus {
        let state = self.state.lock();
        match &state.instance {
            _ if state.finished => EnclaveStatus::STOPPED,
            instance if state.stopping => {
                EnclaveStatus { pid: Some(instance.pid), ..EnclaveStatus::STOPPED }
            }
            instance if instance.has_exited() => {
                let is_looping = instance.phase() == Phase::CrashLoop;
                EnclaveStatus {
                    phase: if is_looping { Phase::CrashLoop } else { Phase::Restarting },
                    ..EnclaveStatus::STOPPED
                }
            }
            instance => EnclaveStatus {
                phase: match instance.phase() {
                    Phase::Starting if instance.workload_restarts() > 0 => Phase::Restarting,
                    phase => phase,
                },
                pid: Some(instance.pid),
                workload_pid: instance.workload_pid(),
                usage: Some(ResourceUsage {
                    memory: instance.resident_memory().unwrap_or(0),
                    cpu: instance.cpu_time(),
                    // The lock's holder may be waiting for a disk that hangs.
                    disk: self
                        .sealed
                        .upgrade()
                        .and_then(|it| Some(it.try_lock_for(SIZE_LOCK_TIMEOUT)?.size()))
                        .unwrap_or(0),
                }),
            },
        }
    }

    /// Returns when the enclave has gone and its sealed folder is free.
    pub fn stop(&self) {
        self.state.lock().stopping = true;
        self.changed.notify_all();
        self.instance().stop();
        self.changed.wait_while(&mut self.state.lock(), |state| !state.finished);
    }

    /// After a stop. Fails if the workload had to be killed, or not all that it wrote was stored.
    pub fn check_saved(&self) -> std::result::Result<(), Fault> {
        self.instance()
            .unsaved()
            .map_or(Ok(()), |why| Err(Fault::host(format!("the enclave has stopped, but {why}"))))
    }
}
