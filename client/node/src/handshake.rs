//! The accepting side of the distribution handshake, version 6.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use aws_lc_rs::{constant_time, rand};
use donjon_protocol::text::Escaped;

use crate::{NodeIdentity, invalid};

const PATIENCE: Duration = Duration::from_secs(30);

/// What every node must offer: the forms of terms that OTP 25 and later write.
const MANDATORY: u64 = 0x4 // EXTENDED_REFERENCES
    | 0x10 // FUN_TAGS
    | 0x80 // NEW_FUN_TAGS
    | 0x100 // EXTENDED_PIDS_PORTS
    | 0x200 // EXPORT_PTR_TAG
    | 0x400 // BIT_BINARIES
    | 0x800 // NEW_FLOATS
    | 0x1_0000 // UTF8_ATOMS
    | 0x2_0000 // MAP_TAGS
    | 0x4_0000 // BIG_CREATION
    | 0x100_0000 // HANDSHAKE_23
    | 0x200_0000 // UNLINK_ID
    | 1 << 34; // V4_NC
const SPAWN: u64 = 1 << 32;
const ALIAS: u64 = 1 << 35;
/// Without PUBLISHED the node is hidden. Without an atom cache or fragments, each message stands
/// alone. Without monitors, a `gen_server:call` is one message each way.
const FLAGS: u64 = MANDATORY | SPAWN | ALIAS;

/// Returns once the peer has proved that it knows the cookie. This node sends its own proof only
/// after that.
pub fn accept(mut socket: &TcpStream, node: &NodeIdentity) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let hello = receive(socket, deadline)?;
    // The peer's flags, its creation and the length of its name lie between the tag and the name.
    let (Some(b'N'), Some(peer)) = (hello.first(), hello.get(15..)) else {
        return Err(invalid("it is not an Erlang node of OTP 25 or later"));
    };

    let mut challenge = [0; 4];
    rand::fill(&mut challenge).map_err(|_| io::Error::other("there is no randomness"))?;
    let (creation, name) = (node.creation.to_be_bytes(), counted(node.name.as_bytes()));
    let introduction = [&b"N"[..], &FLAGS.to_be_bytes(), &challenge, &creation, &name].concat();
    socket.write_all(&[counted(b"sok"), counted(&introduction)].concat())?;

    let reply = receive(socket, deadline)?;
    let Some((theirs, proof)) = reply.strip_prefix(b"r").and_then(<[u8]>::split_first_chunk) else {
        return Err(invalid("its handshake is malformed"));
    };
    if constant_time::verify_slices_are_equal(proof, &node.cookie.digest(challenge)).is_err() {
        let peer = String::from_utf8_lossy(&peer[..peer.len().min(255)]);
        return Err(invalid(format!("{} has another cookie", Escaped(&peer))));
    }
    socket.write_all(&counted(&[&b"a"[..], &node.cookie.digest(*theirs)].concat()))?;
    socket.set_read_timeout(None)
}

/// Prefixes `bytes` with their length, in two bytes.
pub(crate) fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn receive(socket: &TcpStream, deadline: Instant) -> io::Result<Vec<u8>> {
    let mut source = HandshakeReader { socket, deadline };
    let mut length = [0; 2];
    source.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    source.read_exact(&mut message).map(|()| message)
}

/// Reads under one overall deadline, so that a stranger cannot hold a peer's slot by sending a byte
/// now and then.
struct HandshakeReader<'a> {
    socket: &'a TcpStream,
    deadline: Instant,
}

impl Read for HandshakeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A timeout of zero is refused, so this also fails once the deadline has passed.
        self.socket
            .set_read_timeout(Some(self.deadline.saturating_duration_since(Instant::now())))?;
        self.socket.read(buffer)
    }
}
