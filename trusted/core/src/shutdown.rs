//! The ways in which an enclave ends. Each seals what it can and tells its clients why.

use std::time::{Duration, Instant};

use donjon_protocol::control::{Ask, Phase, SHUTDOWN_GRACE};
use donjon_protocol::deploy::STOPPED_FOR_RESTART;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Answer;
use donjon_protocol::text::Escaped;

use crate::Enclave;

const UPLOAD_GRACE: Duration = Duration::from_secs(300);
const FAREWELL_GRACE: Duration = Duration::from_millis(200);

impl Enclave {
    /// The workload has ended by itself or as it was asked to. `cause` names a limit that it met.
    pub fn exited(&self, status: u8, crash_dump: Option<&[u8]>, cause: Option<Fault>) -> ! {
        self.keep_remains(crash_dump);
        if let (Some(run), None) = (self.run.get(), &cause) {
            if !self.stdio.drain_to_end(|stream, bytes| run.print(stream, bytes)) {
                self.abort(Fault::host("the host held back the end of the output"));
            }
            run.finish(self, status);
            // Closing with input unread would reset the connection, and could lose the answer.
            // The session's thread ends the enclave when the client hangs up.
            std::thread::sleep(SHUTDOWN_GRACE);
        }
        let _no_upload = self.uploading.try_lock_for(UPLOAD_GRACE);
        match self.ending.get() {
            Some(_) => self.finish_shutdown(true),
            None => self.abort(cause.unwrap_or_else(|| {
                Fault::interrupted(format!("the workload exited with status {status}"))
            })),
        }
    }

    /// Sees to it that the process ends even if [`Enclave::exited`] never gets through.
    pub fn end_if_stuck(&'static self) {
        let _ = crate::spawn("donjon-deadline", move || {
            std::thread::sleep(3 * SHUTDOWN_GRACE);
            let _no_upload = self.uploading.try_lock_for(UPLOAD_GRACE);
            self.image.terminate(1)
        });
    }

    /// Asks the workload to end, and ends it if it takes too long.
    pub(crate) fn shut_down(&'static self, then: Phase) {
        if self.ending.set(then).is_err() {
            return;
        }
        let deadline = crate::spawn("donjon-deadline", move || {
            let is_in_time = match self.image.sandbox() {
                _ if self.is_core_alone => true,
                Some(sandbox) => sandbox.stop(Fault::interrupted("the enclave is stopped")),
                // The workload's own exit ends the process before this is over.
                None if self.image.stop() => {
                    std::thread::sleep(self.identity.limits.time_to_stop());
                    false
                }
                None => true,
            };
            self.finish_shutdown(is_in_time)
        });
        if deadline.is_err() {
            self.finish_shutdown(true);
        }
    }

    fn finish_shutdown(&self, is_in_time: bool) -> ! {
        let phase = self.ending.get().copied().unwrap_or(Phase::Stopped);
        let farewell = Fault::interrupted(format!("the enclave is {}", phase.name()));
        let overrun = (!is_in_time).then(|| self.identity.limits.stop_fault());
        if !self.is_core_alone {
            self.drain_output();
            let asked = if phase == Phase::Restarting {
                STOPPED_FOR_RESTART
            } else {
                "the enclave was stopped"
            };
            self.note_exit(overrun.as_ref().map_or(asked, |it| &it.message), true, true);
        }
        self.note_own("exit", phase.name());
        let flushed = self.flush_at_end();
        self.close_audit();
        self.image.sandbox().into_iter().for_each(|sandbox| sandbox.checkpoint());
        self.report(phase);
        if let Some(fault) = flushed.err().or(overrun) {
            // For whoever has ordered the stop. The disk that would keep it in the log has failed.
            let _ = self.host.ask(&Ask::Unsaved(fault));
        }
        self.say_farewell(&farewell);
        self.terminate(0)
    }

    fn terminate(&self, status: i32) -> ! {
        let _ = self.host.ask(&Ask::Exiting);
        self.image.terminate(status)
    }

    /// Ends at once. Clients hear of it first, since the host may not wait.
    pub fn abort(&self, fault: Fault) -> ! {
        self.aborting.get_or_init(|| ());
        self.say_farewell(&fault);
        self.note_exit(&fault.message, self.is_on_trial(), true);
        self.note_own("exit", &fault.message);
        let _ = self.flush_at_end();
        self.close_audit();
        self.terminate(1)
    }

    /// The host's words are passed on as the host's, unless they name the owner's own limit.
    pub(crate) fn as_the_hosts(&self, fault: &Fault) -> Fault {
        match *fault == self.identity.limits.memory_fault() {
            true => fault.clone(),
            false => Fault::limit(format!("the host says: {}", Escaped(&fault.message))),
        }
    }

    fn say_farewell(&self, fault: &Fault) {
        let links = self.seats.links(|_| true);
        links.iter().for_each(|link| link.send(0, Answer::Fault(fault.clone())));
        let deadline = Instant::now() + FAREWELL_GRACE;
        links.iter().for_each(|link| link.wait_until_flushed(deadline));
    }
}
