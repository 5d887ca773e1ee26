//! Messages with descriptors, between the launcher, the keeper, and init before its `execve`.
//!
//! No code of a bundle ever holds one of these sockets.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use donjon_channel::descriptor;
use donjon_protocol::encoding::{Cbor, decode, encode};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown,
    SocketFlags, SocketType,
};

const MAX_DESCRIPTORS: usize = 16;

pub struct MessageSocket(pub OwnedFd);

impl MessageSocket {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    pub fn send(&self, message: &impl Cbor, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let bytes = encode(message);
        let bytes = [IoSlice::new(&bytes)];
        retry_on_intr(|| net::sendmsg(self, &bytes, &mut attached, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive<T: Cbor>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| net::recv(self, &mut [0; 0], peek))?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (mut bytes, mut descriptors) = (vec![0; length], Vec::new());
        descriptor::receive_each(self, &mut bytes, RecvFlags::empty(), |it| descriptors.push(it))?;
        Ok((decode(&bytes).map_err(io::Error::other)?, descriptors))
    }

    /// The other end sees this even while a forked child has a copy of the descriptor.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }
}

impl AsFd for MessageSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
