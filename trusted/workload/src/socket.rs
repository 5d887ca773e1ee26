//! Framed messages between two processes of one enclave.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use donjon_channel::descriptor;
use donjon_protocol::encoding::{Cbor, frame, frame_in_pieces, read_frame};
use minicbor::Encode;
use rustix::net::{RecvFlags, SendFlags};

/// A message from the core may be as large as a frame can be.
pub const UNLIMITED: usize = u32::MAX as usize;

pub fn send(socket: &UnixStream, message: &impl Encode<()>) -> io::Result<()> {
    frame_in_pieces(message, |piece| WithoutSigpipe(socket).write_all(piece))
}

/// The other end must read with [`receive_with_descriptor`].
pub fn send_with(socket: &UnixStream, message: &impl Encode<()>, it: impl AsFd) -> io::Result<()> {
    let bytes = frame(message);
    let sent = rustix::io::retry_on_intr(|| descriptor::send(socket, &bytes, Some(it.as_fd())))?;
    WithoutSigpipe(socket).write_all(&bytes[sent..])
}

/// It reads no byte past the message, so that each descriptor stays with its own message.
pub fn receive_with_descriptor<T: Cbor>(socket: &UnixStream) -> io::Result<(T, Option<OwnedFd>)> {
    let mut reader = WithDescriptor { socket: socket.as_fd(), descriptor: None };
    Ok((read_frame(&mut reader, UNLIMITED)?, reader.descriptor))
}

/// Writes without raising SIGPIPE, whose default action a workload may have restored.
struct WithoutSigpipe<'a>(&'a UnixStream);

impl Write for WithoutSigpipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct WithDescriptor<'a> {
    socket: BorrowedFd<'a>,
    descriptor: Option<OwnedFd>,
}

impl Read for WithDescriptor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(descriptor::receive(self.socket, buffer, &mut self.descriptor, RecvFlags::empty())?)
    }
}
