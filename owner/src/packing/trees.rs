//! The files of named enclaves' bundles. What they were made from may be gone, so they are not left
//! to the cache. They are kept for as long as an enclave of this machine refers to them.

use std::fs::File;

use anyhow::Result;
use donjon_local_files::At;

use crate::Owner;

/// While any command holds one, no tree is removed. That command may be about to refer to a tree.
pub struct TreesLock {
    _locked: File,
}

impl TreesLock {
    pub fn new(owner: &Owner) -> Result<Self> {
        let folder = owner.home.trees();
        donjon_local_files::make_folder(&folder)?;
        let locked = File::open(&folder).and_then(|it| it.lock_shared().map(|()| it));
        Ok(Self { _locked: locked.at("lock", folder)? })
    }
}
