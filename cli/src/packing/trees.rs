//! The files of named enclaves' bundles. They are kept apart from the cache, since what they were
//! made from may be gone, and for as long as an enclave of this machine names them.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;
use donjon_host::bundle::{Label, Trees};
use donjon_host::resident::LABEL;
use donjon_local_files::At;
use donjon_protocol::crypto::Digest;
use donjon_session::record::Record;

use crate::commands::lifecycle;
use crate::context::Context;

/// While a command has one, no tree is removed: it may be about to name it.
pub struct Claim {
    _locked: File,
}

impl Claim {
    pub fn new(context: &Context) -> Result<Self> {
        let folder = context.home.trees();
        donjon_local_files::make_folder(&folder)?;
        let locked = File::open(&folder).and_then(|it| it.lock_shared().map(|()| it));
        Ok(Self { _locked: locked.at("lock", folder)? })
    }
}

/// Removes those that nothing names any more. Whatever stands in the way leaves that to the next.
pub fn sweep(context: &Context) {
    if let Ok(folder) = File::open(context.home.trees())
        && folder.try_lock().is_ok()
        && let Ok(in_use) = in_use(context)
    {
        let _ = Trees::kept(&context.home).retain(&in_use);
    }
}

fn in_use(context: &Context) -> Result<BTreeSet<Digest>> {
    let mut trees = BTreeSet::new();
    for name in context.home.enclaves()? {
        let Record { packed, superseded, .. } =
            Record::load(&context.home, &name)?.unwrap_or_default();
        let awaited = lifecycle::awaited_bundle(context, &name)?;
        trees
            .extend([packed, superseded, awaited].into_iter().flatten().map(|it| it.identity.tree));
        let label = donjon_local_files::load::<Label>(&context.home.enclave(&name).join(LABEL))?;
        trees.extend(label.map(|label| label.identity.tree));
    }
    Ok(trees)
}
