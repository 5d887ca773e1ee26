//! Values: on the wire, as JSON, and as native code and Lua see them. Also Lua's functions.

use donjon_c_values::Lent;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::value::Value;
use donjon_session::json;

use crate::input::tagged;
use crate::order::sorted;
use crate::{accepted, samples};

pub fn check(input: &[u8]) -> Option<()> {
    let value: Value = match input.split_first()? {
        (b'c', cbor) => accepted(decode(cbor))?,
        (b'j', text) => accepted(json::parse(str::from_utf8(text).ok()?))?,
        #[cfg(feature = "lua")]
        (b'l', source) => return crate::lua::check_source(source),
        _ => return None,
    };
    assert_eq!(decode::<Value>(&encode(&value)).unwrap(), value);
    assert_eq!(value.plain().plain(), value.plain());
    assert_eq!(through_c(value.clone()), value);
    #[cfg(feature = "lua")]
    crate::lua::check_value(&value);

    let text = json::print(&value);
    assert!(!text.contains(char::is_control), "{text:?}");
    // JSON is read as an argument of a call, so it is nested one level deeper.
    decode::<Value>(&encode(&[&value])).ok()?;
    assert_eq!(sorted(&json::parse(&text).unwrap()), sorted(&value));
    Some(())
}

#[allow(unsafe_code)]
fn through_c(value: Value) -> Value {
    let lent = Lent::new(value);
    // SAFETY: the view points into `lent`.
    unsafe { donjon_c_values::copy(&lent.view) }.unwrap()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let both = |value| [tagged(b'c', encode(value)), tagged(b'j', json::print(value))];
    let source = "local a, b <const> = 1.5, 'x'\nlocal function f(...)\n\
                  return function() return a, b, 1 << 40, print end\nend\nreturn { f, true }";
    let source = cfg!(feature = "lua").then(|| tagged(b'l', source));
    samples::values().iter().flat_map(both).chain(source).collect()
}
