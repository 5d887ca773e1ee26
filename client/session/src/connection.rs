//! TLS records to and from an enclave, over a socket or a ring.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use donjon_channel::{Channel, Offer, descriptor};
use donjon_protocol::crypto::{PublicKey, Secret};
use donjon_protocol::encoding::{Deframer, frame_in_pieces};
use donjon_protocol::evidence::Binding;
use donjon_protocol::session::{Answer, Envelope, MAX_MESSAGE, Request};
use donjon_protocol::tls::Tls;
use parking_lot::Mutex;
use rustix::net::RecvFlags;

use crate::process_id::process_id;
use crate::{Error, Result};

/// The sending half of a connection, which another thread may share.
pub struct Wire {
    channel: Channel,
    tls: Mutex<Tls>,
    /// Held from sealing to sending, so that records keep their order.
    outbox: Mutex<Vec<u8>>,
    process: u32,
}

impl Wire {
    pub fn send(&self, id: u64, body: Request) -> io::Result<()> {
        if self.is_inherited() {
            return Err(io::Error::other("a forked child needs a session of its own"));
        }
        let mut outbox = self.outbox.lock();
        frame_in_pieces(&Envelope { id, body }, |piece| {
            self.tls.lock().seal_bytes(piece, &mut outbox);
            self.channel.send(outbox.drain(..).as_slice())
        })
    }

    /// True in a forked child. It must not send, or parent and child would encrypt under the same
    /// nonces.
    pub fn is_inherited(&self) -> bool {
        self.process != process_id()
    }

    /// The key that the other end has proved.
    pub fn peer(&self) -> Option<PublicKey> {
        self.tls.lock().established().map(|(key, _)| key)
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }
}

pub(crate) struct TlsConnection {
    pub wire: Arc<Wire>,
    inbox: Deframer,
    scratch: Vec<u8>,
    /// Identifies the socket, so that a forked child which has reused the descriptor's number does
    /// not close some other file.
    inode: Option<u64>,
}

impl TlsConnection {
    /// If the enclave accepts `offer`, a ring carries everything after the handshake.
    pub fn establish(
        socket: TcpStream,
        key: &Secret,
        offer: Option<Offer>,
    ) -> Result<(Self, Binding)> {
        let mut tls = Tls::client(key).map_err(Error::lost)?;
        let (mut inbox, mut scratch) = (Deframer::new(MAX_MESSAGE), vec![0; 64 << 10]);
        let (channel, mut flight) = (Channel::new(socket, None), Vec::new());
        if let Some(offer) = &offer {
            tls.drain(&mut flight);
            let send = || descriptor::send(channel.socket(), &flight, Some(offer.file()));
            let sent = rustix::io::retry_on_intr(send).map_err(Error::lost)?;
            flight.drain(..sent);
        }
        let binding = loop {
            tls.drain(&mut flight);
            channel.send(flight.drain(..).as_slice()).map_err(Error::lost)?;
            if let Some((_, binding)) = tls.established() {
                break binding;
            }
            let received = received(channel.receive(&mut scratch, None))?;
            tls.absorb(&scratch[..received], &mut inbox).map_err(tampered)?;
        };
        let socket = channel.into_socket();
        let peek = || rustix::net::recv(&socket, &mut [0], RecvFlags::PEEK);
        rustix::io::retry_on_intr(peek).map_err(Error::lost)?;
        let inode = inode_of(&socket);
        let channel = Channel::new(socket, offer.and_then(Offer::accepted));
        let wire = Wire { channel, tls: tls.into(), outbox: flight.into(), process: process_id() };
        Ok((Self { wire: wire.into(), inbox, scratch, inode }, binding))
    }

    /// Gives `None` at the deadline.
    pub fn receive(&mut self, deadline: Option<Instant>) -> Result<Option<Envelope<Answer>>> {
        self.receive_within(deadline, MAX_MESSAGE)
    }

    /// Also gives `None` if the next answer is larger than `size`, and leaves it where it is.
    pub fn receive_within(
        &mut self,
        deadline: Option<Instant>,
        size: usize,
    ) -> Result<Option<Envelope<Answer>>> {
        if self.wire.is_inherited() {
            return Err(Error::lost("a forked child needs a session of its own"));
        }
        loop {
            if self.inbox.next_size().is_ok_and(|next| next > Some(size)) {
                return Ok(None);
            }
            let answer = self.inbox.pop();
            if let Some(answer) =
                answer.map_err(|it| Error::Input(format!("the enclave sent {it}")))?
            {
                return Ok(Some(answer));
            }
            let length = match self.wire.channel.receive(&mut self.scratch, deadline) {
                // Only our own deadline gives `None`. A timeout from the kernel means that it has
                // given up on the peer.
                Err(it) if it.kind() == io::ErrorKind::TimedOut && it.raw_os_error().is_none() => {
                    return Ok(None);
                }
                other => received(other)?,
            };
            self.wire
                .tls
                .lock()
                .absorb(&self.scratch[..length], &mut self.inbox)
                .map_err(tampered)?;
        }
    }
}

impl Drop for TlsConnection {
    fn drop(&mut self) {
        if !self.wire.is_inherited() {
            self.wire.channel.close();
        } else if inode_of(self.wire.channel.socket()) != self.inode {
            std::mem::forget(self.wire.clone());
        }
    }
}

fn inode_of(socket: &TcpStream) -> Option<u64> {
    rustix::fs::fstat(socket).ok().map(|it| it.st_ino)
}

fn received(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => Err(Error::lost("it was closed")),
        other => other.map_err(Error::lost),
    }
}

fn tampered(cause: impl std::fmt::Display) -> Error {
    Error::Untrusted(format!("the session was tampered with: {cause}"))
}
