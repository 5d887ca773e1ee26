//! `donjon backup` and `donjon restore`.

use anyhow::{Result, bail};
use donjon_protocol::identity::Name;

use crate::context::Context;

#[derive(clap::Args)]
pub struct Backup {
    /// The enclave
    pub name: Name,
}

impl Backup {
    pub fn run(self, _context: &Context) -> Result<()> {
        bail!("backups are not built yet")
    }
}

#[derive(clap::Args)]
pub struct Restore {
    /// The enclave
    pub name: Name,
}

impl Restore {
    pub fn run(self, _context: &Context) -> Result<()> {
        bail!("backups are not built yet")
    }
}
