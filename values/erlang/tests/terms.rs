//! The BEAM itself judges each term, against the same value written as Erlang source.

#[path = "../../../protocol/tests/support/mod.rs"]
mod support;

use std::fmt::Write;
use std::process::Command;

use donjon_erlang_terms as term;
use donjon_protocol::value::Value;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::support::{integer, seeded, value};

/// `term_to_binary("ab")`.
const STRING_TERM: [u8; 6] = [131, 107, 0, 2, b'a', b'b'];

/// Prints the number of each case that differs, and then how many there were.
const JUDGE: &str = r#"
    {ok, [[File]]} = init:get_argument(cases),
    {ok, Cases} = file:script(File),
    Read = fun(Bytes) -> try binary_to_term(Bytes) catch error:badarg -> refused end end,
    [io:format("~b differs~n", [N]) || {N, Bytes, Term} <- Cases, Read(Bytes) =/= Term],
    io:format("~b judged", [length(Cases)]),
    halt()."#;

fn join<T>(items: impl IntoIterator<Item = T>, show: impl Fn(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(",")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

fn binary(bytes: &[u8]) -> String {
    format!("binary:decode_hex(<<\"{}\">>)", hex(bytes))
}

fn source(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Bool(truth) => truth.to_string(),
        Value::Integer(number) => i128::from(*number).to_string(),
        Value::Bignum { negative: false, bytes } => format!("16#{}", hex(bytes)),
        Value::Bignum { negative: true, bytes } => format!("-1 - 16#{}", hex(bytes)),
        Value::Float(number) => format!("{number:.17e}"),
        Value::Text(text) => binary(text.as_bytes()),
        Value::Bytes(bytes) => binary(bytes),
        Value::Atom(name) => format!("binary_to_atom({})", binary(name.as_bytes())),
        Value::List(items) => format!("[{}]", join(items, source)),
        Value::Tuple(items) => format!("{{{}}}", join(items, source)),
        Value::Map(pairs) => {
            format!("#{{{}}}", join(pairs, |(k, v)| format!("{} => {}", source(k), source(v))))
        }
        Value::Term(bytes) => format!("binary_to_term({})", binary(bytes)),
    }
}

/// The BEAM refuses a map that has a key twice.
fn may_repeat_a_key(value: &Value) -> bool {
    match value {
        Value::List(items) | Value::Tuple(items) => items.iter().any(may_repeat_a_key),
        Value::Map(pairs) => pairs.iter().enumerate().any(|(at, (key, value))| {
            may_repeat_a_key(key)
                || may_repeat_a_key(value)
                || pairs[..at].iter().any(|(other, _)| other == key || source(other) == source(key))
        }),
        _ => false,
    }
}

#[test]
fn the_beam_reads_each_term_as_the_value() {
    let values = prop_oneof![value(Just(STRING_TERM.to_vec())), integer()];
    let mut runner = TestRunner::new(seeded(1));
    let generated = (0..1000).map(|_| values.new_tree(&mut runner).unwrap().current());
    let large = [
        Value::Atom("é".repeat(255)),
        Value::Tuple(vec![Value::Null; 300]),
        Value::Map((0..100).map(|key| (key.into(), Value::Null)).collect()),
    ];
    let impossible = [
        Value::Atom("a".repeat(256)),
        Value::Atom("a".repeat(65_537)),
        Value::Term(Vec::new()),
        Value::Term(STRING_TERM[1..].into()),
        Value::Map(vec![(1.into(), 1.into()), (1.into(), 2.into())]),
    ];
    let possible = generated.filter(|it| !may_repeat_a_key(it)).chain(large);
    let cases: Vec<_> = (possible.map(|value| (source(&value), value)))
        .chain(impossible.map(|value| ("refused".into(), value)))
        .collect();

    let script = join(cases.iter().enumerate(), |(number, (source, value))| {
        format!("{{{number}, {}, {source}}}\n", binary(&term::encode(value)))
    });
    let file = format!("{}/terms-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&file, format!("[{script}].\n")).unwrap();
    let mut erl = Command::new("erl");
    erl.args(["-noshell", "-cases", &file, "-eval", JUDGE]).env("ERL_CRASH_DUMP_SECONDS", "0");
    let output = erl.output().expect("erl is on PATH");
    let verdict = String::from_utf8_lossy(&output.stdout);
    assert_eq!(verdict, format!("{} judged", cases.len()), "the cases are in {file}");
    std::fs::remove_file(file).unwrap();
}
