//! The names whose state the owner has moved from hardware to a host that can read it.
//!
//! That host knows a key that hardware has used, and can forge state under it for ever. So the name
//! is never used on hardware again, and the note of that outlives `donjon rm`.

use std::path::PathBuf;

use donjon_local_files::{At, Home};
use donjon_protocol::identity::Name;
use donjon_session::{Error, Result};

fn consent(home: &Home, name: &Name) -> PathBuf {
    home.enclave(name).join("may-expose")
}

/// The owner's consent, for whichever command unlocks the next bundle. It bans nothing yet.
pub fn allow(home: &Home, name: &Name) -> Result<()> {
    Ok(donjon_local_files::replace(&consent(home, name), &[])?)
}

pub fn withdraw(home: &Home, name: &Name) -> Result<()> {
    let path = consent(home, name);
    Ok(donjon_local_files::if_present(std::fs::remove_file(&path)).map(drop).at("remove", path)?)
}

pub(crate) fn is_allowed(home: &Home, name: &Name) -> bool {
    consent(home, name).exists() || has_happened(home, name)
}

/// Just before the key is sent.
pub(crate) fn record(home: &Home, name: &Name) -> Result<()> {
    Ok(donjon_local_files::replace(&home.exposed(name), &[])?)
}

pub fn has_happened(home: &Home, name: &Name) -> bool {
    home.exposed(name).exists()
}

pub fn check_never(home: &Home, name: &Name) -> Result<()> {
    if has_happened(home, name) {
        return Err(Error::Untrusted(format!(
            "the secrets of `{name}` were once exposed to a host, which can forge state for that \
             name on hardware too; choose another name"
        )));
    }
    Ok(())
}
