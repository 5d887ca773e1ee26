//! Backups: an enclave's sealed state and its bundle, in one file that only its owner can read.

mod file;

use std::io::{BufWriter, Write};

use donjon_protocol::backup::{BackupAnswer, BackupRequest, Summary};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, CHUNK, Request};
use donjon_session::record::Packed;
use donjon_session::{Error, Result, Session};

pub use self::file::{BackupHead, BackupReader, BackupWriter};
use crate::Enclave;

/// A backup that has been written to its end.
pub struct FinishedBackup {
    pub summary: Summary,
    /// Set if the host had damaged a part of the state. The backup holds that part as the host gave
    /// it.
    pub damage: Option<Fault>,
}

impl Enclave {
    /// Gives how the enclave in `session` was packed. Fails if it cannot be backed up from this
    /// machine.
    pub fn packed_for_backup(&self, session: &Session) -> Result<&Packed> {
        let name = &self.name;
        if !self.is_owned() {
            return Err(Error::Untrusted(format!("only the owner of `{name}` can back it up")));
        }
        if session.attested().identity.pin.is_some() {
            return Err(Error::Untrusted(format!(
                "`{name}` is pinned, so its owner can neither open its state nor put back an \
                 older one; its host can copy the folders `sealed` and `pinned` while it is stopped"
            )));
        }
        session.require_operations("backups")?;
        self.packed_as(session).ok_or_else(|| {
            Error::Input(format!(
                "`{name}` was packed on another machine, and a backup holds its bundle; do this there"
            ))
        })
    }

    /// `write_bundle` writes the bundle of [`Enclave::packed_for_backup`]. After an error, `out`
    /// holds no backup.
    pub fn back_up<E: From<Error>>(
        &self,
        session: &mut Session,
        out: impl Write,
        write_bundle: impl FnOnce(&mut dyn Write) -> std::result::Result<(), E>,
        mut progress: impl FnMut(u64, u64),
    ) -> std::result::Result<FinishedBackup, E> {
        let packed = self.packed_for_backup(session)?.clone();
        let Answer::Backup(BackupAnswer::Begin(summary)) =
            session.ask(Request::Backup(BackupRequest))?
        else {
            return Err(Error::unexpected().into());
        };
        let (summary, made) = (*summary, jiff::Timestamp::now().as_second());
        let head = BackupHead { packed, summary: summary.clone(), made };
        let mut file = BackupWriter::begin(out, self.key(), head)?;
        let mut bundle = BufWriter::with_capacity(CHUNK, file.bundle());
        write_bundle(&mut bundle)?;
        bundle.flush().map_err(file::unwritable)?;
        drop(bundle);

        let (mut size, mut damage) = (0, None);
        loop {
            match session.receive()? {
                Answer::Backup(BackupAnswer::Piece(piece)) => {
                    size += piece.bytes.len() as u64;
                    file.add(piece)?;
                    progress(size, summary.size);
                }
                Answer::Backup(BackupAnswer::Damaged(fault)) => damage = Some(fault),
                Answer::Done if size == summary.size => break,
                _ => return Err(Error::unexpected().into()),
            }
        }
        file.finish()?;
        Ok(FinishedBackup { summary, damage })
    }
}
