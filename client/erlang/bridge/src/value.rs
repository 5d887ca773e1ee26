//! Terms to values, by the rules of the beam image's `donjon_cbor.erl`, and back.

use std::collections::HashSet;

pub use donjon_erlang_terms::encode;
use donjon_protocol::session::{MAX_VALUE, Request};
use donjon_protocol::text::Size;
use donjon_protocol::value::{MAX_DEPTH, MAX_INTEGER_BYTES, MAX_ITEMS, Value};
use minicbor::data::Int;

use crate::ErrorReason;
use crate::term::{EncodedTerm, TermReader, TermToken, VERSION};

/// Room for the list or tuple around an argument of the largest size.
const WRAPPING: usize = 4096;

pub fn to_value(term: EncodedTerm) -> Result<Value, ErrorReason> {
    if term.bytes().len() > MAX_VALUE + WRAPPING {
        let most = Size(MAX_VALUE as u64);
        return Err(ErrorReason::new("limit", format!("the arguments are larger than {most}")));
    }
    Converter { reader: TermReader(term.bytes()), items_left: MAX_ITEMS }.value(0)
}

/// `function` is an atom, a binary, or `{Module, Function}`.
pub fn call_request(function: Value, arguments: Value) -> Result<Request, ErrorReason> {
    let name = |value| match value {
        Value::Atom(name) | Value::Text(name) => Ok(name),
        _ => Err(ErrorReason::new("badarg", "name the function by an atom or a binary")),
    };
    let function = match function {
        Value::Tuple(pair) if pair.len() == 2 => {
            pair.into_iter().map(name).collect::<Result<Vec<_>, _>>()?.join(":")
        }
        other => name(other)?,
    };
    match arguments {
        Value::List(_) => Ok(Request::Call { function, arguments, receipt: false }),
        _ => Err(ErrorReason::new("badarg", "the arguments of a call are a list")),
    }
}

/// Encodes what an enclave sent, and calls `atom` with each atom in it. Funs are refused, because
/// the caller would run the enclave's code outside the enclave.
pub fn encode_result(value: &Value, mut atom: impl FnMut(&str)) -> Result<Vec<u8>, ErrorReason> {
    let (encoded, mut has_fun) = (encode(value), false);
    let mut reader = TermReader(&encoded[1..]);
    let term = reader.term(|token| match token {
        TermToken::Atom(name) | TermToken::Handle(name) => atom(&name),
        TermToken::Fun => has_fun = true,
        _ => {}
    });
    match term.filter(|_| reader.0.is_empty()) {
        None => Err(ErrorReason::new("bad_result", "the result is not a well-formed term")),
        Some(_) if has_fun => Err(ErrorReason::new("bad_result", "the result holds a fun")),
        Some(_) if repeats_a_key(value) => {
            Err(ErrorReason::new("bad_result", "a map in the result has the same key twice"))
        }
        Some(_) => Ok(encoded),
    }
}

/// Whether some map has the same key twice. A node drops the connection if it is sent one. Text and
/// bytes count as one type, since both become binaries.
fn repeats_a_key(value: &Value) -> bool {
    match value {
        Value::List(items) | Value::Tuple(items) => items.iter().any(repeats_a_key),
        Value::Map(pairs) => {
            let mut keys = HashSet::new();
            (pairs.iter()).any(|(key, it)| {
                !keys.insert(encode(key)) || repeats_a_key(key) || repeats_a_key(it)
            })
        }
        _ => false,
    }
}

struct Converter<'a> {
    reader: TermReader<'a>,
    items_left: usize,
}

impl Converter<'_> {
    fn value(&mut self, depth: usize) -> Result<Value, ErrorReason> {
        let (start, items_left) = (self.reader.0, self.items_left);
        let nests = depth < MAX_DEPTH;
        let value = match self.reader.token().expect("a Term is well formed") {
            TermToken::Integer(number) => Some(i64::from(number).into()),
            TermToken::Big { negative, digits } => Some(integer(negative, digits)?),
            TermToken::Float(number) => Some(Value::Float(number)),
            TermToken::Atom(name) => Some(match &*name {
                "true" => Value::Bool(true),
                "false" => Value::Bool(false),
                "null" => Value::Null,
                _ => Value::Atom(name.into()),
            }),
            TermToken::Binary(bytes) => {
                Some(str::from_utf8(bytes).map_or_else(|_| Value::Bytes(bytes.into()), Value::from))
            }
            TermToken::Nil if nests => Some(Value::List(Vec::new())),
            TermToken::String(bytes) if nests => {
                self.reserve(bytes.len())?;
                Some(Value::List(bytes.iter().map(|byte| i64::from(*byte).into()).collect()))
            }
            TermToken::List(length) if nests => {
                let items = self.items(length, depth)?;
                matches!(self.reader.token(), Some(TermToken::Nil)).then_some(Value::List(items))
            }
            TermToken::Tuple(size) if nests => Some(Value::Tuple(self.items(size, depth)?)),
            TermToken::Map(size) if nests => {
                let mut items = self.items(2 * size, depth)?.into_iter();
                Some(Value::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect()))
            }
            _ => None,
        };
        Ok(value.unwrap_or_else(|| {
            (self.reader.0, self.items_left) = (start, items_left);
            let term = self.reader.term(drop).expect("a Term is well formed");
            Value::Term([&[VERSION], term.bytes()].concat())
        }))
    }

    fn items(&mut self, count: usize, depth: usize) -> Result<Vec<Value>, ErrorReason> {
        self.reserve(count)?;
        let mut items = Vec::with_capacity(count);
        for _ in 0..count {
            items.push(self.value(depth + 1)?);
        }
        Ok(items)
    }

    fn reserve(&mut self, count: usize) -> Result<(), ErrorReason> {
        self.items_left = self.items_left.checked_sub(count).ok_or_else(|| {
            let message = format!("the arguments have more than {MAX_ITEMS} items; send a binary");
            ErrorReason::new("limit", message)
        })?;
        Ok(())
    }
}

fn integer(negative: bool, digits: &[u8]) -> Result<Value, ErrorReason> {
    let negative = negative && digits.iter().any(|digit| *digit != 0);
    let mut bytes = digits.to_vec();
    // CBOR's negative numbers count from -1.
    for digit in bytes.iter_mut().filter(|_| negative) {
        *digit = digit.wrapping_sub(1);
        if *digit != u8::MAX {
            break;
        }
    }
    while bytes.pop_if(|digit| *digit == 0).is_some() {}
    bytes.reverse();
    match bytes.len() {
        ..=8 => {
            let n = bytes.iter().fold(0, |number, byte| number << 8 | i128::from(*byte));
            Ok(Value::Integer(Int::try_from(if negative { -1 - n } else { n }).expect("64 bits")))
        }
        9..=MAX_INTEGER_BYTES => Ok(Value::Bignum { negative, bytes }),
        _ => Err(ErrorReason::new("limit", "an integer is longer than 64K")),
    }
}
