//! Passes a descriptor along with bytes on a UNIX socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Result;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// Gives how many of the bytes were sent.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptor: Option<BorrowedFd>) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        attached.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut attached, SendFlags::NOSIGNAL)
}

/// A descriptor that comes with the bytes goes into `slot`.
pub fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    slot: &mut Option<OwnedFd>,
    flags: RecvFlags,
) -> Result<usize> {
    receive_each(socket, buffer, flags, |descriptor| *slot = Some(descriptor))
}

/// Passes each descriptor that comes with the bytes to `take`. There is room for as many as a
/// message can carry, so the kernel closes none on this thread, where closing could block.
pub fn receive_each(
    socket: impl AsFd,
    buffer: &mut [u8],
    flags: RecvFlags,
    take: impl FnMut(OwnedFd),
) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let (buffer, flags) = (&mut [IoSliceMut::new(buffer)], flags | RecvFlags::CMSG_CLOEXEC);
    let received = rustix::net::recvmsg(socket, buffer, &mut attached, flags)?;
    if let Some(RecvAncillaryMessage::ScmRights(descriptors)) = attached.drain().next() {
        descriptors.for_each(take);
    }
    Ok(received.bytes)
}
