//! Runs the workload in its sandbox, and stands for its image towards the core.

mod changes;
mod data;
mod image;
mod init;
mod peers;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use donjon_beam_driver::{Launch, crash_dump};
use donjon_core::{CoreHandle, Snapshots, WorkloadSandbox};
use donjon_protocol::exec::Exec;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::Kind;
use donjon_protocol::session::CHUNK;
use donjon_protocol::value::Value;
use donjon_store::Store;
use donjon_workload::messages::{ControlMessage, ValueResult, WorkloadRequest};
use parking_lot::{Condvar, Mutex};

use self::data::Data;
use self::init::Init;
use self::peers::Relays;
use self::worker::Worker;
use crate::init::messages::{Exit, Request};

/// For threads that decode values. Unoptimised, the deepest one takes more than the default.
const STACK: usize = 2 << 20;
/// How long a process whose socket has closed may take to exit.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// The host announces a kill at a limit by another way than the kill itself arrives.
const NOTICE_PATIENCE: Duration = Duration::from_millis(100);
const SIGKILL: u8 = 9;

pub static SUPERVISOR: Supervisor = Supervisor {
    core: CoreHandle::new(),
    init: OnceLock::new(),
    data: Data::new(),
    relays: Relays::new(),
    boot: Mutex::new(FRESH),
    changed: Condvar::new(),
};

pub struct Supervisor {
    core: CoreHandle,
    init: OnceLock<Init>,
    data: Data,
    relays: Relays,
    boot: Mutex<Boot>,
    changed: Condvar,
}

struct Boot {
    /// There until its exit has been dealt with.
    worker: Option<Arc<Worker>>,
    /// Why the workload has ended, or is ending.
    ending: Option<Fault>,
    /// Whether the last deployment takes effect only with a restart.
    is_outdated: bool,
    /// The deployments whose files the worker may still put into `/data`. They take the core's memory.
    unpublished: BTreeSet<u64>,
}

const FRESH: Boot =
    Boot { worker: None, ending: None, is_outdated: false, unpublished: BTreeSet::new() };

impl WorkloadSandbox for Supervisor {
    fn mount(&self, store: &'static Store) -> Result<(), Fault> {
        self.data.mount(self.core.get(), store)
    }

    fn sync(&self) -> Result<(), Fault> {
        self.data.sync()
    }

    fn checkpoint(&self) {
        self.data.checkpoint();
    }

    fn failure(&self) -> Option<Fault> {
        self.data.failure()
    }

    fn provide(&self, name: &str, bytes: Vec<u8>, is_executable: bool) -> Result<(), Fault> {
        self.data.provide(name, bytes, is_executable)
    }

    fn withdraw(&self, name: &str) {
        self.data.withdraw(name);
    }

    fn exists(&self, path: &str) -> bool {
        let answer = self.init().and_then(|it| it.ask(&Request::Exists(path.into())));
        answer == Ok(Value::Bool(true))
    }

    fn open(&self, path: String) -> Option<Box<dyn Read + '_>> {
        Some(Box::new(self.init.get()?.open(path)))
    }

    fn snapshots(&self) -> &dyn Snapshots {
        &self.data
    }

    fn exec(&self, exec: Exec, variables: BTreeMap<String, String>) -> Result<UnixStream, Fault> {
        let (ours, theirs) = UnixStream::pair().map_err(Fault::host)?;
        self.init()?.ask_with(&Request::Exec(exec, variables), theirs.as_fd()).map(|_| ours)
    }

    fn stop(&self, why: Fault) -> bool {
        let Some(worker) = self.begin_ending(why) else { return true };
        let is_asked = worker.is_ready() && worker.order(&ControlMessage::Stop).is_ok();
        if is_asked && worker.ends_within(self.core.get().identity.limits.time_to_stop()).is_some()
        {
            return true;
        }
        self.kill_worker(&worker);
        // A process that waits for the host's disk cannot be killed before that answers.
        worker.ends_within(EXIT_PATIENCE);
        // One that is still booting cannot be asked.
        !is_asked
    }

    fn kill(&self, why: Fault) {
        self.begin_ending(why).iter().for_each(|worker| self.kill_worker(worker));
    }

    fn wait(&self) -> Fault {
        let mut boot = self.boot.lock();
        loop {
            match &*boot {
                Boot { worker: None, ending: Some(why), .. } => return why.clone(),
                _ => self.changed.wait(&mut boot),
            }
        }
    }

    fn clear(&self) -> Result<(), Fault> {
        self.init()?.ask(&Request::Clear)?;
        self.data.withdraw_all();
        *self.boot.lock() = FRESH;
        Ok(())
    }
}

impl Supervisor {
    /// It is asked for as late as can be, since the host builds the sandbox meanwhile.
    fn init(&self) -> Result<&Init, Fault> {
        static CONNECTING: Mutex<()> = Mutex::new(());
        let _once = CONNECTING.lock();
        if let Some(init) = self.init.get() {
            return Ok(init);
        }
        let init = Init::connect(self.core.get()).map(|init| self.init.get_or_init(|| init))?;
        donjon_core::spawn("donjon-exits", || {
            loop {
                match SUPERVISOR.init.wait().next_exit() {
                    Ok(exit) => SUPERVISOR.exited(exit),
                    Err(fault) => SUPERVISOR.core.get().shutdown.abort(fault),
                }
            }
        })?;
        Ok(init)
    }

    /// The main process, unless it is ending.
    fn running(&self) -> Result<Arc<Worker>, Fault> {
        let boot = self.boot.lock();
        boot.ending.clone().map_or(Ok(()), Err)?;
        boot.worker.clone().ok_or(Fault::failed("the workload has not been started"))
    }

    /// Starts an emulator or else the image's program, unless it runs already.
    fn started(&self, launch: Option<Launch>) -> Result<Arc<Worker>, Fault> {
        let mut boot = self.boot.lock();
        boot.ending.clone().map_or(Ok(()), Err)?;
        if let Some(worker) = &boot.worker {
            return Ok(worker.clone());
        }
        let (worker, control) = Worker::new(self.core.get(), serve).map_err(Fault::host)?;
        let started = self.init()?.ask_with(&Request::Start(launch), control.as_fd());
        if let Value::Integer(pid) = started? {
            self.core.get().host.report_workload(pid.try_into().ok());
        }
        Ok(boot.worker.insert(worker).clone())
    }

    /// The first reason counts. Gives the process if there still is one.
    fn begin_ending(&self, why: Fault) -> Option<Arc<Worker>> {
        let mut boot = self.boot.lock();
        if boot.ending.is_none() {
            self.core.get().state.begin_restart(Some(&why));
            boot.ending = Some(why);
            // The command of `--before` may be running.
            self.init.get().filter(|_| boot.worker.is_none()).into_iter().for_each(Init::kill);
            self.changed.notify_all();
        }
        boot.worker.clone()
    }

    /// Spares the process of any later boot.
    fn kill_worker(&self, worker: &Arc<Worker>) {
        let boot = self.boot.lock();
        if boot.worker.as_ref().is_some_and(|it| Arc::ptr_eq(it, worker)) {
            self.init.wait().kill();
        }
    }

    /// The answer to a request, or why the process gave none.
    fn outcome(&self, worker: &Arc<Worker>, exchanged: io::Result<ValueResult>) -> ValueResult {
        exchanged.unwrap_or_else(|_| Err(broken(worker)))
    }

    fn exited(&self, exit: Exit) {
        let mut boot = self.boot.lock();
        if exit == Exit::Signal(SIGKILL) {
            self.changed.wait_while_for(&mut boot, |boot| boot.ending.is_none(), NOTICE_PATIENCE);
        }
        let Some(worker) = boot.worker.clone() else { return };
        drop(boot);
        let (core, dump) = (self.core.get(), self.crash_dump());
        let cause = match core.identity.kind {
            // A node's own words would reach the audit log.
            Kind::Beam => worker.last_word().and(None),
            _ => worker.last_word(),
        };
        let is_out_of_memory = dump.as_deref().is_some_and(crash_dump::is_out_of_memory);
        let cause = is_out_of_memory.then(|| core.identity.limits.memory_fault()).or(cause);
        let how = match exit {
            Exit::Status(status) => format!("exited with status {status}"),
            Exit::Signal(signal) => format!("was killed by signal {signal}"),
        };
        if core.identity.name.is_none() {
            core.shutdown.exited(exit.status(), None, cause);
        }
        self.begin_ending(cause.unwrap_or(Fault::interrupted(format!("the workload {how}"))));
        core.output.keep_remains(dump.as_deref());
        core.host.report_workload(None);
        let why = {
            let mut boot = self.boot.lock();
            boot.worker = None;
            boot.ending.clone()
        };
        self.changed.notify_all();
        why.iter().for_each(|why| worker.end(why));
    }

    fn crash_dump(&self) -> Option<Vec<u8>> {
        if self.core.get().identity.kind != Kind::Beam {
            return None;
        }
        // The emulator stops at its limit only after the section that it is writing.
        let (most, mut dump) = (2 * crash_dump::MAX_SIZE as u64, Vec::new());
        self.init.wait().open(crash_dump::PATH.into()).take(most).read_to_end(&mut dump).ok()?;
        Some(dump)
    }
}

fn serve(ask: WorkloadRequest) -> ValueResult {
    match ask {
        WorkloadRequest::Service(service) => SUPERVISOR.core.get().services.serve(service),
        WorkloadRequest::Print(stream, bytes) => {
            bytes.chunks(CHUNK).for_each(|chunk| SUPERVISOR.core.get().output.print(stream, chunk));
            Ok(Value::Null)
        }
        WorkloadRequest::Sync => SUPERVISOR.data.sync().map(|()| Value::Null),
        WorkloadRequest::Publish(id) => {
            if !SUPERVISOR.boot.lock().unpublished.remove(&id) {
                return Err(Fault::refused("that deployment is not being loaded"));
            }
            SUPERVISOR
                .data
                .publish(SUPERVISOR.core.get(), SUPERVISOR.init()?, id)
                .map(|()| Value::Null)
        }
    }
}

/// A process that has closed a socket is usually exiting. If not, it is of no more use.
fn broken(worker: &Arc<Worker>) -> Fault {
    worker.ends_within(EXIT_PATIENCE).unwrap_or_else(|| {
        SUPERVISOR.kill_worker(worker);
        let why = Fault::interrupted("the workload broke its link to the core");
        worker.ends_within(EXIT_PATIENCE);
        SUPERVISOR.core.get().logs.remark(&why.message);
        why
    })
}
