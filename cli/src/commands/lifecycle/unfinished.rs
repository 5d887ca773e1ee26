//! A restore or a change of runtime takes several steps, and its command may be killed between any
//! two. So it leaves a note, and the next command that starts the enclave ends it one way or the other.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use donjon_local_files::At;
use donjon_protocol::encoding::Stored;
use donjon_protocol::identity::Name;
use donjon_session::record::Packed;
use minicbor::{Decode, Encode};

use super::release::Moving;
use super::restore::Restoring;
use crate::context::Context;

#[derive(Encode, Decode)]
pub enum Unfinished {
    #[n(0)]
    Restore(#[n(0)] Box<Restoring>),
    #[n(1)]
    Release(#[n(0)] Box<Moving>),
}

impl Stored for Unfinished {
    const FORMAT: &'static str = "unfinished change";
}

fn path(context: &Context, name: &Name) -> PathBuf {
    context.home.enclave(name).join("unfinished")
}

impl Unfinished {
    pub fn load(context: &Context, name: &Name) -> Result<Option<Self>> {
        Ok(donjon_local_files::load(&path(context, name))?)
    }

    pub fn save(self, context: &Context, name: &Name) -> Result<()> {
        Ok(donjon_local_files::save(&path(context, name), &self)?)
    }

    pub fn clear(context: &Context, name: &Name) -> Result<()> {
        let path = path(context, name);
        Ok(donjon_local_files::if_present(std::fs::remove_file(&path))
            .map(drop)
            .at("remove", path)?)
    }
}

/// Call it with the enclave's turn.
pub fn finish(context: &Context, name: &Name) -> Result<()> {
    match Unfinished::load(context, name)? {
        None => Ok(()),
        Some(Unfinished::Restore(restoring)) => {
            restoring.resume(context, name).with_context(|| {
                format!("a restore of `{name}` is unfinished, and `donjon restore` begins it anew")
            })
        }
        Some(Unfinished::Release(moving)) => moving
            .resume(context, name)
            .with_context(|| format!("an upgrade of `{name}` to another release is unfinished")),
    }
}

/// The bundle that the enclave may yet go to, beside those of its record.
pub fn awaited_bundle(context: &Context, name: &Name) -> Result<Option<Packed>> {
    Ok(Unfinished::load(context, name)?.and_then(|unfinished| match unfinished {
        Unfinished::Restore(restoring) => restoring.record.packed,
        Unfinished::Release(moving) => moving.before.packed,
    }))
}
