//! The ways in which an enclave ends. Each seals what it can and tells its clients why.

use std::time::{Duration, Instant};

use donjon_protocol::control::{Ask, Phase, SHUTDOWN_GRACE};
use donjon_protocol::deploy::STOPPED_FOR_RESTART;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Answer;
use parking_lot::{Mutex, MutexGuard};

use crate::common::CommonParts;
use crate::deploy::Deployed;
use crate::flusher::Flusher;
use crate::open_sessions::OpenSessions;
use crate::output::WorkloadOutput;
use crate::run::RunSlot;

const UPLOAD_GRACE: Duration = Duration::from_secs(300);
/// How long clients get to read why the enclave ends.
const NOTICE_GRACE: Duration = Duration::from_millis(200);

pub struct ShutdownControl {
    common: CommonParts,
    sessions: &'static OpenSessions,
    deployed: &'static Deployed,
    run: &'static RunSlot,
    output: &'static WorkloadOutput,
    flusher: &'static Flusher,
    uploading: Mutex<()>,
}

impl ShutdownControl {
    pub(crate) fn new(
        common: CommonParts,
        sessions: &'static OpenSessions,
        deployed: &'static Deployed,
        run: &'static RunSlot,
        output: &'static WorkloadOutput,
        flusher: &'static Flusher,
    ) -> Self {
        Self { common, sessions, deployed, run, output, flusher, uploading: Mutex::default() }
    }

    /// The workload's exit does not end the enclave while the guard lives. Otherwise a workload in
    /// a crash loop could cut off the upload that would mend it.
    pub(crate) fn hold_for_upload(&self) -> MutexGuard<'_, ()> {
        self.uploading.lock()
    }

    /// The workload has ended by itself or as it was asked to. `cause` names a limit that it met.
    pub fn exited(&self, status: u8, crash_dump: Option<&[u8]>, cause: Option<Fault>) -> ! {
        self.output.keep_remains(crash_dump);
        if let (Some(run), None) = (self.run.get(), &cause) {
            if !self.output.drain_to_end() {
                self.abort(Fault::host("the host held back the end of the output"));
            }
            run.finish(status);
            // Closing with input unread would reset the connection, and could lose the answer.
            // The session's thread ends the enclave when the client hangs up.
            std::thread::sleep(SHUTDOWN_GRACE);
        }
        let _no_upload = self.uploading.try_lock_for(UPLOAD_GRACE);
        match self.common.state.ending() {
            Some(_) => self.finish(true),
            None => self.abort(cause.unwrap_or_else(|| {
                Fault::interrupted(format!("the workload exited with status {status}"))
            })),
        }
    }

    /// Makes sure that the process ends even if [`Self::exited`] blocks.
    pub fn end_if_stuck(&'static self) {
        let _ = crate::spawn("donjon-deadline", move || {
            std::thread::sleep(3 * SHUTDOWN_GRACE);
            let _no_upload = self.uploading.try_lock_for(UPLOAD_GRACE);
            self.common.image.lifecycle.terminate(1)
        });
    }

    /// Asks the workload to end, and ends it if it takes too long. Then the enclave ends, and tells
    /// the host that it is in the phase `then`.
    pub(crate) fn begin(&'static self, then: Phase) {
        let CommonParts { identity, image, state, .. } = self.common;
        if !state.begin_ending(then) {
            return;
        }
        let deadline = crate::spawn("donjon-deadline", move || {
            let is_in_time = match image.sandbox {
                _ if state.is_core_alone => true,
                Some(sandbox) => sandbox.stop(Fault::interrupted("the enclave is stopped")),
                // If the workload exits in time, its exit ends the process during this sleep.
                None if image.lifecycle.stop() => {
                    std::thread::sleep(identity.limits.time_to_stop());
                    false
                }
                None => true,
            };
            self.finish(is_in_time)
        });
        if deadline.is_err() {
            self.finish(true);
        }
    }

    fn finish(&self, is_in_time: bool) -> ! {
        let CommonParts { identity, image, host, logs, state } = self.common;
        let phase = state.ending().unwrap_or(Phase::Stopped);
        let overrun = (!is_in_time).then(|| identity.limits.stop_fault());
        if !state.is_core_alone {
            self.output.drain();
            let asked = if phase == Phase::Restarting {
                STOPPED_FOR_RESTART
            } else {
                "the enclave was stopped"
            };
            state.history.note_exit(overrun.as_ref().map_or(asked, |it| &it.message), true, true);
        }
        logs.note_own("exit", phase.name());
        let flushed = self.flusher.flush_at_end();
        logs.close_audit();
        image.sandbox.into_iter().for_each(|sandbox| sandbox.checkpoint());
        host.report_phase(phase);
        if let Some(fault) = flushed.err().or(overrun) {
            // The host tells whoever ordered the stop, since the log may not have been stored.
            let _ = host.launcher.ask(&Ask::Unsaved(fault));
        }
        self.notify_clients(&Fault::interrupted(format!("the enclave is {}", phase.name())));
        self.terminate(0)
    }

    /// Ends the enclave at once. Clients hear of it first, since the host may not wait.
    pub fn abort(&self, fault: Fault) -> ! {
        let CommonParts { logs, state, .. } = self.common;
        state.begin_aborting();
        self.notify_clients(&fault);
        // An exit during a trial is a failed deploy, and does not count as a restart.
        state.history.note_exit(&fault.message, self.deployed.is_on_trial(), true);
        logs.note_own("exit", &fault.message);
        let _ = self.flusher.flush_at_end();
        logs.close_audit();
        self.terminate(1)
    }

    /// Ends the workload at once. If it shares the core's process, or is a run, the enclave ends.
    pub(crate) fn kill_workload(&self, why: Fault) {
        match self.common.image.sandbox.filter(|_| self.common.identity.name.is_some()) {
            Some(sandbox) => sandbox.kill(why),
            None => self.abort(why),
        }
    }

    fn terminate(&self, status: i32) -> ! {
        let _ = self.common.host.launcher.ask(&Ask::Exiting);
        self.common.image.lifecycle.terminate(status)
    }

    fn notify_clients(&self, fault: &Fault) {
        let links = self.sessions.links(|_| true);
        links.iter().for_each(|link| link.send(0, Answer::Fault(fault.clone())));
        let deadline = Instant::now() + NOTICE_GRACE;
        links.iter().for_each(|link| link.wait_until_flushed(deadline));
    }
}
