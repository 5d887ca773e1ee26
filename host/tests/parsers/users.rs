use donjon_host::users::{Users, parse_users};
use donjon_protocol::crypto::PublicKey;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::seeded;

fn keys() -> impl Strategy<Value = Vec<PublicKey>> {
    vec(any::<[u8; 32]>().prop_map(PublicKey), 0..5)
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn keys_count_unless_they_are_commented_out(
        users in keys(),
        former in keys(),
        before in "\n?[ \t]{0,2}",
        after in "([ \t][a-zé ]{0,8}|#[a-z]{0,4})?\r?\n",
        mark in "\u{feff}?",
    ) {
        let lines = users.iter().map(|key| format!("{before}{key}{after}"));
        let comments = former.iter().map(|key| format!("{before}# {key}{after}"));
        let text = mark + &lines.chain(comments).collect::<String>();
        let keys = users.into_iter().collect();
        prop_assert_eq!(parse_users(text.as_bytes()), Users { keys, problems: Vec::new() });
    }

    #[test]
    fn a_line_that_is_no_key_is_named_and_the_others_count(
        users in keys(),
        bad in "[a-z\x1b]{1,8}|ed25519:[0-9a-f]{0,63}",
    ) {
        let good: String = users.iter().map(|key| format!("{key}\n")).collect();
        let Users { keys, problems } = parse_users(format!("{good}{bad}\n{good}").as_bytes());
        prop_assert_eq!(keys, users.iter().copied().collect());
        let error = problems.concat();
        let line = format!("line {}:", users.len() + 1);
        prop_assert!(error.starts_with(&line) && !error.contains(char::is_control), "{error}");
    }
}

#[test]
fn a_comment_does_not_swallow_lines_that_end_in_carriage_returns() {
    let key = PublicKey([1; 32]);
    let read = parse_users(&[b"# caf\xe9\r", format!("{key}\r").as_bytes()].concat());
    assert_eq!(read, Users { keys: [key].into(), problems: Vec::new() });
}
