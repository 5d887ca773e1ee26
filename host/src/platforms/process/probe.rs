//! Builds a sandbox with nothing in it, to see whether this host allows that.

use std::path::Path;

use donjon_launcher::sandbox::volume::NO_ABORT;
use donjon_launcher::sandbox::{Sandbox, SandboxPlan};
use donjon_protocol::crypto::{Digest, Secret};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};

use crate::{Error, Result, Step};

/// Fails with the cause and its fix.
pub fn probe(executable: &Path, with_volume: bool) -> Result<()> {
    let identity = Identity {
        kind: Kind::Native,
        platform: Platform::Process,
        owner: Secret::random().public_key(),
        name: "probe".parse().ok().filter(|_| with_volume),
        tree: Digest::of(&[]),
        runtime: String::new(),
        limits: Limits { memory: 64 << 20, ..Limits::default() },
        pin: None,
        unlock: Unlock::Platform,
        coordinator: None,
    };
    let tree = tempfile::tempdir().step("make a folder")?;
    let (diagnostics, output) = std::io::pipe().step("make a pipe")?;
    let plan = SandboxPlan::new(identity, tree.path().into(), Default::default());
    Sandbox::start(executable, &plan, &output, None).step("start a keeper")?.await_built()?;
    drop(output);
    match std::io::read_to_string(diagnostics).step("hear from the keeper")?.contains(NO_ABORT) {
        true => Err(Error::Unusable(format!("/data can be mounted, but {NO_ABORT}"))),
        false => Ok(()),
    }
}
