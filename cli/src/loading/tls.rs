//! Reads a file for its enclave.

use std::path::Path;

use anyhow::Result;
use donjon_client::workload::{self, Workload};
use donjon_protocol::workload::Area;

pub fn add(workload: &mut Workload, path: &Path, limit: u64) -> Result<()> {
    Ok(workload.insert(Area::Code, &workload::name_of(path), workload::read(path, limit)?)?)
}
