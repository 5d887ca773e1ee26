//! Boots the workload, and restarts it. A core with a sandbox outlives each boot of its workload.
//! Any other core ends with its workload, and the launcher starts a new one.

use std::time::Duration;

use donjon_protocol::control::{Phase, Traffic};
use donjon_protocol::deploy::STOPPED_FOR_RESTART;
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::session::Answer;
use donjon_store::Store;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::boot::{BootPlan, Booter};
use crate::common::CommonParts;
use crate::direct::DirectConnections;
use crate::request_reader::RequestReader;
use crate::sandbox::WorkloadSandbox;
use crate::shutdown::ShutdownControl;
use crate::state::CoreState;

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);

pub struct Supervision {
    common: CommonParts,
    pub booter: &'static Booter,
    directs: &'static DirectConnections,
    shutdown: &'static ShutdownControl,
    /// No boot begins while this is locked.
    requests: Mutex<RestartRequests>,
    changed: Condvar,
}

/// What the owner has asked of the next boot.
#[derive(Default)]
struct RestartRequests {
    /// Why the workload has ended, if the owner has asked for the coming restart.
    restart: Option<Fault>,
    /// How many of the owner's programs keep a workload that has crashed from starting again.
    pauses: usize,
}

/// Keeps a boot from beginning between a change to the store and the restart that it calls for.
pub struct RestartGuard {
    supervision: &'static Supervision,
    requests: MutexGuard<'static, RestartRequests>,
}

impl RestartGuard {
    /// Sends the client `answer`, and restarts the workload. The answer goes out once new requests
    /// wait for the restart. The client then waits for the end of its session.
    pub fn restart(mut self, client: &RequestReader, id: u64, answer: Answer) {
        let Supervision { common, booter, shutdown, changed, .. } = self.supervision;
        let Some(sandbox) = common.image.sandbox else {
            client.link().send(id, answer);
            return shutdown.begin(Phase::Restarting);
        };
        changed.notify_all();
        common.state.begin_restart(None);
        let restarting = Fault::interrupted("the enclave is restarting");
        client.link().send(id, answer);
        client.refuse(restarting.clone());
        client.link().close();
        booter.traffic.route(Traffic::Held);
        self.requests.restart = Some(match sandbox.stop(restarting) {
            true => Fault::interrupted(STOPPED_FOR_RESTART),
            false => common.identity.limits.stop_fault(),
        });
    }
}

/// While this lives, a workload that has crashed is not started again.
pub struct PauseGuard(&'static Supervision);

impl Drop for PauseGuard {
    fn drop(&mut self) {
        self.0.requests.lock().pauses -= 1;
        self.0.changed.notify_all();
    }
}

impl Supervision {
    pub fn new(
        common: CommonParts,
        booter: &'static Booter,
        directs: &'static DirectConnections,
        shutdown: &'static ShutdownControl,
    ) -> Self {
        let (requests, changed) = Default::default();
        Self { common, booter, directs, shutdown, requests, changed }
    }

    /// Begins the first boot, on a thread of its own.
    pub fn start(&'static self, store: &'static Store) -> Result<(), Fault> {
        let (CommonParts { image, state, .. }, booter) = (self.common, self.booter);
        if image.sandbox.is_some() {
            booter.give_up_untried(store)?;
        }
        state.enter(CoreState::Booting);
        crate::spawn("donjon-boot", move || match (booter.open_data(store), image.sandbox) {
            (Ok(()), Some(sandbox)) => self.supervise(sandbox, store),
            (opened, _) => state
                .finish_boot(opened.and_then(|()| booter.carry_out(booter.plan(store)?, store))),
        })
    }

    pub fn prepare_restart(&'static self) -> RestartGuard {
        RestartGuard { supervision: self, requests: self.requests.lock() }
    }

    /// Returns only when the enclave is ending.
    fn supervise(&self, sandbox: &dyn WorkloadSandbox, store: &Store) {
        let (CommonParts { identity, image, logs, state, .. }, booter) = (self.common, self.booter);
        let (mut delay, mut requests) = (FIRST_DELAY, self.requests.lock());
        while state.ending().is_none() {
            requests.restart = None;
            sandbox.clear().unwrap_or_else(|fault| self.shutdown.abort(fault));
            state.enter(CoreState::Booting);
            let plan = booter.plan(store).inspect_err(|fault| sandbox.kill(fault.clone()));
            let is_trial = matches!(plan, Ok(BootPlan::Trial(_)));
            drop(requests);
            let booted = plan.and_then(|plan| booter.carry_out(plan, store));
            let gives_way = is_trial && booted.is_err();
            // After a failed trial, visitors wait for the old workload to come back. They are not
            // held for a workload that fails to boot and has nothing to fall back on.
            booter.traffic.route(if gives_way { Traffic::Held } else { Traffic::Free });
            state.finish_boot(booted);

            let why = sandbox.wait();
            state.wait_out_requests();
            image.lifecycle.ended();
            self.directs.end_all(&why);
            requests = self.requests.lock();
            if state.ending().is_some() {
                return;
            }
            let (was_steady, was_asked) = (state.history.is_steady(), requests.restart.is_some());
            let cause = &requests.restart.as_ref().unwrap_or(&why).message;
            state.history.note_exit(cause, was_asked || gives_way, false);
            logs.note_own("exit", if was_asked { Phase::Restarting.name() } else { cause });
            if !was_asked && !gives_way {
                state.report_again();
                delay = if was_steady { FIRST_DELAY } else { LONGEST_DELAY.min(delay * 3 / 2) };
                self.changed.wait_while_for(&mut requests, |it| it.restart.is_none(), delay);
                self.changed.wait_while(&mut requests, |it| it.restart.is_none() && it.pauses > 0);
            }
            logs.note_own("boot", &identity.digest().to_string());
        }
    }

    /// Returns when a program of the owner's can run. As a rule it runs beside the workload. A
    /// workload that keeps crashing is paused instead, since its next exit would end the program.
    pub fn await_sandbox(&'static self) -> Result<Option<PauseGuard>, Fault> {
        let CommonParts { image, state, .. } = self.common;
        state.require_workload()?;
        loop {
            if state.history.is_crash_looping() {
                self.requests.lock().pauses += 1;
                let pause = PauseGuard(self);
                state.await_crash();
                if let (Some(sandbox), CoreState::Restarting) = (image.sandbox, state.current()) {
                    // The workload's last processes may not have been killed yet.
                    sandbox.wait();
                    return Ok(Some(pause));
                }
            }
            match state.wait_until_booted() {
                Err(fault) if fault.kind == FaultKind::Interrupted => {}
                // After a failed boot too: the owner may need to mend the files that caused it.
                _ => return Ok(None),
            }
        }
    }
}
