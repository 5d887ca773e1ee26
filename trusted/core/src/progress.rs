//! How far a named enclave has come: from a locked store to a running workload.

use std::time::Duration;

use donjon_protocol::control::{Ask, Phase};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Status;
use donjon_protocol::state::Mark;
use parking_lot::{Condvar, Mutex};

use crate::Enclave;
use crate::store::{Sealed, Store};

#[derive(Clone, Default)]
pub enum State {
    Empty,
    Locked {
        sealed: Sealed,
        reason: &'static str,
    },
    Broken(Fault),
    #[default]
    Booting,
    Running,
}

#[derive(Default)]
pub struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

/// Not only while `Booting`: the store opens a moment before that, and the host can stretch it.
fn is_unsettled(state: &mut State) -> bool {
    !matches!(state, State::Running | State::Broken(_))
}

impl Progress {
    fn set(&self, state: State) {
        *self.state.lock() = state;
        self.changed.notify_all();
    }

    fn wait(&self) -> Result<(), Fault> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, is_unsettled);
        match &*state {
            State::Broken(fault) => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn settles_within(&self, limit: Duration) -> bool {
        !self.changed.wait_while_for(&mut self.state.lock(), is_unsettled, limit).timed_out()
    }
}

impl Enclave {
    pub(crate) fn state(&self) -> State {
        self.progress.state.lock().clone()
    }

    pub(crate) fn enter(&self, state: State) {
        self.report(match state {
            State::Empty => Phase::Empty,
            State::Booting => Phase::Starting,
            State::Locked { .. } => Phase::Locked,
            State::Broken(_) => Phase::Damaged,
            State::Running => Phase::Running,
        });
        self.progress.set(state);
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

    /// Fails at once while the store is not open.
    pub fn wait_until_booted(&self) -> Result<(), Fault> {
        self.store()?;
        self.progress.wait()
    }

    pub(crate) fn boots_within(&self, limit: Duration) -> bool {
        self.progress.settles_within(limit)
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_waits_out_every_state_before_the_boot_has_ended() {
        let progress = Progress::default();
        for (state, is_settled) in [
            (State::Empty, false),
            (State::Booting, false),
            (State::Running, true),
            (State::Broken(Fault::state("damaged")), true),
        ] {
            progress.set(state);
            assert_eq!(progress.settles_within(Duration::ZERO), is_settled);
        }
        assert_eq!(progress.wait(), Err(Fault::state("damaged")));
    }
}
