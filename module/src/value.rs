//! Values as Rust sees them. Text and bytes that come from the enclave are borrowed, not copied.

use std::borrow::Cow;

use crate::raw;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// Any other integer: `n` in big-endian bytes, standing for `-1 - n` when negative.
    Big {
        negative: bool,
        bytes: Cow<'a, [u8]>,
    },
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    List(Vec<Value<'a>>),
    Map(Vec<(Value<'a>, Value<'a>)>),
    Atom(Cow<'a, str>),
    Tuple(Vec<Value<'a>>),
    /// Any other Erlang term, in the external term format.
    Term(Cow<'a, [u8]>),
}

macro_rules! conversions {
    ($($source:ty => $variant:ident),*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from(source: $source) -> Self {
                Self::$variant(source.into())
            }
        }
    )*};
}

conversions!(bool => Bool, i64 => Int, f64 => Float, &'a str => Text, String => Text);
conversions!(&'a [u8] => Bytes, Vec<u8> => Bytes, Vec<Value<'a>> => List);

impl<'a> Value<'a> {
    /// # Safety
    /// The enclave made `value`, and keeps it for `'a`.
    pub(crate) unsafe fn from_raw(value: &raw::Value) -> Self {
        // SAFETY: by the contract above, each value points to what its type says.
        unsafe {
            let bytes = || value.contents::<u8>(value.length);
            let text = || str::from_utf8_unchecked(bytes()).into();
            let items = |count| value.contents(count).iter().map(|item| Self::from_raw(item));
            match value.kind {
                raw::BOOL => Self::Bool(value.word != 0),
                raw::INT => Self::Int(value.word as i64),
                raw::BIG | raw::BIG_NEGATIVE => {
                    Self::Big { negative: value.kind == raw::BIG_NEGATIVE, bytes: bytes().into() }
                }
                raw::FLOAT => Self::Float(f64::from_bits(value.word)),
                raw::TEXT => Self::Text(text()),
                raw::BYTES => Self::Bytes(bytes().into()),
                raw::LIST => Self::List(items(value.length).collect()),
                raw::MAP => {
                    let mut items = items(2 * value.length);
                    Self::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
                }
                raw::ATOM => Self::Atom(text()),
                raw::TUPLE => Self::Tuple(items(value.length).collect()),
                raw::TERM => Self::Term(bytes().into()),
                _ => Self::Null,
            }
        }
    }

    /// The result points into `self` and into `arrays`.
    pub(crate) fn to_raw(&self, arrays: &mut Vec<Vec<raw::Value>>) -> raw::Value {
        let view = |kind, bytes: &[u8]| raw::Value::view(kind, bytes.as_ptr(), bytes.len());
        let mut array = |kind, length, items: &mut dyn Iterator<Item = &Self>| {
            let items: Vec<_> = items.map(|item| item.to_raw(arrays)).collect();
            let value = raw::Value::view(kind, items.as_ptr(), length);
            arrays.push(items);
            value
        };
        match self {
            Self::Null => raw::Value::NULL,
            Self::Bool(truth) => raw::Value::scalar(raw::BOOL, (*truth).into()),
            Self::Int(integer) => raw::Value::scalar(raw::INT, *integer as u64),
            Self::Big { negative: false, bytes } => view(raw::BIG, bytes),
            Self::Big { negative: true, bytes } => view(raw::BIG_NEGATIVE, bytes),
            Self::Float(number) => raw::Value::scalar(raw::FLOAT, number.to_bits()),
            Self::Text(text) => view(raw::TEXT, text.as_bytes()),
            Self::Bytes(bytes) => view(raw::BYTES, bytes),
            Self::List(items) => array(raw::LIST, items.len(), &mut items.iter()),
            Self::Map(pairs) => {
                array(raw::MAP, pairs.len(), &mut pairs.iter().flat_map(|(key, it)| [key, it]))
            }
            Self::Atom(name) => view(raw::ATOM, name.as_bytes()),
            Self::Tuple(items) => array(raw::TUPLE, items.len(), &mut items.iter()),
            Self::Term(bytes) => view(raw::TERM, bytes),
        }
    }
}
