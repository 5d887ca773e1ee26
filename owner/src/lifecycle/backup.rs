//! Backs an enclave up, with its bundle.

use std::io::Write;

use anyhow::Result;
use donjon_admin::Enclave;
use donjon_admin::backup::FinishedBackup;
use donjon_protocol::identity::Name;
use donjon_session::Session;
use donjon_session::record::Record;

use crate::packing::Bundle;
use crate::{Owner, place};

/// Writes a backup to `out`. The enclave may be running or stopped. After an error, `out` holds none.
pub fn back_up(owner: &Owner, name: &Name, out: impl Write) -> Result<FinishedBackup> {
    let record = Record::require(&owner.home, name)?;
    if place::is_stopped(owner, name, &record)? {
        return place::with_core_alone(owner, name, |enclave, session| {
            write(owner, enclave, session, out)
        });
    }
    // This takes no turn, so other commands can change a running enclave meanwhile.
    let (enclave, session) = owner.open(name).map_err(|it| place::explain(name, &record, it))?;
    write(owner, &enclave, session, out)
}

fn write(
    owner: &Owner,
    enclave: &Enclave,
    mut session: Session,
    out: impl Write,
) -> Result<FinishedBackup> {
    let bundle = Bundle::again(owner, &enclave.name, enclave.packed_for_backup(&session)?)?;
    bundle.check_files()?;
    let progress = owner.console.progress("backing up");
    enclave.back_up(&mut session, out, |out| bundle.write(out), progress)
}
