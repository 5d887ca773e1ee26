//! Sends the owner a copy of the sealed state.

use donjon_protocol::backup::{BackupAnswer, BackupRequest, Piece, Summary};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::Answer;

use crate::access::GRANTS;
use crate::session::Session;

pub fn serve(session: &mut Session, id: u64, _: BackupRequest) -> Result<(), Fault> {
    let (enclave, store) = (session.enclave, session.enclave.store()?);
    if enclave.identity.pin.is_some() {
        // With a copy, its owner could take it back to an earlier state.
        return Err(Fault::refused("this enclave is pinned, and gives its owner no backup"));
    }
    // A backup is wanted most when the disk is failing, so it goes on with what is sealed.
    let synced = enclave.image.sandbox().map_or_else(|| enclave.folder.sync_all(), |it| it.sync());
    enclave.flush_audit();
    let frozen = store.freeze()?;

    let send = |answer| match session.link.stream(id, Answer::Backup(answer)) {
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
