//! Values as JSON. What JSON lacks is an object with one key: `$bytes`, `$atom`, `$tuple`, `$map`
//! or `$term`.

use std::collections::BTreeMap;
use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_protocol::value::{MAX_DEPTH, MAX_INTEGER_BYTES, MAX_ITEMS, Value};
use num_bigint::{BigInt, BigUint, Sign};
use serde_json::value::RawValue;

use crate::{Error, Result};

const TAGS: [&str; 5] = ["$bytes", "$atom", "$tuple", "$map", "$term"];

pub fn parse(text: &str) -> Result<Value> {
    check_extent(text)?;
    // Parse to raw values, because serde_json's own would round an integer beyond 64 bits.
    read(part(text.trim_start_matches('\u{feff}'))?, 1)
}

/// Checks the limits in one cheap pass. Finding the same excess while parsing would take many
/// passes, or many times the text's size in memory.
fn check_extent(text: &str) -> Result<()> {
    let (mut bytes, mut is_quoted) = (text.bytes(), false);
    let (mut depth, mut items) = (0usize, 0);
    while let Some(byte) = bytes.next() {
        match (is_quoted, byte) {
            (_, b'"') => is_quoted = !is_quoted,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, items) = (depth + 1, items + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => items += 1,
            _ => {}
        }
        // One level of `$map` takes three brackets.
        if depth > 3 * MAX_DEPTH {
            return Err(too_deep());
        } else if items > MAX_ITEMS {
            return Err(Error::Input(format!("it has more than {MAX_ITEMS} items")));
        }
    }
    Ok(())
}

fn too_deep() -> Error {
    Error::Input(format!("it is nested more than {MAX_DEPTH} deep"))
}

fn part<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::Input(error.to_string()))
}

fn read(raw: &RawValue, depth: usize) -> Result<Value> {
    if depth > MAX_DEPTH {
        return Err(too_deep());
    }
    let text = raw.get();
    let items = |text| {
        part::<Vec<&RawValue>>(text)?
            .into_iter()
            .map(|item| read(item, depth + 1))
            .collect::<Result<_>>()
    };
    let bytes = |text| {
        let decoded = BASE64_STANDARD.decode(part::<String>(text)?);
        decoded.map_err(|error| Error::Input(format!("its base64 is malformed: {error}")))
    };
    Ok(match text.as_bytes()[0] {
        b'n' => Value::Null,
        b't' | b'f' => Value::Bool(part(text)?),
        b'"' => Value::Text(part(text)?),
        b'[' => Value::List(items(text)?),
        b'{' => {
            let fields: BTreeMap<String, &RawValue> = part(text)?;
            let only = fields.first_key_value().filter(|_| fields.len() == 1);
            match only.map(|(key, value)| (key.as_str(), value.get())) {
                Some(("$bytes", text)) => Value::Bytes(bytes(text)?),
                Some(("$term", text)) => Value::Term(bytes(text)?),
                Some(("$atom", text)) => Value::Atom(part(text)?),
                Some(("$tuple", text)) => Value::Tuple(items(text)?),
                Some(("$map", text)) => {
                    let pairs = part::<Vec<(&RawValue, &RawValue)>>(text)?.into_iter();
                    Value::Map(
                        pairs
                            .map(|(k, v)| Ok((read(k, depth + 1)?, read(v, depth + 1)?)))
                            .collect::<Result<_>>()?,
                    )
                }
                _ => {
                    let pairs = fields
                        .into_iter()
                        .map(|(key, it)| Ok((Value::Text(key), read(it, depth + 1)?)));
                    Value::Map(pairs.collect::<Result<_>>()?)
                }
            }
        }
        _ if text.contains(['.', 'e', 'E']) => {
            let number = text.parse().ok().filter(|number: &f64| number.is_finite());
            Value::Float(number.ok_or(Error::Input("a number is too large for a float".into()))?)
        }
        _ => integer(text)?,
    })
}

fn integer(digits: &str) -> Result<Value> {
    if let Some(small) = digits.parse::<i128>().ok().and_then(|number| number.try_into().ok()) {
        return Ok(Value::Integer(small));
    }
    let number = Some(digits)
        .filter(|it| it.len() <= MAX_INTEGER_BYTES * 12 / 5)
        .and_then(|it| it.parse::<BigInt>().ok());
    let number = number.ok_or(Error::Input("an integer is longer than 64K".into()))?;
    let negative = number.sign() == Sign::Minus;
    Ok(Value::Bignum {
        negative,
        bytes: if negative { -1 - number } else { number }.to_bytes_be().1,
    })
}

/// Gives one line. [`parse`] turns it back into the same value, except for the order of a map's
/// keys.
pub fn print(value: &Value) -> String {
    let mut text = String::new();
    write(&mut text, value).expect("a string takes any write");
    text
}

fn write(out: &mut String, value: &Value) -> std::fmt::Result {
    match value {
        Value::Null => out.write_str("null"),
        Value::Bool(truth) => write!(out, "{truth}"),
        Value::Integer(number) => write!(out, "{}", i128::from(*number)),
        Value::Bignum { negative: false, bytes } => {
            write!(out, "{}", BigUint::from_bytes_be(bytes))
        }
        Value::Bignum { negative: true, bytes } => {
            write!(out, "-{}", BigUint::from_bytes_be(bytes) + 1u8)
        }
        Value::Float(number) => write!(out, "{number:?}"),
        Value::Text(text) => string(out, text),
        Value::Bytes(bytes) => write!(out, r#"{{"$bytes":"{}"}}"#, BASE64_STANDARD.encode(bytes)),
        Value::Term(bytes) => write!(out, r#"{{"$term":"{}"}}"#, BASE64_STANDARD.encode(bytes)),
        Value::Atom(name) => {
            sequence(out, (r#"{"$atom":"#, "}"), [name], |out, it| string(out, it))
        }
        Value::List(items) => sequence(out, ("[", "]"), items, write),
        Value::Tuple(items) => sequence(out, (r#"{"$tuple":["#, "]}"), items, write),
        Value::Map(pairs) if is_object(pairs) => {
            sequence(out, ("{", "}"), pairs, |out, (key, value)| {
                write(out, key).and(out.write_char(':')).and(write(out, value))
            })
        }
        Value::Map(pairs) => sequence(out, (r#"{"$map":["#, "]}"), pairs, |out, (key, value)| {
            sequence(out, ("[", "]"), [key, value], write)
        }),
    }
}

fn is_object(pairs: &[(Value, Value)]) -> bool {
    let mut keys = std::collections::BTreeSet::new();
    pairs.iter().all(|(key, _)| matches!(key, Value::Text(key) if keys.insert(key.as_str())))
        && !(keys.len() == 1 && TAGS.iter().any(|tag| keys.contains(tag)))
}

fn sequence<T>(
    out: &mut String,
    (open, close): (&str, &str),
    items: impl IntoIterator<Item = T>,
    write: impl Fn(&mut String, T) -> std::fmt::Result,
) -> std::fmt::Result {
    out.push_str(open);
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(','));
        write(out, item)?;
    }
    out.write_str(close)
}

/// JSON allows C1 control characters unescaped, but terminals obey them.
fn string(out: &mut String, text: &str) -> std::fmt::Result {
    serde_json::Value::from(text).to_string().chars().try_for_each(|c| match c.is_control() {
        true => write!(out, "\\u{:04x}", u32::from(c)),
        false => out.write_char(c),
    })
}
