//! Reads a shared library, and those that it needs.

use std::path::Path;

use anyhow::Result;
use donjon_client::workload::Workload;

pub fn add(workload: &mut Workload, path: &Path, limit: u64) -> Result<()> {
    Ok(workload.add_library(path, limit)?)
}
