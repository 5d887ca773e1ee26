use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::value::{MAX_DEPTH, MAX_INTEGER_BYTES, MAX_ITEMS, Value};
use proptest::prelude::*;

use crate::support::{bytes, damage, seeded, value};

const LIST_OF: u8 = 0x9a;
const MAP_OF: u8 = 0xba;

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_value_comes_back(value in value(bytes())) {
        prop_assert_eq!(decode::<Value>(&encode(&value))?, value);
    }

    #[test]
    fn whatever_decodes_encodes_to_the_same_value(
        noise in bytes(),
        value in value(bytes()),
        damage in damage(),
    ) {
        let prefixes = (0..=noise.len()).map(|length| noise[..length].to_vec());
        for bytes in prefixes.chain([damage.to(&encode(&value))]) {
            if let Ok(value) = decode::<Value>(&bytes) {
                prop_assert_eq!(decode::<Value>(&encode(&value))?, value);
            }
        }
    }

    #[test]
    fn a_part_of_a_value_or_more_than_one_is_refused(value in value(bytes()), extra: u8) {
        let whole = encode(&value);
        prop_assert!((0..whole.len()).all(|length| decode::<Value>(&whole[..length]).is_err()));
        prop_assert!(decode::<Value>(&[whole, vec![extra]].concat()).is_err());
    }

    #[test]
    fn the_plain_form_is_its_own_plain_form(value in value(bytes())) {
        prop_assert_eq!(value.plain().plain(), value.plain());
    }
}

fn refusal(bytes: &[u8]) -> String {
    decode::<Value>(bytes).map(drop).unwrap_err().to_string()
}

fn header(kind: u8, length: usize) -> Vec<u8> {
    [&[kind][..], &(length as u32).to_be_bytes()].concat()
}

#[test]
fn nesting_stops_at_the_limit() {
    let null = encode(&Value::Null);
    let one_level = [
        Value::List(vec![Value::Null]),
        Value::Tuple(vec![Value::Null]),
        Value::Map(vec![(0.into(), Value::Null)]),
    ];
    for encoded in one_level.iter().map(encode) {
        let opening = encoded.strip_suffix(&null[..]).unwrap();
        let nested = |depth| [opening.repeat(depth), null.clone()].concat();
        decode::<Value>(&nested(MAX_DEPTH)).unwrap();
        assert!(refusal(&nested(MAX_DEPTH + 1)).contains("nested"));
        assert!(refusal(&nested(1_000_000)).contains("nested"));
    }
}

#[test]
fn too_many_items_are_refused_before_any_has_come() {
    let is_too_many = |bytes: &[u8]| refusal(bytes).contains("items");
    assert!(!is_too_many(&header(LIST_OF, MAX_ITEMS)));
    assert!(is_too_many(&header(LIST_OF, MAX_ITEMS + 1)));
    assert!(!is_too_many(&header(MAP_OF, MAX_ITEMS / 2)));
    assert!(is_too_many(&header(MAP_OF, MAX_ITEMS / 2 + 1)));
    assert!(is_too_many(&header(LIST_OF, MAX_ITEMS / 2 + 1).repeat(2)));
    assert!(is_too_many(&[0xbb, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]));
}

#[test]
fn a_big_integer_has_one_form_and_a_limit() {
    let decodes =
        |bytes| decode::<Value>(&encode(&Value::Bignum { negative: false, bytes })).is_ok();
    assert!(decodes(vec![1; 9]) && decodes(vec![1; MAX_INTEGER_BYTES]));
    for bytes in [vec![], vec![1; 8], vec![0; 9], vec![1; MAX_INTEGER_BYTES + 1]] {
        assert!(!decodes(bytes));
    }
}

#[test]
fn floats_that_erlang_lacks_are_refused() {
    for number in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert!(refusal(&encode(&Value::Float(number))).contains("not finite"));
    }
}
