//! Erlang's terms, as the NIF and the node read them, and the node's handshake and messages.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use donjon_erlang_bridge::{EncodedTerm, ErrorReason, VERSION, encode, encode_result, to_value};
use donjon_node::message::{self, PeerRequest};
use donjon_node::{NodeIdentity, handshake};
use donjon_protocol::encoding;
use donjon_protocol::identity::Kind;
use donjon_protocol::value::Value;

use crate::input::tagged;
use crate::{accepted, samples};

const PASS_THROUGH: u8 = b'p';
const PID: &[u8] = b"\x83Xw\x03a@b\0\0\0\x01\0\0\0\0\0\0\0\x07";
const REFERENCE: &[u8] = b"\x83Z\0\x01w\x03a@b\0\0\0\x07\0\0\0\x09";
/// Less than a socket holds.
const MAX_HANDSHAKE: usize = 16 << 10;

pub fn check(input: &[u8]) -> Option<()> {
    match input.split_first()? {
        (b't', term) => check_term(term),
        (b'r', result) => check_result(&encoding::decode(result).ok()?),
        (b'b', frame) => check_frame(frame, &node(Kind::Beam)),
        (b'l', frame) => check_frame(frame, &node(Kind::Lua)),
        (b'h', said) if said.len() <= MAX_HANDSHAKE => check_handshake(said),
        _ => None,
    }
}

/// A caller's term is a value that an enclave takes, and that stands for the same term there.
fn check_term(term: &[u8]) -> Option<()> {
    let value = to_value(EncodedTerm::parse(term)?).ok()?;
    assert_eq!(encoding::decode::<Value>(&encoding::encode(&value)).unwrap(), value);
    assert_eq!(to_value(EncodedTerm::parse(&encode(&value)).unwrap()).unwrap(), value);
    Some(())
}

/// What an enclave returns reaches the caller as one whole term, or not at all.
fn check_result(result: &Value) -> Option<()> {
    let term = encode_result(result, |atom| assert!(atom.chars().count() < 256)).ok()?;
    check_term(&term).unwrap();
    Some(())
}

fn node(kind: Kind) -> NodeIdentity {
    let (name, cookie) = ("donjon@here".into(), "a cookie".parse().unwrap());
    NodeIdentity { name, creation: 1, cookie, kind, atoms: Default::default() }
}

/// Whatever a peer asks, and whether or not all of it was kept, the answer is well formed.
fn check_frame(frame: &[u8], node: &NodeIdentity) -> Option<()> {
    let too_large = || ErrorReason::new("limit", "too large");
    let check_answers = |ask| match ask {
        PeerRequest::Answered(frames) => assert_well_formed(&frames),
        PeerRequest::Call(_, reply_to) => [Ok(Value::Null), Err(too_large())]
            .into_iter()
            .for_each(|result| assert_well_formed(&reply_to.answer(result, node))),
    };
    message::refuse(frame, too_large(), node).map(check_answers);
    message::parse(frame, node)?.map(check_answers)
}

fn assert_well_formed(mut frames: &[u8]) {
    while let Some(header) = frames.split_off(..4) {
        let length = u32::from_be_bytes(header.try_into().unwrap()) as usize;
        let mut terms = frames.split_off(..length).unwrap().strip_prefix(&[PASS_THROUGH]).unwrap();
        EncodedTerm::split_off(&mut terms).unwrap();
        assert!(terms.is_empty() || EncodedTerm::parse(terms).is_some());
    }
    assert!(frames.is_empty());
}

/// A stranger is never let in, and is never shown the node's proof of the cookie.
fn check_handshake(said: &[u8]) -> Option<()> {
    let (mut stranger, socket) = UnixStream::pair().unwrap();
    stranger.write_all(said).unwrap();
    stranger.shutdown(Shutdown::Write).unwrap();
    let socket = TcpStream::from(OwnedFd::from(socket));
    let outcome = handshake::accept(&socket, &node(Kind::Beam));
    assert!(accepted(outcome.as_ref()).is_none());

    socket.shutdown(Shutdown::Write).unwrap();
    let mut heard = Vec::new();
    stranger.read_to_end(&mut heard).unwrap();
    assert!(heard.is_empty() || heard.ends_with(b"donjon@here"), "{heard:?}");
    (outcome.err()?.kind() == ErrorKind::InvalidData && !heard.is_empty()).then_some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let hello = b"\0\x12N\0\0\0\0\0\0\0\0\0\0\0\x07\0\x03a@b\0\x15rFOURsixteen of proof";
    let unwritten: [&[u8]; 7] = [
        PID,
        REFERENCE,
        b"\x83h\x03k\0\x02abd\0\x01\xe9n\x01\x01\x05",
        b"\x83M\0\0\0\x01\x03\x20",
        b"\x83Yw\x03a@b\0\0\0\x01\0\0\0\x07",
        b"\x83qw\x06erlangw\x04halta\0",
        b"\x83p\0\0\0\x05\0",
    ];
    let mut seeds = vec![tagged(b'h', hello)];
    seeds.extend(unwritten.map(|term| tagged(b't', term)));
    for value in samples::values() {
        seeds.extend([tagged(b't', encode(&value)), tagged(b'r', encoding::encode(&value))]);
    }
    for (control, message) in messages() {
        let frame = [vec![PASS_THROUGH], encode(&control), encode(&message)].concat();
        seeds.extend([tagged(b'b', &frame), tagged(b'l', &frame)]);
    }
    seeds
}

/// Each control message with what it carries.
fn messages() -> [(Value, Value); 5] {
    let atom = |name: &str| Value::Atom(name.into());
    let (tuple, list) =
        (|it: &[Value]| Value::Tuple(it.into()), |it: &[Value]| Value::List(it.into()));
    let (pid, id) = (|| Value::Term(PID.into()), || Value::Term(REFERENCE.into()));
    let alias = Value::Term([&[VERSION], &b"l\0\0\0\x01w\x05alias"[..], &REFERENCE[1..]].concat());
    let send = || tuple(&[6.into(), pid(), atom(""), atom("donjon")]);
    let ask = |tag, what| tuple(&[atom("$gen_call"), tuple(&[pid(), tag]), what]);
    let entry = || tuple(&[atom("erpc"), atom("execute_call"), 4.into()]);
    let spawn = || tuple(&[29.into(), id(), pid(), pid(), entry(), list(&[])]);
    [
        (send(), tuple(&[atom("call"), pid(), tuple(&[atom("f"), 1.into()])])),
        (send(), ask(alias, tuple(&[tuple(&[atom("m"), "f".into()]), list(&[1.into()])]))),
        (send(), ask(id(), tuple(&[atom("is_auth"), atom("a@b")]))),
        (spawn(), list(&[id(), atom("m"), atom("f"), list(&[1.into()])])),
        (spawn(), list(&[id(), atom("donjon"), atom("call"), list(&[atom("f"), list(&[])])])),
    ]
}
