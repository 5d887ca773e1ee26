//! Evidence and a sealing key that the launcher makes, where no hardware does.
//!
//! They protect nothing from the host, and no owner takes this evidence for that of hardware.

use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::evidence::{Evidence, ReportData};
use donjon_protocol::fault::Fault;

use crate::{LauncherLink, SealingKey};

pub fn evidence(launcher: &LauncherLink, data: &ReportData) -> Result<Evidence, Fault> {
    match launcher.ask(&Ask::Evidence(*data)) {
        Ok(Reply::Evidence(evidence @ Evidence::Simulated { .. })) => Ok(evidence),
        _ => Err(Fault::host("the launcher gave no simulated evidence")),
    }
}

pub fn sealing_key(launcher: &LauncherLink) -> Result<SealingKey, Fault> {
    match launcher.ask(&Ask::SealingKey) {
        Ok(Reply::Key(key)) => Ok(SealingKey::lasting(key, None)),
        _ => Err(Fault::host("the launcher gave no sealing key")),
    }
}
