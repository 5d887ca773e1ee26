//! The sealed folder, which the launcher reads and writes for the enclave.

use std::io;
use std::os::unix::fs::FileExt;

use donjon_platforms::LauncherLink;
use donjon_protocol::control::{Ask, MAX_TRANSFER, Reply};
use donjon_protocol::fault::Fault;
use rustix::fs::SeekFrom;

/// A larger write is left to the launcher, which makes the disk start writing sooner.
const SMALL_WRITE: usize = 256 << 10;

pub fn change(host: &LauncherLink, ask: &Ask) -> Result<(), Fault> {
    // Only the launcher makes a journal longer, since it writes zeros ahead.
    if let Ask::Write { file, offset, bytes, sync: true } = ask
        && bytes.len() < SMALL_WRITE
        && let Some(file) = host.borrowed_file(file)
        && rustix::fs::seek(&*file, SeekFrom::End(0))
            .is_ok_and(|end| offset + bytes.len() as u64 <= end)
    {
        return file
            .write_all_at(bytes, *offset)
            .and_then(|()| file.sync_data())
            .map_err(unwritable);
    }
    host.ask(ask).map(drop).map_err(unwritable)
}

pub fn unwritable(error: io::Error) -> Fault {
    let message = format!("the host cannot write the sealed state: {error}");
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Fault::limit(message),
        _ => Fault::host(message),
    }
}

/// Removes a file that nothing refers to. If that fails, the next boot tries again.
pub fn discard(host: &LauncherLink, file: String) {
    host.return_file(&file);
    let _ = host.ask(&Ask::Remove { file });
}

pub fn list(host: &LauncherLink) -> Result<Vec<String>, Fault> {
    match host.ask(&Ask::List) {
        Ok(Reply::Names(names)) => Ok(names),
        _ => Err(Fault::host("the host cannot list the sealed folder")),
    }
}

pub fn unreadable(file: &str, error: &io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::NotFound => unusable(file, "is missing"),
        _ => Fault::host(format!("the host cannot read the sealed file `{file}`: {error}")),
    }
}

pub fn unusable(file: &str, how: &str) -> Fault {
    Fault::state(format!("the sealed file `{file}` {how}; restore the sealed folder from a backup"))
}

pub struct SealedFileReader<'a> {
    pub host: &'a LauncherLink,
    pub file: String,
    pub offset: u64,
}

impl io::Read for SealedFileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(MAX_TRANSFER);
        let ask = Ask::Read { file: self.file.clone(), offset: self.offset, length: length as u32 };
        match self.host.ask(&ask)? {
            Reply::Bytes(bytes) if bytes.len() <= length => {
                buffer[..bytes.len()].copy_from_slice(&bytes);
                self.offset += bytes.len() as u64;
                Ok(bytes.len())
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
