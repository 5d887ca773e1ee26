//! Boot scripts and command lines, as OTP itself writes and reads them.

#[path = "../../../../../protocol/tests/support/mod.rs"]
mod support;

use std::process::Command;

use donjon_beam_launch::{EmulatorArguments, boot};
use proptest::prelude::*;

use crate::support::seeded;

fn erl(expression: &str, input: &[u8]) -> Vec<u8> {
    let input = format!("Input = list_to_binary({input:?}), ");
    let print = "io:format(\"~w\", [binary_to_list(iolist_to_binary(Output))]), halt().";
    let program = format!("{input} Output = begin {expression} end, {print}");
    let output = Command::new("erl").args(["-noshell", "-eval", &program]).output().unwrap();
    let list = String::from_utf8(output.stdout).unwrap();
    list.trim_matches(['[', ']']).split(',').map(|it| it.parse().expect(&list)).collect()
}

#[test]
fn instructions_land_in_their_places_whichever_way_atoms_are_written() {
    for version in [1, 2] {
        let script = format!(
            "term_to_binary({{script, {{\"a\", \"1\"}}, [{{preLoaded, [init]}}, {{progress, preloaded}},
             {{progress, init_kernel_started}}, {{progress, started}}]}}, [{{minor_version, {version}}}])"
        );
        let extended = boot::extend(&erl(&script, b""), &["a", "b"], Some("a")).unwrap();
        let shown = erl("io_lib:format(\"~0p\", [element(3, binary_to_term(Input))])", &extended);
        assert_eq!(
            String::from_utf8(shown).unwrap(),
            "[{path,[\"/work/agent\"]},{primLoad,[a,b]},{preLoaded,[init]},{progress,preloaded},\
             {apply,{a,start,[]}},{progress,init_kernel_started},{progress,started}]"
        );
    }
}

fn fragment() -> impl Strategy<Value = Vec<u8>> {
    let known: &[&[u8]] =
        &[b"l\0\0\0\x02", b"h\x02w\x09preLoaded", b"h\x02d\0\x08progress", b"init_kernel_started"];
    let known: Vec<_> = known.iter().map(|it| it.to_vec()).collect();
    prop_oneof![3 => prop::sample::select(known), 1 => prop::collection::vec(any::<u8>(), 0..4)]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_script_is_refused_or_keeps_its_end(fragments in prop::collection::vec(fragment(), 0..8)) {
        let script = fragments.concat();
        if let Some(extended) = boot::extend(&script, &["a"], Some("a")) {
            prop_assert!(extended.len() > script.len());
            prop_assert!(extended.ends_with(&script[script.len() - 8..]));
        }
    }

    #[test]
    fn another_emulators_words_pass_unchanged(words in prop::collection::vec("--|-extra|-boot|[a-c]", 0..10)) {
        let words: Vec<std::ffi::OsString> = words.into_iter().map(Into::into).collect();
        prop_assert_eq!(EmulatorArguments::new(words.clone()).into_words(), words);
    }
}
