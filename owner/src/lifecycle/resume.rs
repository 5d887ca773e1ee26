//! Ends a change whose command was killed, by completing it or by taking it back.

use anyhow::{Context as _, Result};
use donjon_protocol::identity::Name;

use super::unfinished::Unfinished;
use crate::Owner;

/// Call it with the enclave's turn.
pub fn finish(owner: &Owner, name: &Name) -> Result<()> {
    match Unfinished::load(owner, name)? {
        None => Ok(()),
        Some(Unfinished::Restore(restoring)) => restoring.resume(owner, name).with_context(|| {
            format!("a restore of `{name}` is unfinished, and `donjon restore` begins it anew")
        }),
        Some(Unfinished::Release(upgrade)) => upgrade
            .resume(owner, name)
            .with_context(|| format!("an upgrade of `{name}` to another release is unfinished")),
    }
}
