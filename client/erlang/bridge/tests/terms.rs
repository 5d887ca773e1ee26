//! Properties of the reader of terms. The BEAM's own terms are tried end to end, in `tests/suite`.

#[path = "../../../../protocol/tests/support/mod.rs"]
mod support;

use donjon_erlang_bridge::{EncodedTerm, encode, encode_result, to_value};
use donjon_protocol::encoding;
use donjon_protocol::value::Value;
use proptest::prelude::*;
use support::{damage, seeded, value};

/// `term_to_binary([1 | 2])`.
const IMPROPER: [u8; 10] = [131, 108, 0, 0, 0, 1, 97, 1, 97, 2];

fn read(bytes: &[u8]) -> Option<Value> {
    to_value(EncodedTerm::parse(bytes)?).ok()
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn what_is_read_is_written_back_the_same(value in value(Just(IMPROPER.into()))) {
        let term = encode(&value);
        prop_assert_eq!(encode(&read(&term).unwrap()), term);
    }

    #[test]
    fn a_damaged_term_is_refused_or_is_a_value_that_an_enclave_takes(
        value in value(Just(IMPROPER.into())),
        damage in damage(),
    ) {
        if let Some(value) = read(&damage.to(&encode(&value))) {
            prop_assert_eq!(encoding::decode::<Value>(&encoding::encode(&value)).unwrap(), value);
        }
    }
}

#[test]
fn depth_and_claimed_lengths_cost_nothing() {
    let deep = [vec![131], [104, 1].repeat(200_000), vec![106]].concat();
    assert_eq!(encode_result(&read(&deep).unwrap(), |_| {}).unwrap().len(), deep.len() + 300);
    for tag in *b"iltmoM" {
        assert_eq!(read(&[131, tag, 255, 255, 255, 255, 106]), None);
    }
}

#[test]
fn a_result_cannot_smuggle_a_fun_a_second_term_or_a_compressed_one() {
    let result = |term: &[u8]| encode_result(&Value::Term(term.into()), |_| {});
    assert_eq!(result(&IMPROPER).unwrap(), IMPROPER);
    let fun = b"\x83qw\x06erlangw\x04halta\x00";
    assert_eq!(result(fun).unwrap_err().message, "the result holds a fun");
    for term in
        [&[131, 106, 106][..], &[131, 80, 0, 0, 0, 1, 120, 156, 203, 2, 0, 0, 107, 0, 107], &[]]
    {
        assert_eq!(result(term).unwrap_err().kind, "bad_result");
    }
}
