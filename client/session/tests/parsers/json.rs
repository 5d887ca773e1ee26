use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::value::{MAX_DEPTH, MAX_INTEGER_BYTES, Value};
use donjon_session::json::{parse, print};
use proptest::prelude::*;

use crate::support::order::sorted;
use crate::support::{bytes, damage, seeded, value};

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn what_is_printed_is_one_harmless_line_that_parses_back(value in value(bytes())) {
        let printed = print(&value);
        prop_assert!(!printed.contains(char::is_control));
        prop_assert_eq!(encode(&sorted(&parse(&printed)?)), encode(&sorted(&value)));
    }

    #[test]
    fn an_integer_keeps_every_digit(digits in "-?[1-9][0-9]{0,60}|-?1844674407370955161[4-8]") {
        let on_the_wire = encode(&parse(&digits)?);
        prop_assert_eq!(print(&decode(&on_the_wire)?), digits);
    }

    #[test]
    fn whatever_parses_can_be_sent(value in value(bytes()), damage in damage()) {
        if let Ok(read) = parse(&String::from_utf8_lossy(&damage.to(print(&value).as_bytes()))) {
            prop_assert_eq!(decode::<Value>(&encode(&read))?, read);
        }
    }
}

#[test]
fn the_deepest_argument_still_fits_into_a_call() {
    let nested = |depth| parse(&["[".repeat(depth), "]".repeat(depth)].concat());
    decode::<Value>(&encode(&Value::List(vec![nested(MAX_DEPTH).unwrap()]))).unwrap();
    nested(MAX_DEPTH + 1).unwrap_err();
    nested(10_000).unwrap_err();
}

#[test]
fn what_has_no_value_is_refused() {
    let too_long = "9".repeat(MAX_INTEGER_BYTES * 3);
    let tagged = [r#"{"$bytes":"!"}"#, r#"{"$atom":1}"#, r#"{"$tuple":{}}"#, r#"{"$map":[[1]]}"#];
    for text in ["", "1 2", "01", "1e999", "NaN", r#""\ud800""#, &too_long].iter().chain(&tagged) {
        assert!(parse(text).is_err(), "{text:.40}");
    }
}
