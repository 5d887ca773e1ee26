//! A restore or a change of runtime takes several steps, and its command may be killed between any
//! two. So it leaves a note, and the next command that starts the enclave ends it one way or the other.

use std::path::PathBuf;

use anyhow::Result;
use donjon_local_files::At;
use donjon_protocol::crypto::Nonce;
use donjon_protocol::encoding::{Bytes, Stored};
use donjon_protocol::identity::Name;
use donjon_protocol::state::Mark;
use donjon_session::record::{Packed, Record};
use minicbor::{Decode, Encode};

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

/// Kept on the disk while a restore that the owner has agreed to is under way.
#[derive(Clone, Encode, Decode)]
pub struct Restoring {
    #[n(0)]
    pub id: Nonce,
    /// The restored enclave's.
    #[n(1)]
    pub record: Record,
    #[n(2)]
    pub mark: Mark,
    /// Whether the owner has let it leave hardware.
    #[n(3)]
    pub is_exposed: bool,
    /// Whether this machine expects the backup's state by now.
    #[n(4)]
    pub is_in_place: bool,
}

/// Kept on the disk while an upgrade to a release is under way.
#[derive(Clone, Encode, Decode)]
pub struct ReleaseUpgrade {
    #[n(0)]
    pub before: Record,
    /// The new bundle's.
    #[n(1)]
    pub measurement: Bytes,
    /// The last deployment that the enclave had judged before it was given the release. While this
    /// is `None`, an interrupted upgrade is taken back.
    #[n(2)]
    pub last_judged: Option<u64>,
    /// The deployment that holds the release.
    #[n(3)]
    pub deployment: Option<u64>,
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

/// The bundle that the enclave may yet go to, beside those of its record.
pub fn awaited_bundle(owner: &Owner, name: &Name) -> Result<Option<Packed>> {
    Ok(Unfinished::load(owner, name)?.and_then(|unfinished| match unfinished {
        Unfinished::Restore(restoring) => restoring.record.packed,
        Unfinished::Release(upgrade) => upgrade.before.packed,
    }))
}
