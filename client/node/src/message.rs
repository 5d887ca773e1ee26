//! What a peer's message asks for, and the form that its answer takes.

use donjon_erlang_bridge::{EncodedTerm, ErrorReason, VERSION, call_request, encode, to_value};
use donjon_protocol::identity::Kind;
use donjon_protocol::session::Request;
use donjon_protocol::value::Value;

use crate::NodeIdentity;

const PASS_THROUGH: u8 = 112;
// The operations of control messages.
const SEND: i32 = 2;
const REG_SEND: i32 = 6;
const SEND_TT: i32 = 12;
const REG_SEND_TT: i32 = 16;
const MONITOR_P_EXIT: i32 = 21;
const SPAWN_REQUEST: i32 = 29;
const SPAWN_REQUEST_TT: i32 = 30;
const SPAWN_REPLY: i32 = 31;
const ALIAS_SEND: i32 = 33;
const MONITORED: i32 = 2;

/// An encoded term, without the version.
type TermBytes = Vec<u8>;

#[allow(clippy::large_enum_variant, reason = "it is never stored, and is nearly always a call")]
pub enum PeerRequest {
    Call(Result<Request, ErrorReason>, ReplyTo),
    /// Frames to send at once.
    Answered(Vec<u8>),
}

pub enum ReplyTo {
    /// `{call, From, {Function, Argument…}}`. Its answers have no tag, so they must be sent in
    /// order.
    Plain {
        from: TermBytes,
    },
    Server {
        from: TermBytes,
        tag: TermBytes,
        alias: Option<TermBytes>,
    },
    /// `erpc` spawns a process here, and takes the result from its exit.
    Rpc {
        id: TermBytes,
        from: TermBytes,
        tag: TermBytes,
        wrapped: bool,
    },
}

/// An outer `None` for a malformed frame, and an inner one for a message that asks nothing.
pub fn parse(frame: &[u8], node: &NodeIdentity) -> Option<Option<PeerRequest>> {
    let mut rest = frame.strip_prefix(&[PASS_THROUGH])?;
    let control = EncodedTerm::split_off(&mut rest)?;
    let ([operation], _) = control.leading()?;
    Some(match operation.integer()? {
        SEND | REG_SEND | SEND_TT | REG_SEND_TT => message(EncodedTerm::parse(rest)?, node),
        SPAWN_REQUEST | SPAWN_REQUEST_TT => {
            let ([_, id, from, _, entry], _) = control.leading()?;
            let refusal =
                || frame_of(&[&spawn_reply(id.bytes(), from.bytes(), 0, &atom("notsup"))]);
            let call = rpc(id, from, entry, EncodedTerm::parse(rest)?, node.kind);
            Some(call.unwrap_or_else(|| PeerRequest::Answered(refusal())))
        }
        _ => None,
    })
}

/// Refuses the call in a frame of which only the `start` was kept. Its arguments come last.
pub fn refuse(start: &[u8], why: ErrorReason, node: &NodeIdentity) -> Option<PeerRequest> {
    let mut rest = start.get(1..)?;
    EncodedTerm::split_off(&mut rest)?;
    let frame = [&start[..start.len() - rest.len()], &EncodedTerm::without_last(rest)?].concat();
    Some(match parse(&frame, node)?? {
        PeerRequest::Call(_, reply_to) => PeerRequest::Call(Err(why), reply_to),
        answered => answered,
    })
}

fn message(message: EncodedTerm, node: &NodeIdentity) -> Option<PeerRequest> {
    let [label, from, body] = message.tuple()?;
    match &*label.atom()? {
        "call" if from.is_pid() => {
            Some(PeerRequest::Call(plain_call(body), ReplyTo::Plain { from: from.bytes().into() }))
        }
        "$gen_call" => {
            let [from, tag] = from.tuple().filter(|[from, _]| from.is_pid())?;
            let alias =
                tag.list().filter(|([head], tail)| head.is_atom("alias") && tail.is_reference());
            let alias = alias.map(|(_, alias)| alias.bytes().into());
            let reply_to =
                ReplyTo::Server { from: from.bytes().into(), tag: tag.bytes().into(), alias };
            Some(match body.tuple() {
                // This is `net_adm:ping/1`.
                Some([what, peer]) if what.is_atom("is_auth") && peer.atom().is_some() => {
                    PeerRequest::Answered(reply_to.frames(&atom("yes"), node))
                }
                Some([function, arguments]) => {
                    PeerRequest::Call(call(function, arguments), reply_to)
                }
                None => PeerRequest::Call(
                    Err(ErrorReason::new("badarg", "ask for {Function, Arguments}")),
                    reply_to,
                ),
            })
        }
        _ => None,
    }
}

fn plain_call(body: EncodedTerm) -> Result<Request, ErrorReason> {
    match to_value(body)? {
        Value::Tuple(mut call) if !call.is_empty() => {
            call_request(call.remove(0), Value::List(call))
        }
        _ => Err(ErrorReason::new("badarg", "ask for {Function, Argument...}")),
    }
}

fn call(function: EncodedTerm, arguments: EncodedTerm) -> Result<Request, ErrorReason> {
    call_request(to_value(function)?, to_value(arguments)?)
}

/// `None` for any spawn but that of `erpc:call`.
fn rpc(
    id: EncodedTerm,
    from: EncodedTerm,
    entry: EncodedTerm,
    arguments: EncodedTerm,
    kind: Kind,
) -> Option<PeerRequest> {
    entry.tuple().filter(|[m, f, _]| m.is_atom("erpc") && f.is_atom("execute_call"))?;
    let ([tag, module, function, arguments], _) = arguments.list()?;
    let named = arguments.list().filter(|_| module.is_atom("donjon") && function.is_atom("call"));
    let request = match named {
        Some(([function, arguments], _)) => call(function, arguments),
        // Only a beam enclave has modules.
        None if kind == Kind::Beam => {
            let name = format!("{}:{}", module.atom()?, function.atom()?);
            to_value(arguments).and_then(|arguments| call_request(Value::Text(name), arguments))
        }
        None => call(function, arguments),
    };
    let [id, from, tag] = [id, from, tag].map(|term| term.bytes().into());
    Some(PeerRequest::Call(request, ReplyTo::Rpc { id, from, tag, wrapped: named.is_some() }))
}

impl ReplyTo {
    pub fn answer(&self, result: Result<Value, ErrorReason>, node: &NodeIdentity) -> Vec<u8> {
        let result = result.and_then(|value| node.atoms.encode(&value));
        let result = result.as_ref().map(|encoded| &encoded[1..]);
        let as_call = || match result {
            Ok(value) => tuple(&[&atom("ok"), value]),
            Err(why) => term(&why.error()),
        };
        let body = match (self, result) {
            (Self::Plain { .. }, Ok(value)) => tuple(&[&atom("cnode"), value]),
            (Self::Plain { .. }, Err(_)) => tuple(&[&atom("cnode"), &as_call()]),
            (Self::Server { .. }, _) => as_call(),
            (Self::Rpc { tag, wrapped: true, .. }, _) => tuple(&[tag, &atom("return"), &as_call()]),
            (Self::Rpc { tag, .. }, Ok(value)) => tuple(&[tag, &atom("return"), value]),
            (Self::Rpc { tag, .. }, Err(why)) => {
                let no_stack = term(&Value::List(Vec::new()));
                tuple(&[tag, &atom("error"), &term(&why.reason()), &no_stack])
            }
        };
        self.frames(&body, node)
    }

    fn frames(&self, body: &[u8], node: &NodeIdentity) -> Vec<u8> {
        let send = |to| tuple(&[&small(SEND), &atom(""), to]);
        match self {
            Self::Plain { from } => frame_of(&[&send(from), body]),
            Self::Server { from, tag, alias: None } => {
                frame_of(&[&send(from), &tuple(&[tag, body])])
            }
            // What goes to an alias is dropped once the caller has stopped waiting.
            Self::Server { tag, alias: Some(alias), .. } => {
                frame_of(&[&tuple(&[&small(ALIAS_SEND), &pid(node), alias]), &tuple(&[tag, body])])
            }
            Self::Rpc { id, from, .. } => {
                let spawned = frame_of(&[&spawn_reply(id, from, MONITORED, &pid(node))]);
                let exited = tuple(&[&small(MONITOR_P_EXIT), &pid(node), from, id, body]);
                [spawned, frame_of(&[&exited])].concat()
            }
        }
    }
}

fn spawn_reply(id: &[u8], to: &[u8], flags: i32, result: &[u8]) -> TermBytes {
    tuple(&[&small(SPAWN_REPLY), id, to, &small(flags), result])
}

/// A control message, and perhaps what it carries.
fn frame_of(terms: &[&[u8]]) -> Vec<u8> {
    let length = 1 + terms.iter().map(|term| 1 + term.len()).sum::<usize>();
    let mut frame = Vec::with_capacity(4 + length);
    frame.extend((length as u32).to_be_bytes());
    frame.push(PASS_THROUGH);
    for term in terms {
        frame.push(VERSION);
        frame.extend_from_slice(term);
    }
    frame
}

fn term(value: &Value) -> TermBytes {
    encode(value).split_off(1)
}

fn small(number: i32) -> [u8; 2] {
    [b'a', number as u8]
}

fn atom(name: &str) -> TermBytes {
    [&[b'w', name.len() as u8], name.as_bytes()].concat()
}

fn tuple(elements: &[&[u8]]) -> TermBytes {
    let mut tuple = Vec::with_capacity(2 + elements.iter().map(|it| it.len()).sum::<usize>());
    tuple.extend([b'h', elements.len() as u8]);
    elements.iter().for_each(|element| tuple.extend_from_slice(element));
    tuple
}

/// The node's one process.
fn pid(node: &NodeIdentity) -> TermBytes {
    let (id, serial) = (1_u32.to_be_bytes(), [0; 4]);
    [&b"X"[..], &atom(&node.name), &id, &serial, &node.creation.to_be_bytes()].concat()
}
