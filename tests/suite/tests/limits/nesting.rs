//! Values that are too deep, too many or too large.

use donjon_protocol::session::MAX_VALUE;
use donjon_session::Value;
use donjon_tests::{Machine, Outcome};

use crate::{run_within, within};

#[test]
fn deep_or_crowded_json_is_refused() {
    let machine = Machine::default();
    let call = |json: &str| Outcome::of(&mut within(64, &machine, "call app f -"), json.as_bytes());
    call(&"[".repeat(8 << 20)).fails(2, "nested more than 100 deep");
    call(&format!("[{}0]", "0,".repeat(5 << 20))).fails(2, "more than 4194304 items");
    call(&format!(r#"["\"{}"]"#, "[,".repeat(1000))).fails(1, "no enclave `app`");

    machine.file("deep.json", format!(r#"{{"salts": {}"#, "[".repeat(8 << 20)));
    run_within(64, &machine, "verify deep.json").fails(1, "JSON is damaged");
}

#[test]
fn deep_toml_is_refused() {
    let machine = Machine::default();
    for deep in ["a = ".to_owned() + &"[".repeat(200_000), "a.".repeat(200_000) + "a = 1"] {
        machine.file("deep.toml", deep);
        run_within(128, &machine, "verify deep.toml --policy deep.toml").fails(1, "recurs");
        run_within(128, &machine, "pack tls --name a --pin deep.toml --out a").fails(1, "recurs");
    }
}

fn assert_is_of_the_largest_size(result: Value) {
    assert!(matches!(result, Value::Text(text) if text.len() == MAX_VALUE));
}

#[test]
fn a_beam_result_may_take_all_of_the_limit_and_a_term_is_not_inflated() {
    let machine = Machine::default();
    machine.donjon(&["start", "beam", "--name", "app"]).ok();
    let mut session = machine.session_with("app");
    let mut copy =
        |size: usize| session.call("binary:copy", vec!["x".into(), (size as i64).into()], false);
    assert_is_of_the_largest_size(copy(MAX_VALUE).unwrap().0);
    assert!(copy(MAX_VALUE + 1024).unwrap_err().to_string().contains("larger than 64M"));

    // A compressed term, and a list, that each say that 4G follow.
    for tag in [80, 108] {
        let term = Value::Term(vec![131, tag, 255, 255, 255, 255, 120, 156]);
        let error = session.call("erlang:is_list", vec![term], false).unwrap_err();
        assert!(error.to_string().contains("malformed"), "{error}");
    }
}

#[test]
fn a_lua_result_may_take_all_of_the_limit_and_nest_no_deeper() {
    let machine = Machine::default();
    let script = "return {
        fill = function(size) return ('x'):rep(1024):rep(size // 1024) end,
        nest = function(depth) local t = {} for _ = 2, depth do t = { t } end return t end,
    }";
    machine.donjon(&["start", "lua", "--name", "app"]).ok();
    machine.donjon(&["deploy", "app", &machine.file("app.lua", script)]).ok();
    let mut session = machine.session_with("app");
    let mut call =
        |function, size: usize| session.call(function, vec![(size as i64).into()], false);
    assert_is_of_the_largest_size(call("fill", MAX_VALUE).unwrap().0);
    assert!(call("fill", MAX_VALUE + 1024).unwrap_err().to_string().contains("may take 64M"));
    assert!(call("nest", 200_000).unwrap_err().to_string().contains("deep"));
    call("nest", 90).unwrap();
}
