//! A program that runs beside an enclave's workload, with its streams passed through.

use std::io::{self, Read, Write};
use std::sync::{Arc, mpsc};

use donjon_protocol::exec::{Exec, PIECE, WindowSize};
use donjon_protocol::session::{Answer, INPUT_WINDOW, Request, Stream};

use crate::connection::Wire;
use crate::{Error, Result, Session};

/// A program that runs in the enclave. Dropping this ends it.
pub struct RemoteProgram {
    session: Session,
    taken: mpsc::Sender<()>,
    status: Option<u8>,
}

/// The program's standard input. It is written from another thread than the one that reads the
/// output.
pub struct RemoteStdin {
    remote: RemoteTerminal,
    credit: mpsc::Receiver<()>,
}

/// The program's terminal, which any thread may resize.
#[derive(Clone)]
pub struct RemoteTerminal(Arc<Wire>, u64);

impl Session {
    /// The session serves nothing else afterwards.
    pub fn exec(mut self, exec: Exec) -> Result<(RemoteProgram, RemoteStdin)> {
        self.require_operations("exec and cp")?;
        self.submit(Request::Exec(exec))?;
        let ((wire, id), (taken, credit)) = (self.wire(), mpsc::channel());
        (0..INPUT_WINDOW).for_each(|_| _ = taken.send(()));
        Ok((
            RemoteProgram { session: self, taken, status: None },
            RemoteStdin { remote: RemoteTerminal(wire, id), credit },
        ))
    }
}

impl RemoteProgram {
    /// `None` once the program has exited.
    pub fn next_output(&mut self) -> Result<Option<(Stream, Vec<u8>)>> {
        while self.status.is_none() {
            match self.session.receive()? {
                Answer::Done => _ = self.taken.send(()),
                Answer::Output(stream, bytes) => return Ok(Some((stream, bytes.into()))),
                Answer::Exited(status, _) => self.status = Some(status),
                _ => return Err(Error::unexpected()),
            }
        }
        Ok(None)
    }

    pub fn status(&self) -> Option<u8> {
        self.status
    }
}

impl Drop for RemoteProgram {
    /// Closes the channel explicitly, because another thread may still hold the wire.
    fn drop(&mut self) {
        self.session.wire().0.channel().close();
    }
}

impl RemoteTerminal {
    pub fn resize(&self, size: WindowSize) -> io::Result<()> {
        self.0.send(self.1, Request::Resize(size))
    }
}

impl RemoteStdin {
    pub fn remote(&self) -> RemoteTerminal {
        self.remote.clone()
    }

    /// Sends all of `source`, and then the end of input.
    pub fn pass_on(mut self, mut source: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; PIECE];
        loop {
            match source.read(&mut buffer) {
                Ok(0) => return self.end(),
                Ok(length) => self.write_all(&buffer[..length])?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub fn end(&self) -> io::Result<()> {
        self.remote.0.send(self.remote.1, Request::End)
    }
}

impl Write for RemoteStdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.credit.recv().map_err(|_| io::ErrorKind::BrokenPipe)?;
        let (RemoteTerminal(wire, id), piece) = (&self.remote, &bytes[..bytes.len().min(PIECE)]);
        wire.send(*id, Request::Input(piece.to_vec().into())).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
