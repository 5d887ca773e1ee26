//! A restore or a change of runtime takes several steps, and its command may be killed between any
//! two. So it leaves a note, and the next command that starts the enclave ends it one way or the other.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use donjon_local_files::At;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_session::record::Packed;
use minicbor::{Decode, Encode};

use super::release::ReleaseUpgrade;
use super::restore::Restoring;
use crate::Owner;

#[derive(Encode, Decode)]
pub enum Unfinished {
    #[n(0)]
    Restore(#[n(0)] Box<Restoring>),
    #[n(1)]
    Release(#[n(0)] Box<ReleaseUpgrade>),
}

impl Stored for Unfinished {
    const FORMAT: &'static str = "unfinished change";
}

fn path(owner: &Owner, name: &Name) -> PathBuf {
    owner.home.enclave(name).join("unfinished")
}

impl Unfinished {
    pub fn load(owner: &Owner, name: &Name) -> Result<Option<Self>> {
        Ok(donjon_local_files::load(&path(owner, name))?)
    }

    pub fn save(self, owner: &Owner, name: &Name) -> Result<()> {
        Ok(donjon_local_files::save(&path(owner, name), &self)?)
    }

    pub fn clear(owner: &Owner, name: &Name) -> Result<()> {
        let path = path(owner, name);
        Ok(donjon_local_files::if_present(std::fs::remove_file(&path))
            .map(drop)
            .at("remove", path)?)
    }
}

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

/// The bundle that the enclave may yet go to, beside those of its record.
pub fn awaited_bundle(owner: &Owner, name: &Name) -> Result<Option<Packed>> {
    Ok(Unfinished::load(owner, name)?.and_then(|unfinished| match unfinished {
        Unfinished::Restore(restoring) => restoring.record.packed,
        Unfinished::Release(upgrade) => upgrade.before.packed,
    }))
}
