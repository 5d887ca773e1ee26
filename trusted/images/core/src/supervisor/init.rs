//! The core's end of the sockets to the sandbox's first process.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use donjon_core::{Core, PartBatches};
use donjon_protocol::encoding::read_frame;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::MAX_MESSAGE;
use donjon_protocol::value::Value;
use donjon_workload::messages::ValueResult;
use donjon_workload::socket;
use parking_lot::Mutex;

use super::worker::send_parts;
use crate::init::messages::{InitRequest, Kill, ProcessExit};

pub struct InitClient {
    requests: Mutex<UnixStream>,
    signals: UnixStream,
    boot: AtomicU64,
}

impl InitClient {
    /// Gives the sandbox the core's own standard streams, which are pipes into the core.
    pub fn connect(core: &Core) -> Result<Self, Fault> {
        let (signals, theirs) = UnixStream::pair().map_err(Fault::host)?;
        let init = Self {
            requests: Mutex::new(core.host.sandbox_socket()?.into()),
            signals,
            boot: 0.into(),
        };
        let streams = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
        for (number, stream) in (0..).zip(streams) {
            // A program that logs to `/dev/stdout` opens the pipe again. In a VM or a container
            // it does so as another user.
            rustix::fs::fchmod(stream, 0o666.into()).map_err(Fault::host)?;
            init.ask_with(&InitRequest::Stream(number), stream)?;
        }
        init.ask_with(&InitRequest::Signals, theirs.as_fd())?;
        Ok(init)
    }

    pub fn ask(&self, request: &InitRequest) -> ValueResult {
        self.exchange(|link| socket::send(link, request))
    }

    pub fn ask_with(&self, request: &InitRequest, descriptor: BorrowedFd) -> ValueResult {
        self.exchange(|link| socket::send_with(link, request, descriptor))
    }

    pub fn unpack(&self, id: u64, parts: PartBatches) -> Result<(), Fault> {
        let mut uploaded = Ok(());
        let unpacked = self.exchange(|link| {
            socket::send(link, &InitRequest::Unpack(id))?;
            send_parts(link, parts).map(|outcome| uploaded = outcome)
        });
        uploaded.and(unpacked).map(drop)
    }

    fn exchange(&self, send: impl FnOnce(&UnixStream) -> io::Result<()>) -> ValueResult {
        let link = self.requests.lock();
        send(&link).and_then(|()| read_frame(&*link, MAX_MESSAGE)).map_err(|_| gone())?
    }

    pub fn open(&self, path: String) -> impl Read {
        RemoteFile { init: self, path, offset: 0, piece: io::Cursor::default() }
    }

    pub fn clear(&self) -> ValueResult {
        self.ask(&InitRequest::Clear(self.boot.fetch_add(1, Relaxed) + 1))
    }

    pub fn kill(&self) {
        // If the sandbox has gone, `next_exit` says so.
        let _ = socket::send(&self.signals, &Kill(self.boot.load(Relaxed)));
    }

    pub fn next_exit(&self) -> Result<ProcessExit, Fault> {
        read_frame(&self.signals, 16).map_err(|_| gone())
    }
}

fn gone() -> Fault {
    Fault::interrupted("the workload's sandbox has gone")
}

struct RemoteFile<'a> {
    init: &'a InitClient,
    path: String,
    offset: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            let answer = self.init.ask(&InitRequest::Read(self.path.clone(), self.offset));
            let Value::Bytes(piece) = answer.map_err(io::Error::other)? else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            self.offset += piece.len() as u64;
            self.piece = io::Cursor::new(piece);
        }
        self.piece.read(buffer)
    }
}
