//! The names whose state the owner has moved from hardware to a host that can read it.
//!
//! That host knows a key that hardware has used, and can forge state under it for ever. So the name
//! is never used on hardware again, and the note of that outlives `donjon rm`.

use donjon_home::Home;
use donjon_protocol::identity::Name;

use crate::{Error, Result};

pub fn allow(home: &Home, name: &Name) -> Result<()> {
    Ok(donjon_home::replace(&home.exposed(name), &[])?)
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
