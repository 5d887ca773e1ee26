//! Keeps a workload running that has processes of its own. The core outlives each of its boots.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use donjon_protocol::control::{Ask, Phase, Reply, Traffic};
use donjon_protocol::deploy::STOPPED_FOR_RESTART;
use donjon_protocol::exec::Exec;
use donjon_protocol::fault::{Fault, FaultKind};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::deploy::BootPlan;
use crate::progress::CoreState;
use crate::{Enclave, Snapshots, logs};
use donjon_store::Store;

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
const ROUTE_PATIENCE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

/// The place where a workload runs apart from the core.
pub trait WorkloadSandbox: Sync {
    /// Serves `/data` from the store. It is called once, before the first boot.
    fn mount(&self, store: &'static Store) -> Result<(), Fault>;

    /// Returns once every change to `/data` is on the host's disk.
    fn sync(&self) -> Result<(), Fault>;

    /// Leaves `/data` quick to open. The workload has ended.
    fn checkpoint(&self);

    /// Why changes to `/data` are not being stored, for as long as that lasts.
    fn failure(&self) -> Option<Fault>;

    /// Puts a deployment's file into `/data`, unless something of the workload's has its name.
    /// Only such a clash gives a fault of the kind `Taken`.
    fn provide(&self, name: &str, bytes: Vec<u8>, is_executable: bool) -> Result<(), Fault>;

    fn withdraw(&self, name: &str);

    /// Whether the workload finds anything at this path.
    fn exists(&self, path: &str) -> bool;

    fn snapshots(&self) -> &dyn Snapshots;

    /// Starts a program beside the workload. The socket takes and gives the messages of a session.
    fn exec(&self, exec: Exec, variables: BTreeMap<String, String>) -> Result<UnixStream, Fault>;

    /// Asks the workload to end, and kills it if it takes too long. Returns when it has ended, with
    /// whether it did so in time.
    fn stop(&self, why: Fault) -> bool;

    /// Ends the workload at once. Until `clear`, each request to it fails with `why`.
    fn kill(&self, why: Fault);

    /// Returns when the workload has ended, with the reason.
    fn wait(&self) -> Fault;

    /// Removes all that the ended workload has left, but for its own files in `/data`.
    fn clear(&self) -> Result<(), Fault>;
}

#[derive(Default)]
pub struct Supervision {
    /// No boot begins while this is locked.
    wishes: Mutex<Wishes>,
    changed: Condvar,
    traffic: Mutex<Traffic>,
}

#[derive(Default)]
struct Wishes {
    /// Why the workload has ended, if the owner has asked for the coming restart.
    restart: Option<Fault>,
    /// How many of the owner's programs keep a workload that has crashed from starting again.
    pauses: usize,
}

/// Keeps a boot from beginning between a change to the store and the restart that it calls for.
pub struct Restart {
    enclave: &'static Enclave,
    wishes: MutexGuard<'static, Wishes>,
}

impl Restart {
    /// `announce` is called once new requests wait for the restart.
    pub fn carry_out(mut self, announce: impl FnOnce()) {
        let enclave = self.enclave;
        let Some(sandbox) = enclave.image.sandbox() else {
            announce();
            return enclave.shut_down(Phase::Restarting);
        };
        enclave.supervision.changed.notify_all();
        enclave.interrupt(None);
        announce();
        enclave.route(Traffic::Held);
        let is_in_time = sandbox.stop(Fault::interrupted("the enclave is restarting"));
        let why = Fault::interrupted(STOPPED_FOR_RESTART);
        self.wishes.restart =
            Some(if is_in_time { why } else { enclave.identity.limits.stop_fault() });
    }
}

/// While it lives, a workload that has crashed is not started again.
pub struct Pause(&'static Supervision);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.wishes.lock().pauses -= 1;
        self.0.changed.notify_all();
    }
}

impl Enclave {
    pub(crate) fn prepare_restart(&'static self) -> Restart {
        Restart { enclave: self, wishes: self.supervision.wishes.lock() }
    }

    /// Returns only when the enclave is ending.
    pub(crate) fn supervise(&'static self, sandbox: &dyn WorkloadSandbox, store: &'static Store) {
        let (mut delay, Supervision { wishes, changed, .. }) = (FIRST_DELAY, &self.supervision);
        let mut wishes = wishes.lock();
        while self.ending.get().is_none() {
            wishes.restart = None;
            sandbox.clear().unwrap_or_else(|fault| self.abort(fault));
            self.enter(CoreState::Booting);
            let boot = BootPlan::plan(self, store).inspect_err(|fault| sandbox.kill(fault.clone()));
            let is_trial = matches!(boot, Ok(BootPlan::Trial(_)));
            drop(wishes);
            let booted = boot.and_then(|boot| boot.carry_out(self, store));
            let gives_way = is_trial && booted.is_err();
            // Visitors wait for the old workload, but not for one that does not come up.
            self.route(if gives_way { Traffic::Held } else { Traffic::Free });
            self.settle(booted);

            let why = sandbox.wait();
            self.wait_out_requests();
            self.image.ended();
            self.end_directs(&why);
            wishes = self.supervision.wishes.lock();
            if self.ending.get().is_some() {
                return;
            }
            let was_steady = self.vitals.is_steady();
            let cause = &wishes.restart.as_ref().unwrap_or(&why).message;
            self.note_exit(cause, wishes.restart.is_some() || gives_way, false);
            self.note_own(
                "exit",
                if wishes.restart.is_some() { Phase::Restarting.name() } else { cause },
            );
            if wishes.restart.is_none() && !gives_way {
                self.report_again();
                delay = if was_steady { FIRST_DELAY } else { LONGEST_DELAY.min(delay * 3 / 2) };
                changed.wait_while_for(&mut wishes, |it| it.restart.is_none(), delay);
                changed.wait_while(&mut wishes, |it| it.restart.is_none() && it.pauses > 0);
            }
            self.note_own("boot", &self.identity.digest().to_string());
        }
    }

    /// Returns when a program of the owner's can run: beside the workload, or in place of one that
    /// keeps crashing, whose next exit would end the program too.
    pub(crate) fn await_sandbox(&'static self) -> Result<Option<Pause>, Fault> {
        self.require_workload()?;
        loop {
            if self.vitals.is_crash_looping() {
                self.supervision.wishes.lock().pauses += 1;
                let pause = Pause(&self.supervision);
                self.await_crash();
                // Its last processes may still be being killed.
                if let (Some(sandbox), CoreState::Restarting) = (self.image.sandbox(), self.state())
                {
                    sandbox.wait();
                    return Ok(Some(pause));
                }
            }
            match self.wait_until_booted() {
                Err(fault) if fault.kind == FaultKind::Interrupted => {}
                // Its files may be what keeps it from booting.
                _ => return Ok(None),
            }
        }
    }

    pub(crate) fn route(&self, traffic: Traffic) {
        let mut current = self.supervision.traffic.lock();
        if self.image.sandbox().is_some() && (traffic, *current) != (Traffic::Free, Traffic::Free) {
            *current = traffic;
            // The host can turn visitors away whenever it likes.
            if let Ok(done) = self.host.ask_for_socket(&Ask::Route(traffic)) {
                let mut done = [PollFd::new(&done, PollFlags::IN)];
                let _ = rustix::io::retry_on_intr(|| {
                    rustix::event::poll(&mut done, Some(&ROUTE_PATIENCE))
                });
            }
        }
    }

    /// Visitors that are held go in as soon as the workload listens.
    pub(crate) fn resume_traffic(&self) {
        if *self.supervision.traffic.lock() == Traffic::Held {
            self.route(Traffic::Watched);
        }
    }

    /// Ends the workload at once. If it shares the core's process, or is a run, the enclave ends.
    pub(crate) fn kill_workload(&self, why: Fault) {
        match self.image.sandbox().filter(|_| self.identity.name.is_some()) {
            Some(sandbox) => sandbox.kill(why),
            None => self.abort(why),
        }
    }

    /// The sandbox calls this before any caller learns of the end, so that a caller's next request
    /// waits for the restart.
    pub fn workload_is_ending(&self, why: &Fault) {
        self.interrupt(Some(why));
    }

    /// Seals the workload's last output, and the crash dump that it has left.
    pub fn keep_remains(&self, crash_dump: Option<&[u8]>) {
        self.drain_output();
        if let (Some(store), Some(dump)) = (self.store.get(), crash_dump) {
            // With a full disk the log still says what happened.
            let _ = logs::save_crash_dump(store, dump);
        }
    }

    /// A socket to the first process of the workload's sandbox.
    pub fn sandbox_socket(&self) -> Result<OwnedFd, Fault> {
        let socket = self.host.ask_for_socket(&Ask::Sandbox);
        socket
            .map_err(|error| Fault::host(format!("the host gave the workload no sandbox: {error}")))
    }

    /// The kernel's FUSE connection for `/data`. From now on the store's files are borrowed.
    pub fn volume_device(&self) -> Result<OwnedFd, Fault> {
        self.host.start_borrowing();
        let device = self.host.ask_for_socket(&Ask::Volume);
        device.map_err(|error| Fault::host(format!("the host did not mount /data: {error}")))
    }

    /// The host's word on how much more it will store.
    pub fn host_space(&self) -> Option<u64> {
        match self.host.ask(&Ask::Space) {
            Ok(Reply::Space(bytes)) => Some(bytes),
            _ => None,
        }
    }

    pub fn report_workload(&self, pid: Option<u32>) {
        // Only the host's own display depends on this.
        let _ = self.host.ask(&Ask::Workload(pid));
    }
}
