//! A view of files that takes no namespace: one folder to read, by Landlock.
//!
//! Unlike a mount namespace, this does not hide which other files exist.

use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    path_beneath_rules,
};
use rustix::process::DumpableBehavior;

use crate::{Error, Result, Step};

pub fn enter(folder: &Path) -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .step("close the memory")?;
    std::env::set_current_dir(folder).step("enter the bundle")?;
    let readable = path_beneath_rules([".", "/dev/urandom"], AccessFs::from_read(ABI::V1));
    let restricted = (|| {
        Ruleset::default()
            .handle_access(AccessFs::from_all(ABI::V5))?
            .create()?
            .add_rules(readable)?
            .restrict_self()
    })();
    match restricted {
        Ok(status) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        Ok(_) => {
            Err(Error::Unusable("cannot hide the host's files: Landlock is not enforced".into()))
        }
        Err(error) => Err(Error::Unusable(format!("cannot hide the host's files: {error}"))),
    }
}
