use donjon_admin::workload::env_file::parse;
use proptest::collection::btree_map;
use proptest::prelude::*;

use crate::support::seeded;

/// A value, and one way to write it.
fn written_value() -> impl Strategy<Value = (String, String)> {
    let bare = "([a-z$/é][a-z$=#\\\\'\"]{0,8})?".prop_map(|it| (it.clone(), it));
    let single = "[a-z $=#\\\\\"\né]{0,10}".prop_map(|it| (it.clone(), format!("'{it}'")));
    let double = ("[a-z $=#\\\\'\"\né]{0,10}", "\n|\\\\n").prop_map(|(value, newline)| {
        let escaped = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', &newline);
        (value, format!("\"{escaped}\" # a comment"))
    });
    prop_oneof![bare, single, double]
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn variables_come_back_however_they_are_written(
        variables in btree_map("[A-Z_][A-Z0-9_]{0,5}", written_value(), 0..5),
        before in "(\n|# A=1\n)? {0,2}(export )?",
        equals in " ?= ?",
        ending in "\r?\n",
        mark in "\u{feff}?",
    ) {
        let lines = variables.iter().map(|(name, (_, it))| format!("{before}{name}{equals}{it}\n"));
        let text = mark + &lines.collect::<String>().replace('\n', &ending);
        let expected = variables.into_iter().map(|(name, (value, _))| (name, value));
        prop_assert_eq!(parse(&text), Ok(expected.collect()));
    }

    #[test]
    fn an_error_names_its_line_and_no_value(
        good_lines in 0..5usize,
        bad in "(|=|A B=|A='|A=\")hunter2|A='hunter2'x|A=hunter2( #x|\rB=1)",
    ) {
        let good: String = (0..good_lines).map(|it| format!("GOOD{it}=1\n")).collect();
        let error = parse(&(good + &bad)).unwrap_err();
        let line = format!("line {}:", good_lines + 1);
        prop_assert!(error.starts_with(&line) && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn any_text_gives_variables_or_a_line(text in "(A=|[ \t\r\n='\"\\\\#é\u{feff}\u{a0}]){0,12}") {
        match parse(&text) {
            Ok(variables) => prop_assert!(variables.keys().all(|name| name == "A")),
            Err(error) => prop_assert!(error.starts_with("line ")),
        }
    }
}

#[test]
fn a_comment_does_not_swallow_lines_that_end_in_carriage_returns() {
    let read = parse("# the shop\rA=1\r");
    assert!(read.is_err() || read == parse("A=1\n"), "{read:?}");
}

#[test]
fn a_comment_after_an_empty_value_is_not_the_value() {
    let read = parse("PASSWORD= # fill this in\n");
    assert!(read.is_err() || read == parse("PASSWORD=\n"), "{read:?}");
}
