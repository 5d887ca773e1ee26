//! The names whose state the owner has moved from hardware to a host that can read it.
//!
//! Such a host knows a key that was used on hardware, and can forge state under that key for ever.
//! So the name is never used on hardware again, and the file that records this outlives
//! `donjon rm`.

use std::path::PathBuf;

use donjon_local_files::{At, Home};
use donjon_protocol::identity::Name;
use donjon_session::{Error, Result};

fn consent(home: &Home, name: &Name) -> PathBuf {
    home.enclave(name).join("may-expose")
}

/// Records the owner's consent, for whichever command unlocks the next bundle. The name is not yet
/// banned from hardware.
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

/// Bans the name from hardware. Call this just before the key is sent.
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
