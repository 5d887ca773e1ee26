//! The life of a named enclave, and the steps that its operations share.
//!
//! An operation that changes an enclave takes its [turn](Owner::turn), so no two interleave.

mod backup;
mod consent;
mod release;
mod restore;
mod start;
mod stop;
mod unfinished;
mod upgrade;

use anyhow::{Context as _, Result, ensure};
use donjon_admin::{Enclave, Opening};
use donjon_protocol::identity::{Kind, Name};
use donjon_session::Session;
use donjon_session::record::{Location, Packed, Record};

pub use backup::back_up;
pub use restore::{RestoreOptions, bundle_of_backup, restore};
pub use start::{start, start_default};
pub use stop::{remove, stop};
pub(crate) use unfinished::awaited_bundle;
pub(crate) use upgrade::replace_bundle;
pub use upgrade::{UnlockOptions, exposes, pack, supersede, unlock, upgrade};

use crate::options::LaunchOptions;
use crate::{Owner, UsageError, last_log, membership};

fn packed_here<'a>(name: &Name, record: &'a Record) -> Result<&'a Packed> {
    record.packed.as_ref().with_context(|| {
        format!(
            "`{name}` was packed on another machine, or after this one's backup; do this there, or \
             bring its file enclaves/{name}/record here. `donjon rm {name} --forget` gives it up"
        )
    })
}

fn check_same_kind(name: &Name, packed: &Packed, wanted: Kind) -> Result<()> {
    let kind = packed.identity.kind;
    ensure!(
        kind == wanted,
        "`{name}` is a {kind} enclave; choose another name, or `donjon rm {name}`"
    );
    Ok(())
}

fn is_remote(record: &Record) -> bool {
    matches!(record.place, Location::Served(_) | Location::Connected(_))
}

/// Before anything is started for a `--join` that cannot work.
fn check_join(owner: &Owner, name: &Name, launch: &LaunchOptions, kind: Kind) -> Result<()> {
    let Some(target) = &launch.join else { return Ok(()) };
    ensure!(
        launch.pin.is_none(),
        UsageError(
            "a pinned enclave joins no cluster, whose members run code in each other".into()
        )
    );
    membership::find(owner, target, name, kind).map(drop)
}

fn note_join(owner: &Owner, name: &Name, launch: &LaunchOptions) -> Result<()> {
    launch.join.iter().try_for_each(|target| membership::join_later(owner, name, target))
}

/// Waits for the workload to boot. Also gives the deployments in use.
fn booted(owner: &Owner, enclave: &mut Enclave, opening: Opening) -> Result<(Session, Vec<u64>)> {
    let mut session = enclave.open(opening)?;
    let deployments = enclave
        .remember(&mut session, true)
        .inspect_err(|it| last_log::show_why_it_ended(owner, enclave, it))?;
    Ok((session, deployments))
}
