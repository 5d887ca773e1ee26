//! Not yet written.

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_: &crate::context::Context, _: Arguments) -> anyhow::Result<()> {
    anyhow::bail!("not yet written")
}
