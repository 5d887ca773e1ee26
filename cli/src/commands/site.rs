//! Not yet written.

use crate::context::Context;
use donjon_protocol::identity::Name;

pub fn before_deploy(_: &Context, _: &Name, _: &[std::path::PathBuf]) -> anyhow::Result<()> {
    Ok(())
}

pub fn metrics(_: &Context, _: &Name) -> anyhow::Result<()> {
    anyhow::bail!("not yet written")
}
