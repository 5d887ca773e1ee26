//! The life of a named enclave, and the steps that its operations share.
//!
//! An operation that changes an enclave takes its [turn](Owner::turn), so no two interleave.

mod backup;
mod consent;
mod release;
mod restore;
mod restored_state;
mod restoring;
mod resume;
mod start;
mod stop;
mod sweep;
mod unfinished;
mod unlock;
mod upgrade;

use anyhow::Result;
use donjon_admin::{Enclave, Opening};
use donjon_session::Session;

pub use backup::back_up;
pub use restore::{RestoreOptions, bundle_of_backup, restore};
pub use start::{start, start_default};
pub use stop::{remove, stop};
pub use unlock::{UnlockOptions, unlock};
pub use upgrade::{PackOutputs, pack, upgrade};

pub use crate::next_bundle::{exposes, supersede};
use crate::{Owner, last_log};

/// Waits for the workload to boot. Also gives the deployments in use.
fn booted(owner: &Owner, enclave: &mut Enclave, opening: Opening) -> Result<(Session, Vec<u64>)> {
    let opened = enclave.open(opening);
    owner.pass_on_cautions(enclave);
    let mut session = opened?;
    let deployments = enclave
        .remember(&mut session, true)
        .inspect_err(|it| last_log::show_why_it_ended(owner, enclave, it))?;
    Ok((session, deployments))
}
