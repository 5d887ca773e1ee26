//! Reads a file of code, and what it needs with it, as its kind of enclave wants it.

pub mod tls;

use std::path::Path;

use anyhow::{Result, ensure};
use donjon_client::workload::{CodeKind, Workload};
use donjon_protocol::identity::Kind;

/// Nothing may take more than `limit` bytes.
pub fn add(workload: &mut Workload, path: &Path, limit: u64) -> Result<()> {
    match CodeKind::of(path)? {
        CodeKind::Lua => Ok(workload.add_script(path, limit)?),
        CodeKind::Library => Ok(workload.add_library(path, limit)?),
        CodeKind::Sites => tls::add(workload, path, limit),
        CodeKind::Release | CodeKind::Module | CodeKind::Escript => {
            Ok(workload.add_code(path, limit)?)
        }
    }
}

pub fn check_kind(path: &Path, kind: Kind) -> Result<()> {
    let needed = CodeKind::of(path)?.image();
    ensure!(
        needed == kind,
        "{} is for a {needed} enclave, and this is a {kind} enclave",
        path.display()
    );
    Ok(())
}
