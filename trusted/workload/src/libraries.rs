//! The shared libraries that travel with code. They lie in `/work`, where the loader looks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use donjon_core::Deployment;
use donjon_protocol::crypto::Digest;
use donjon_protocol::fault::Fault;
use donjon_protocol::workload::{Area, NEEDED};
use parking_lot::Mutex;

use crate::workspace;

static PROVIDED: Mutex<BTreeMap<String, Digest>> = Mutex::new(BTreeMap::new());

/// The libraries that were new.
pub struct NewLibraries(Vec<String>);

/// Whether the deployment brings another version of a library that is already in place. The loader
/// keeps one library of each name, so the new version takes a restart.
pub fn would_replace(deployment: &Deployment) -> bool {
    let provided = PROVIDED.lock();
    needed(deployment).any(|(name, digest)| provided.get(name).is_some_and(|it| it != digest))
}

/// Moves a deployment's libraries to where the loader finds them.
pub fn provide(deployment: &Deployment) -> Result<NewLibraries, Fault> {
    let (mut provided, mut new) = (PROVIDED.lock(), Vec::new());
    for (name, digest) in needed(deployment) {
        if provided.get(name) == Some(digest) {
            continue;
        }
        let path = format!("{}/{NEEDED}{name}", workspace::area(deployment.id, Area::Code));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))
            .and_then(|()| fs::rename(&path, place(name)))
            .map_err(workspace::fault)?;
        if provided.insert(name.into(), *digest).is_none() {
            new.push(name.into());
        }
    }
    Ok(NewLibraries(new))
}

impl NewLibraries {
    /// Removes the libraries again. This is for code that the loader has rejected, so that none of
    /// them is loaded.
    pub fn withdraw(self) {
        for name in self.0 {
            let _ = fs::remove_file(place(&name));
            PROVIDED.lock().remove(&name);
        }
    }
}

fn needed(deployment: &Deployment) -> impl Iterator<Item = (&str, &Digest)> {
    let code = deployment.contents.code.iter();
    code.filter_map(|(name, digest)| Some((name.strip_prefix(NEEDED)?, digest)))
}

fn place(name: &str) -> String {
    format!("/work/{name}")
}
