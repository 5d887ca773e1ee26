//! Tells the owner whether the store is open, and how far its state has come.

use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::session::Status;
use donjon_protocol::state::Mark;

use crate::assembly::Core;
use crate::state::CoreState;

/// Fails if the state is older than the mark `seen`. With `booted`, it waits for the boot.
pub fn serve(core: &Core, seen: Option<Mark>, booted: bool) -> Result<Status, Fault> {
    let state = core.state;
    match state.current() {
        CoreState::Empty => return Ok(Status::Empty),
        CoreState::Locked { sealed, reason } => {
            let refusal =
                Some(reason.kind).filter(|it| matches!(it, FaultKind::State | FaultKind::Refused));
            return Ok(Status::Locked { salt: sealed.salt(), reason: reason.message, refusal });
        }
        _ => {}
    }
    let store = state.store()?;
    seen.map_or(Ok(()), |seen| store.check(&seen))?;
    if booted {
        state.wait_until_booted()?;
    }
    if state.ending().is_some() || state.is_aborting() {
        return Err(Fault::interrupted("the enclave is shutting down"));
    }
    let deployments = core.deployed.ids();
    let mark = store.witness();
    let failure = mark.clone().and_then(|_| store.try_confirm()).err();
    let failure = core.flusher.failure().or(failure);
    Ok(Status::Open { mark: mark.ok(), deployments, failure })
}
