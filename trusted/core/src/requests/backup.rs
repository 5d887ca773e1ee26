//! Sends the owner a copy of the sealed state.

use std::sync::Arc;

use donjon_protocol::backup::{BackupAnswer, Piece, Summary};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Answer;

use crate::access::GRANTS;
use crate::assembly::Core;
use crate::link::TlsLink;

pub fn serve(core: &Core, link: &Arc<TlsLink>, id: u64) -> Result<(), Fault> {
    let store = core.state.store()?;
    if core.identity.pin.is_some() {
        // With a copy, its owner could take it back to an earlier state.
        return Err(Fault::refused("this enclave is pinned, and gives its owner no backup"));
    }
    // A backup is wanted most when the disk is failing, so it goes on with what is sealed.
    let synced = core.data.sync();
    core.flusher.flush_audit();
    let frozen = store.freeze(core.state.history.for_backup())?;

    let send = |answer| match link.stream(id, Answer::Backup(answer)) {
        true => Ok(()),
        false => Err(Fault::failed("the client has gone")),
    };
    let (mark, grants, size) = (frozen.mark(), frozen.value(GRANTS)?, frozen.size());
    send(BackupAnswer::Begin(Summary { mark, grants, size, unsealed: synced.err() }.into()))?;
    let damage = frozen.copy(|file, bytes| {
        send(BackupAnswer::Piece(Piece { file: file.into(), bytes: bytes.into() }))
    })?;
    damage.map_or(Ok(()), |fault| send(BackupAnswer::Damaged(fault)))
}
