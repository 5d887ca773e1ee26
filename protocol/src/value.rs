//! The one data model for arguments and results.

use minicbor::data::{Int, Tag, Type};
use minicbor::decode::Error;
use minicbor::{Decode, Decoder, Encode, Encoder, encode};

/// How deep lists, tuples and maps may nest.
pub const MAX_DEPTH: usize = 100;
/// How many items one value may hold. An item may take only one byte on the wire, but takes 32 in
/// memory.
pub const MAX_ITEMS: usize = 4 << 20;
/// The size of the largest integer, in bytes. Printing one takes quadratic time.
pub const MAX_INTEGER_BYTES: usize = 64 << 10;

const POSITIVE_BIGNUM: u64 = 2;
const NEGATIVE_BIGNUM: u64 = 3;
const ATOM: u64 = 39;
const TUPLE: u64 = 0x646a_0001;
const TERM: u64 = 0x646a_0002;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    /// From -2^64 to 2^64 - 1.
    Integer(Int),
    /// Any other integer: `n` in big-endian bytes, standing for `-1 - n` when negative.
    Bignum {
        negative: bool,
        bytes: Vec<u8>,
    },
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Atom(String),
    Tuple(Vec<Value>),
    /// Any other Erlang term, in the external term format.
    Term(Vec<u8>),
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number.into())
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl Value {
    /// The value as plain JSON shows it: atoms are text, `nil` is null, tuples are lists, and
    /// maps are sorted. A receipt commits to this form of a result.
    pub fn plain(&self) -> Self {
        match self {
            Self::Atom(name) if name == "nil" => Self::Null,
            Self::Atom(name) => Self::Text(name.clone()),
            Self::List(items) | Self::Tuple(items) => {
                Self::List(items.iter().map(Self::plain).collect())
            }
            Self::Map(pairs) => {
                let mut pairs: Vec<_> = pairs.iter().map(|(k, v)| (k.plain(), v.plain())).collect();
                pairs.sort_by_cached_key(|(key, _)| crate::encoding::encode(key));
                Self::Map(pairs)
            }
            other => other.clone(),
        }
    }
}

impl<C> Encode<C> for Value {
    fn encode<W: encode::Write>(
        &self,
        e: &mut Encoder<W>,
        context: &mut C,
    ) -> Result<(), encode::Error<W::Error>> {
        match self {
            Self::Null => e.null(),
            Self::Bool(truth) => e.bool(*truth),
            Self::Integer(number) => e.int(*number),
            Self::Bignum { negative, bytes } => {
                e.tag(Tag::new(POSITIVE_BIGNUM + u64::from(*negative)))?.bytes(bytes)
            }
            Self::Float(number) => e.f64(*number),
            Self::Text(text) => e.str(text),
            Self::Bytes(bytes) => e.bytes(bytes),
            Self::List(items) => e.encode_with(items, context),
            Self::Map(pairs) => pairs.iter().try_fold(e.map(pairs.len() as u64)?, |e, (k, v)| {
                e.encode_with(k, context)?.encode_with(v, context)
            }),
            Self::Atom(name) => e.tag(Tag::new(ATOM))?.str(name),
            Self::Tuple(items) => e.tag(Tag::new(TUPLE))?.encode_with(items, context),
            Self::Term(bytes) => e.tag(Tag::new(TERM))?.bytes(bytes),
        }?
        .ok()
    }
}

impl<'b, C> Decode<'b, C> for Value {
    fn decode(decoder: &mut Decoder<'b>, _: &mut C) -> Result<Self, Error> {
        ValueDecoder { decoder, items_left: MAX_ITEMS as u64 }.value(0)
    }
}

struct ValueDecoder<'a, 'b> {
    decoder: &'a mut Decoder<'b>,
    items_left: u64,
}

impl ValueDecoder<'_, '_> {
    fn value(&mut self, depth: usize) -> Result<Value, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::message(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        let d = &mut *self.decoder;
        Ok(match d.datatype()? {
            Type::Null => d.null().map(|()| Value::Null)?,
            Type::Bool => Value::Bool(d.bool()?),
            Type::F32 | Type::F64 => match d.f64()? {
                number if number.is_finite() => Value::Float(number),
                _ => return Err(Error::message("a float is not finite")),
            },
            Type::String => Value::Text(d.str()?.into()),
            Type::Bytes => Value::Bytes(d.bytes()?.into()),
            Type::Array => Value::List(self.items(depth)?),
            Type::Map => {
                let length = d.map()?;
                let pairs = (0..self.reserve(length, 2)?)
                    .map(|_| Ok((self.value(depth + 1)?, self.value(depth + 1)?)));
                Value::Map(pairs.collect::<Result<_, Error>>()?)
            }
            Type::Tag => match d.tag()?.as_u64() {
                tag @ (POSITIVE_BIGNUM | NEGATIVE_BIGNUM) => match d.bytes()? {
                    bytes if (9..=MAX_INTEGER_BYTES).contains(&bytes.len()) && bytes[0] != 0 => {
                        Value::Bignum { negative: tag == NEGATIVE_BIGNUM, bytes: bytes.into() }
                    }
                    _ => return Err(Error::message("an integer is padded or longer than 64K")),
                },
                ATOM => Value::Atom(d.str()?.into()),
                TUPLE => Value::Tuple(self.items(depth)?),
                TERM => Value::Term(d.bytes()?.into()),
                other => return Err(Error::tag_mismatch(Tag::new(other))),
            },
            _ => Value::Integer(d.int()?),
        })
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Value>, Error> {
        let length = self.decoder.array()?;
        (0..self.reserve(length, 1)?).map(|_| self.value(depth + 1)).collect()
    }

    fn reserve(&mut self, length: Option<u64>, items_each: u64) -> Result<u64, Error> {
        let length = length.ok_or_else(|| Error::message("a list or map has no length"))?;
        self.items_left = (self.items_left.checked_sub(length.saturating_mul(items_each)))
            .ok_or_else(|| Error::message(format!("a value has more than {MAX_ITEMS} items")))?;
        Ok(length)
    }
}
