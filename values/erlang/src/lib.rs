//! Writes a value in Erlang's external term format. The BEAM does the parsing.

#![forbid(unsafe_code)]

use donjon_protocol::value::Value;

const VERSION: u8 = 131;
const NEW_FLOAT: u8 = 70;
const INTEGER: u8 = 98;
const LARGE_TUPLE: u8 = 105;
const NIL: u8 = 106;
const LIST: u8 = 108;
const BINARY: u8 = 109;
const LARGE_BIG: u8 = 111;
const MAP: u8 = 116;
const ATOM_UTF8: u8 = 118;

pub fn encode(value: &Value) -> Vec<u8> {
    let mut term = vec![VERSION];
    write(&mut term, value);
    term
}

fn write(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Null => atom(out, "null"),
        Value::Bool(truth) => atom(out, if *truth { "true" } else { "false" }),
        Value::Atom(name) => atom(out, name),
        Value::Integer(number) => match i32::try_from(*number) {
            Ok(small) => out.extend([INTEGER].into_iter().chain(small.to_be_bytes())),
            Err(_) => {
                let number = i128::from(*number);
                big(out, number < 0, number.unsigned_abs().to_le_bytes().into());
            }
        },
        Value::Bignum { negative, bytes } => {
            let mut digits: Vec<u8> = bytes.iter().rev().copied().chain([0]).collect();
            // CBOR's negative numbers count from -1.
            for digit in digits.iter_mut().filter(|_| *negative) {
                *digit = digit.wrapping_add(1);
                if *digit != 0 {
                    break;
                }
            }
            big(out, *negative, digits);
        }
        Value::Float(number) => out.extend([NEW_FLOAT].into_iter().chain(number.to_be_bytes())),
        Value::Text(text) => binary(out, text.as_bytes()),
        Value::Bytes(bytes) => binary(out, bytes),
        Value::List(items) => {
            if !items.is_empty() {
                header(out, LIST, items.len());
            }
            items.iter().for_each(|item| write(out, item));
            out.push(NIL);
        }
        Value::Tuple(items) => {
            header(out, LARGE_TUPLE, items.len());
            items.iter().for_each(|item| write(out, item));
        }
        Value::Map(pairs) => {
            header(out, MAP, pairs.len());
            pairs.iter().flat_map(|(key, value)| [key, value]).for_each(|item| write(out, item));
        }
        Value::Term(term) => out.extend_from_slice(term.strip_prefix(&[VERSION]).unwrap_or(&[0])),
    }
}

fn header(out: &mut Vec<u8>, tag: u8, length: usize) {
    out.push(tag);
    out.extend((length as u32).to_be_bytes());
}

fn binary(out: &mut Vec<u8>, bytes: &[u8]) {
    header(out, BINARY, bytes.len());
    out.extend_from_slice(bytes);
}

fn big(out: &mut Vec<u8>, negative: bool, mut digits: Vec<u8>) {
    while digits.pop_if(|digit| *digit == 0).is_some() {}
    header(out, LARGE_BIG, digits.len());
    out.push(negative.into());
    out.extend(digits);
}

/// A name that is too long for the length field gets the largest length. The BEAM then rejects it,
/// as it does any name of more than 255 characters.
fn atom(out: &mut Vec<u8>, name: &str) {
    out.push(ATOM_UTF8);
    out.extend(u16::try_from(name.len()).unwrap_or(u16::MAX).to_be_bytes());
    out.extend(name.bytes());
}
