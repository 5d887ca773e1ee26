//! A launcher that keeps the sealed folder in memory, where it can be tampered with.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use donjon_platforms::LauncherLink;
use donjon_protocol::control::{Ask, MAX_CONTROL_MESSAGE, Reply};
use donjon_protocol::encoding::{frame, read_frame};

const NO_SUCH_FILE: Reply = Reply::Failed { errno: 2 };

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Disk {
    pub files: Files,
    /// False replies, each under the number of the request that it answers.
    pub lies: BTreeMap<usize, Reply>,
    pub asks: usize,
}

pub fn start() -> (Arc<LauncherLink>, Arc<Mutex<Disk>>) {
    let ((enclave, mut socket), disk) =
        (UnixStream::pair().unwrap(), Arc::<Mutex<Disk>>::default());
    let served = disk.clone();
    std::thread::spawn(move || {
        while let Ok(ask) = read_frame(&socket, MAX_CONTROL_MESSAGE) {
            let reply = served.lock().unwrap().serve(ask).unwrap_or(NO_SUCH_FILE);
            socket.write_all(&frame(&reply)).unwrap();
        }
    });
    (LauncherLink::over(enclave.into()).into(), disk)
}

impl Disk {
    fn serve(&mut self, ask: Ask) -> Option<Reply> {
        self.asks += 1;
        if let Some(lie) = self.lies.remove(&(self.asks - 1)) {
            return Some(lie);
        }
        match ask {
            Ask::List => return Some(Reply::Names(self.files.keys().cloned().collect())),
            Ask::Read { file, offset, length } => {
                let rest = self.files.get(&file)?.get(offset as usize..).unwrap_or_default();
                return Some(Reply::Bytes(rest[..rest.len().min(length as usize)].to_vec().into()));
            }
            Ask::Write { file, offset, bytes, .. } => {
                write_at(self.files.get_mut(&file)?, offset as usize, &bytes);
            }
            Ask::Truncate { file, length } => {
                self.files.entry(file).or_default().resize(length as usize, 0);
            }
            Ask::Replace { file, bytes } => _ = self.files.insert(file, bytes.into()),
            Ask::Remove { file } => _ = self.files.remove(&file)?,
            other => panic!("a store has asked for {other:?}"),
        }
        Some(Reply::Done)
    }
}

pub fn write_at(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}
