//! Converts between [`Value`] and the `donjon_value` of C, for modules and for clients.

#![allow(unsafe_code)]

pub use donjon_module::raw;
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{MAX_ENCODED_VALUE, MAX_VALUE};
use donjon_protocol::text::Size;
use donjon_protocol::value::{MAX_DEPTH, MAX_INTEGER_BYTES, MAX_ITEMS, Value};

/// A value, together with the view that C has of it. The view stays valid when this struct is
/// moved.
pub struct Lent {
    pub view: raw::Value,
    _owner: Value,
    _arrays: Vec<Vec<raw::Value>>,
}

impl Lent {
    pub fn new(mut value: Value) -> Self {
        let mut arrays = Vec::new();
        Self { view: view(&mut value, &mut arrays), _owner: value, _arrays: arrays }
    }
}

fn view(value: &mut Value, arrays: &mut Vec<Vec<raw::Value>>) -> raw::Value {
    let bytes = |kind, bytes: &[u8]| raw::Value::view(kind, bytes.as_ptr(), bytes.len());
    let terminated = |kind, text: &mut String| {
        text.reserve_exact(1);
        text.push('\0');
        raw::Value::view(kind, text.as_ptr(), text.len() - 1)
    };
    match value {
        Value::Null => raw::Value::NULL,
        Value::Bool(truth) => raw::Value::scalar(raw::BOOL, (*truth).into()),
        Value::Integer(integer) => match i64::try_from(*integer) {
            Ok(integer) => raw::Value::scalar(raw::INT, integer as u64),
            Err(_) => {
                let integer = i128::from(*integer);
                let n = if integer < 0 { -1 - integer } else { integer } as u64;
                *value = Value::Bignum { negative: integer < 0, bytes: n.to_be_bytes().into() };
                view(value, arrays)
            }
        },
        Value::Bignum { negative: false, bytes: n } => bytes(raw::BIG, n),
        Value::Bignum { negative: true, bytes: n } => bytes(raw::BIG_NEGATIVE, n),
        Value::Float(number) => raw::Value::scalar(raw::FLOAT, number.to_bits()),
        Value::Text(text) => terminated(raw::TEXT, text),
        Value::Atom(name) => terminated(raw::ATOM, name),
        Value::Bytes(contents) => bytes(raw::BYTES, contents),
        Value::Term(contents) => bytes(raw::TERM, contents),
        Value::List(items) => array(raw::LIST, items.len(), items.iter_mut(), arrays),
        Value::Tuple(items) => array(raw::TUPLE, items.len(), items.iter_mut(), arrays),
        Value::Map(pairs) => {
            array(raw::MAP, pairs.len(), pairs.iter_mut().flat_map(|(key, it)| [key, it]), arrays)
        }
    }
}

fn array<'a>(
    kind: u32,
    length: usize,
    items: impl Iterator<Item = &'a mut Value>,
    arrays: &mut Vec<Vec<raw::Value>>,
) -> raw::Value {
    let items: Vec<_> = items.map(|item| view(item, arrays)).collect();
    let value = raw::Value::view(kind, items.as_ptr(), length);
    if length > 0 {
        arrays.push(items);
    }
    value
}

/// Copies what C has made, and refuses what could not be sent.
///
/// # Safety
/// Each value in the tree points to what its type and length say, or to null.
pub unsafe fn copy(value: &raw::Value) -> Result<Value, Fault> {
    // SAFETY: by the contract above.
    unsafe { RemainingLimits { items: MAX_ITEMS, bytes: MAX_ENCODED_VALUE }.copy(value, 0) }
}

pub fn too_large() -> Fault {
    Fault::limit(format!("a value may take {} at most", Size(MAX_VALUE as u64)))
}

/// What is left of the limits on one value.
struct RemainingLimits {
    items: usize,
    bytes: usize,
}

impl RemainingLimits {
    /// # Safety
    /// That of [`copy`], as for the functions below.
    unsafe fn copy(&mut self, value: &raw::Value, depth: usize) -> Result<Value, Fault> {
        if depth > MAX_DEPTH {
            return Err(Fault::limit(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        self.spend(overhead(value))?;
        let text = |bytes| match str::from_utf8(bytes) {
            Ok(text) => Ok(text.to_owned()),
            Err(_) => Err(Fault::failed("text is not UTF-8; pass it as bytes")),
        };
        // SAFETY: by the contract above.
        Ok(unsafe {
            match value.kind {
                raw::NULL => Value::Null,
                raw::BOOL => Value::Bool(value.word != 0),
                raw::INT => (value.word as i64).into(),
                raw::BIG => integer(false, self.bytes(value)?)?,
                raw::BIG_NEGATIVE => integer(true, self.bytes(value)?)?,
                raw::FLOAT => match f64::from_bits(value.word) {
                    number if number.is_finite() => Value::Float(number),
                    _ => return Err(Fault::failed("a float is not finite")),
                },
                raw::TEXT => Value::Text(text(self.bytes(value)?)?),
                raw::ATOM => Value::Atom(text(self.bytes(value)?)?),
                raw::BYTES => Value::Bytes(self.bytes(value)?.into()),
                raw::TERM => Value::Term(self.bytes(value)?.into()),
                raw::LIST => Value::List(self.items(value, value.length, depth)?),
                raw::TUPLE => Value::Tuple(self.items(value, value.length, depth)?),
                raw::MAP => {
                    let count = value.length.saturating_mul(2);
                    let mut items = self.items(value, count, depth)?.into_iter();
                    Value::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
                }
                other => return Err(Fault::failed(format!("{other} is not a donjon_type"))),
            }
        })
    }

    unsafe fn bytes<'a>(&mut self, value: &raw::Value) -> Result<&'a [u8], Fault> {
        self.spend(value.length)?;
        // SAFETY: by the contract of `copy`.
        unsafe { contents(value, value.length) }
    }

    unsafe fn items(
        &mut self,
        value: &raw::Value,
        count: usize,
        depth: usize,
    ) -> Result<Vec<Value>, Fault> {
        self.items = (self.items.checked_sub(count))
            .ok_or_else(|| Fault::limit(format!("a value has more than {MAX_ITEMS} items")))?;
        // SAFETY: by the contract of `copy`.
        unsafe { contents(value, count)?.iter().map(|item| self.copy(item, depth + 1)).collect() }
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Fault> {
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }
}

/// At least what a value takes on the wire besides its contents.
fn overhead(value: &raw::Value) -> usize {
    match value.kind {
        raw::NULL | raw::BOOL => 1,
        raw::INT | raw::FLOAT => 9,
        _ => 10,
    }
}

/// # Safety
/// That of [`copy`].
unsafe fn contents<'a, T>(value: &raw::Value, count: usize) -> Result<&'a [T], Fault> {
    if count > 0 && value.word == 0 {
        return Err(Fault::failed("a value has a length but points to NULL"));
    }
    // SAFETY: by the contract above.
    Ok(unsafe { value.contents(count) })
}

/// The one form that the wire has for each integer.
fn integer(negative: bool, n: &[u8]) -> Result<Value, Fault> {
    let n = &n[n.iter().take_while(|byte| **byte == 0).count()..];
    match n.len() {
        ..=8 => {
            let n = n.iter().fold(0, |n, byte| n << 8 | i128::from(*byte));
            let integer = if negative { -1 - n } else { n };
            integer.try_into().map(Value::Integer).map_err(Fault::failed)
        }
        9..=MAX_INTEGER_BYTES => Ok(Value::Bignum { negative, bytes: n.into() }),
        _ => Err(Fault::limit("an integer is longer than 64K")),
    }
}
