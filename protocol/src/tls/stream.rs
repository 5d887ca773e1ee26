//! Requests and answers in TLS, for one thread that waits on a stream that it is given.

use std::io::{self, Read, Write};

use minicbor::Encode;

use super::{Acceptor, Tls};
use crate::crypto::{PublicKey, Secret};
use crate::encoding::{Cbor, Deframer};
use crate::evidence::Binding;

pub struct MessageStream<S> {
    stream: S,
    tls: Tls,
    inbox: Deframer,
    /// The key that the other end has proved.
    pub peer: PublicKey,
    pub binding: Binding,
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

impl<S: Read + Write> MessageStream<S> {
    /// Shows `key` to nobody but the holder of `expected`. No message may be larger than `limit`.
    pub fn connect(stream: S, key: &Secret, expected: PublicKey, limit: usize) -> io::Result<Self> {
        let connected = Self::establish(stream, Tls::client(key).map_err(invalid)?, limit)?;
        match connected.peer {
            peer if peer == expected => Ok(connected),
            peer => Err(invalid(format!("what answers there has the key {peer}, not {expected}"))),
        }
    }

    pub fn accept(stream: S, acceptor: &Acceptor, limit: usize) -> io::Result<Self> {
        Self::establish(stream, acceptor.accept().map_err(invalid)?, limit)
    }

    /// A client's last flight stays behind, and goes with its first message.
    fn establish(mut stream: S, mut tls: Tls, limit: usize) -> io::Result<Self> {
        let (mut inbox, mut flight) = (Deframer::new(limit), Vec::new());
        loop {
            if let Some((peer, binding)) = tls.established() {
                return Ok(Self { stream, tls, inbox, peer, binding });
            }
            tls.drain(&mut flight);
            stream.write_all(flight.drain(..).as_slice())?;
            read_more(&mut stream, &mut tls, &mut inbox)?;
        }
    }

    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    pub fn send(&mut self, message: &impl Encode<()>) -> io::Result<()> {
        let mut records = Vec::new();
        self.tls.seal(message, &mut records);
        self.stream.write_all(&records)
    }

    pub fn receive<T: Cbor>(&mut self) -> io::Result<T> {
        loop {
            if let Some(message) = self.inbox.pop().map_err(invalid)? {
                return Ok(message);
            }
            read_more(&mut self.stream, &mut self.tls, &mut self.inbox)?;
        }
    }

    pub fn exchange<T: Cbor>(&mut self, request: &impl Encode<()>) -> io::Result<T> {
        self.send(request).and_then(|()| self.receive())
    }
}

fn read_more(stream: &mut impl Read, tls: &mut Tls, inbox: &mut Deframer) -> io::Result<()> {
    let mut received = [0; 4096];
    match stream.read(&mut received) {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        Ok(length) => tls.absorb(&received[..length], inbox).map_err(invalid),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(io::ErrorKind::TimedOut.into())
        }
        Err(error) => Err(error),
    }
}
