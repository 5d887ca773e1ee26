//! The sealed folder, which the launcher reads and writes for the enclave.

use std::io;

use donjon_platform::Host;
use donjon_protocol::control::{Ask, MAX_TRANSFER, Reply};
use donjon_protocol::fault::Fault;

pub fn change(host: &Host, ask: &Ask) -> Result<(), Fault> {
    host.ask(ask).map(drop).map_err(|error| {
        let message = format!("the host cannot write the sealed state: {error}");
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Fault::limit(message),
            _ => Fault::host(message),
        }
    })
}

/// Removes a file that nothing refers to. If that fails, the next boot tries again.
pub fn discard(host: &Host, file: String) {
    let _ = host.ask(&Ask::Remove { file });
}

pub fn list(host: &Host) -> Result<Vec<String>, Fault> {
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

pub struct Reader<'a> {
    pub host: &'a Host,
    pub file: String,
    pub offset: u64,
}

impl io::Read for Reader<'_> {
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
