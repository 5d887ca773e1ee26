//! Removes the files of bundles that are no longer used.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;
use donjon_host::bundle::{Label, Trees};
use donjon_host::standalone::LABEL;
use donjon_protocol::crypto::Digest;
use donjon_session::record::Record;

use super::unfinished::awaited_bundle;
use crate::Owner;

/// Removes the trees that no enclave refers to. If that fails, a later command does it.
pub fn sweep(owner: &Owner) {
    if let Ok(folder) = File::open(owner.home.trees())
        && folder.try_lock().is_ok()
        && let Ok(in_use) = in_use(owner)
    {
        let _ = Trees::kept(&owner.home).retain(&in_use);
    }
}

fn in_use(owner: &Owner) -> Result<BTreeSet<Digest>> {
    let mut trees = BTreeSet::new();
    for name in owner.home.enclaves()? {
        let Record { packed, superseded, .. } =
            Record::load(&owner.home, &name)?.unwrap_or_default();
        let awaited = awaited_bundle(owner, &name)?;
        trees
            .extend([packed, superseded, awaited].into_iter().flatten().map(|it| it.identity.tree));
        let label = donjon_local_files::load::<Label>(&owner.home.enclave(&name).join(LABEL))?;
        trees.extend(label.map(|label| label.identity.tree));
    }
    Ok(trees)
}
