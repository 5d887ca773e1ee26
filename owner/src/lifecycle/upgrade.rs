//! Gives an enclave a new bundle: as a file for its host, or by having it launched.

use std::path::Path;

use anyhow::Result;
use donjon_admin::exposure;
use donjon_protocol::identity::{Kind, Name};
use donjon_session::record::Record;

use super::sweep::sweep;
use super::{release, resume};
use crate::deploy::Changes;
use crate::next_bundle::{exposes, replace_bundle, supersede};
use crate::options::{HostOptions, LaunchOptions};
use crate::{Owner, join_target, membership, sites};

/// Where `pack` writes.
pub struct PackOutputs<'a> {
    /// For a host that uses `donjon launch`.
    pub bundle: Option<&'a Path>,
    /// For a cloud.
    pub disk: Option<&'a Path>,
}

/// Writes a bundle or its disk to `out`, and gives the enclave's record as it is then.
/// Without a `kind`, it is the next bundle of an enclave that exists.
pub fn pack(
    owner: &Owner,
    kind: Option<Kind>,
    name: &Name,
    launch: &LaunchOptions,
    out: &PackOutputs,
) -> Result<Record> {
    let _turn = owner.turn(name)?;
    let packed = write_bundle(owner, kind, name, launch, out);
    sweep(owner);
    packed
}

fn write_bundle(
    owner: &Owner,
    kind: Option<Kind>,
    name: &Name,
    launch: &LaunchOptions,
    out: &PackOutputs,
) -> Result<Record> {
    if kind.is_none() {
        resume::finish(owner, name)?;
    }
    donjon_admin::cluster::recover_record(owner, name)?;
    let mut record = match kind {
        None => Record::require(&owner.home, name)?,
        Some(_) => Record::load(&owner.home, name)?.unwrap_or_default(),
    };
    let before = record.clone();
    let launch = &LaunchOptions { from_disk: out.disk.is_some(), ..launch.clone() };
    let bundle = supersede(owner, name, launch, &mut record, kind)?;
    out.bundle.map_or(Ok(()), |path| bundle.save(path))?;
    out.disk.map_or(Ok(()), |path| bundle.save_disk(path))?;
    bundle.keep_if_pinned(owner, name)?;
    if exposes(&before, bundle.packed.evidence) {
        exposure::allow(&owner.home, name)?;
    }
    join_target::save(owner, name, launch)?;
    record.save(&owner.home, name)?;
    Ok(record)
}

/// Has the enclave's host launch a new bundle, and gives that the enclave's state. With a `release`,
/// that is deployed too, on its own runtime, and both are taken back if it does not come up.
pub fn upgrade(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
    release: Option<(&Path, &Changes)>,
) -> Result<()> {
    let _turn = owner.turn(name)?;
    let upgraded = resume::finish(owner, name).and_then(|()| {
        match release {
            Some((path, changes)) => {
                let runtime = launch.runtime.clone().or(Some(path.into()));
                let launch = &LaunchOptions { runtime, ..launch.clone() };
                release::upgrade(owner, name, launch, host, changes, path)?
            }
            None => replace_bundle(owner, name, launch, host)?,
        }
        membership::settle(owner, name)?;
        sites::after_start(owner, name)
    });
    sweep(owner);
    upgraded
}
