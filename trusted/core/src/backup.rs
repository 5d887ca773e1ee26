//! Sends the owner a copy of the sealed state.

use donjon_protocol::backup::BackupRequest;
use donjon_protocol::fault::Fault;

use crate::session::Session;

pub fn serve(_session: &mut Session, _id: u64, _request: BackupRequest) -> Result<(), Fault> {
    Err(Fault::failed("backups are not built yet"))
}
