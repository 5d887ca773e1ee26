//! Keeps a workload running that has processes of its own. The core outlives each of its boots.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use donjon_protocol::control::{Ask, Phase, Reply};
use donjon_protocol::fault::Fault;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::deploy::Boot;
use crate::progress::State;
use crate::store::Store;
use crate::{Enclave, logs};

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// A workload that has lived so long is started again without the delay of earlier failures.
const STEADY: Duration = Duration::from_secs(10);

/// The place where a workload runs apart from the core.
pub trait Sandbox: Sync {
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

    /// Asks the workload to end, and kills it if it takes too long. Returns when it has ended.
    fn stop(&self, why: Fault);

    /// Ends the workload at once. Until `clear`, each request to it fails with `why`.
    fn kill(&self, why: Fault);

    /// Returns when the workload has ended, with the reason.
    fn wait(&self) -> Fault;

    /// Removes all that the ended workload has left, but for its own files in `/data`.
    fn clear(&self) -> Result<(), Fault>;
}

#[derive(Default)]
pub struct Supervision {
    /// Whether the owner has asked for the coming restart. No boot begins while this is locked.
    is_wanted: Mutex<bool>,
    wanted: Condvar,
}

/// Keeps a boot from beginning between a change to the store and the restart that it calls for.
pub struct Restart {
    enclave: &'static Enclave,
    is_wanted: MutexGuard<'static, bool>,
}

impl Restart {
    /// `announce` is called once new requests wait for the restart.
    pub fn carry_out(mut self, announce: impl FnOnce()) {
        let Some(sandbox) = self.enclave.image.sandbox() else {
            announce();
            return self.enclave.shut_down(Phase::Restarting);
        };
        *self.is_wanted = true;
        self.enclave.supervision.wanted.notify_all();
        self.enclave.interrupt(None);
        announce();
        sandbox.stop(Fault::interrupted("the enclave is restarting"));
    }
}

impl Enclave {
    pub(crate) fn prepare_restart(&'static self) -> Restart {
        Restart { enclave: self, is_wanted: self.supervision.is_wanted.lock() }
    }

    /// Returns only when the enclave is ending.
    pub(crate) fn supervise(&'static self, sandbox: &dyn Sandbox, store: &'static Store) {
        let mut delay = FIRST_DELAY;
        let mut is_wanted = self.supervision.is_wanted.lock();
        while self.ending.get().is_none() {
            *is_wanted = false;
            sandbox.clear().unwrap_or_else(|fault| self.abort(fault));
            self.enter(State::Booting);
            let (boot, since) = (Boot::plan(self, store), Instant::now());
            drop(is_wanted);
            self.settle(boot.and_then(|boot| boot.carry_out(self, store)));

            let why = sandbox.wait();
            self.wait_out_requests();
            self.image.ended();
            self.end_directs(&why);
            is_wanted = self.supervision.is_wanted.lock();
            if self.ending.get().is_some() {
                return;
            }
            self.note_own("exit", if *is_wanted { Phase::Restarting.name() } else { &why.message });
            if !*is_wanted {
                self.remark(&why.message);
                delay = match since.elapsed() > STEADY {
                    true => FIRST_DELAY,
                    false => LONGEST_DELAY.min(delay * 3 / 2),
                };
                self.supervision.wanted.wait_while_for(&mut is_wanted, |it| !*it, delay);
            }
            self.note_own("boot", &self.identity.digest().to_string());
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
