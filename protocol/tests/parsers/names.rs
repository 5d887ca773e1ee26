use donjon_protocol::crypto::PublicKey;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::grant::{Permit, matches};
use donjon_protocol::identity::Name;
use donjon_protocol::text::Escaped;
use proptest::prelude::*;

use crate::support::{seeded, text};

fn matches_by_definition(pattern: &[char], text: &[char]) -> bool {
    match pattern {
        [] => text.is_empty(),
        ['*', rest @ ..] => (0..=text.len()).any(|at| matches_by_definition(rest, &text[at..])),
        [c, rest @ ..] => text.first() == Some(c) && matches_by_definition(rest, &text[1..]),
    }
}

/// Every string of up to `length` characters.
fn strings(alphabet: &str, length: usize) -> Vec<Vec<char>> {
    let shorter = if length == 0 { Vec::new() } else { strings(alphabet, length - 1) };
    let longer =
        shorter.iter().flat_map(|it| alphabet.chars().map(move |c| [it, &[c][..]].concat()));
    longer.chain([Vec::new()]).collect()
}

#[test]
fn every_short_pattern_matches_as_defined() {
    let texts = strings("aé", 6);
    for pattern in strings("aé*", 6) {
        for text in &texts {
            let expected = matches_by_definition(&pattern, text);
            let (pattern, text) = (String::from_iter(&pattern), String::from_iter(text));
            assert_eq!(matches(&pattern, &text), expected, "{pattern} against {text}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_permit_prints_as_it_was_written(written in "call:[a-z_]{0,9}[:*][a-z:*_]{0,9}|(logs|audit):[*]") {
        prop_assert_eq!(written.parse::<Permit>()?.to_string(), written);
    }

    #[test]
    fn a_good_name_is_taken(written in "[a-zA-Z0-9][a-zA-Z0-9._-]{0,63}") {
        let name: Name = written.parse()?;
        prop_assert_eq!(name.as_str(), written);
        prop_assert_eq!(decode::<Name>(&encode(&name))?, name);
    }

    #[test]
    fn a_bad_name_is_refused_as_text_and_on_the_wire(
        written in "|[._-][a-z.]{0,3}|[a-z]{65}|[a-z]{0,3}([/ \n\0\x1b]|[^a-zA-Z0-9._-])[a-z]{0,3}",
    ) {
        let error = written.parse::<Name>().unwrap_err();
        prop_assert!(!error.to_string().contains(char::is_control));
        prop_assert!(decode::<Name>(&encode(&written)).is_err());
    }

    #[test]
    fn a_key_is_read_in_either_case_and_only_whole(
        bytes: [u8; 32],
        cut in 0..72usize,
        more in "[!-~]{1,2}",
    ) {
        let written = PublicKey(bytes).to_string();
        for form in [written.clone(), written.to_uppercase(), format!(" {written}\r\n")] {
            prop_assert_eq!(form.parse::<PublicKey>()?, PublicKey(bytes));
        }
        prop_assert!(written[..cut].parse::<PublicKey>().is_err());
        prop_assert!((written + &more).parse::<PublicKey>().is_err());
    }

    #[test]
    fn escaped_text_cannot_drive_a_terminal(
        before in text(),
        harmful in "[\0-\x1f\x7f-\u{9f}\u{202a}-\u{202e}\u{2066}-\u{2069}]",
    ) {
        let shown = Escaped(&(before + &harmful)).to_string();
        prop_assert!(!shown.contains(&harmful) && !shown.contains(char::is_control));
    }

    #[test]
    fn ordinary_text_is_shown_as_it_is(ordinary in "[ -~à-ÿあ-ん]{0,20}") {
        prop_assert_eq!(Escaped(&ordinary).to_string(), ordinary);
    }
}
