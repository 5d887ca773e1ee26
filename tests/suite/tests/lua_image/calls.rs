//! Deploying scripts, and calling their functions.

use donjon_protocol::lua::EACH;
use donjon_protocol::value::Value;
use donjon_session::Error;

use crate::{EVALUATOR, eval, machine_with, restart, serving, write};

const APP: &str = r#"
    local app = {}
    function app.echo(...) return ... end
    function app.kind(value) return math.type(value) or type(value) end
    function app.check(n) if n < 0 then error({ code = n }) end return n, nil end
    return app
"#;

#[test]
fn values_cross_unchanged() {
    let machine = serving(APP, "");
    for json in [
        "null",
        "-9223372036854775808",
        "2.0",
        r#""é""#,
        r#"{"$bytes":"AP8="}"#,
        "[]",
        r#"{"a":[1,{"b":false}]}"#,
        r#"{"$map":[[2,"x"]]}"#,
    ] {
        assert_eq!(machine.donjon(&["call", "app", "echo", json]).ok(), json);
    }
    assert_eq!(machine.line("call app app.echo 1 null 3 null").ok(), "[1,null,3,null]");
    assert_eq!(machine.line("call app app:kind 2.0").ok(), r#""float""#);
    assert_eq!(machine.line("call app echo").ok(), "null");
    machine.line("call app echo 9223372036854775808").fails(1, "64 bits");
    machine.line("call app print").fails(1, "no deployed script returns a function `print`");
    machine.line("call app check null").fails(1, "app.lua:5: attempt to compare nil with number");
}

#[test]
fn errors_and_batches_reach_a_program_whole() {
    let machine = serving(APP, "");
    let mut session = machine.session_with("app");
    let code = Value::Map(vec![("code".into(), (-2).into())]);
    let Err(Error::Enclave(fault)) = session.call("check", vec![(-2).into()], false) else {
        panic!()
    };
    assert_eq!(fault.raised.as_deref(), Some(&code));

    let flood = session.call("echo", vec!["".into(); 100_001], false);
    assert!(flood.unwrap_err().to_string().contains("100000 arguments at most"));

    let batch =
        vec![Value::Atom(EACH.into()), Value::List(vec![(-2).into()]), Value::List(vec![5.into()])];
    let outcomes = vec![Value::List(vec![code]), Value::Tuple(vec![5.into(), Value::Null])];
    assert_eq!(session.call("check", batch, false).unwrap().0, Value::List(outcomes));
}

#[test]
fn what_cannot_leave_is_an_error_and_nothing_more() {
    let machine = serving(EVALUATOR, "");
    eval(&machine, "kept = 1 print('to the log') return print").fails(1, "a function cannot leave");
    eval(&machine, "local t = {} t[1] = t return t").fails(1, "holds itself");
    let large = "local t, s = {}, ('x'):rep(1e6) for i = 1, 1e5 do t[i] = s end return t";
    eval(&machine, large).fails(1, "a result may take 64M");
    eval(&machine, "os.exit(0)").fails(1, "os.exit ends a run");
    assert_eq!(eval(&machine, "return kept, io.read()").ok(), "[1,null]");
    assert!(machine.line("logs app").ok().contains("to the log"));
}

#[test]
fn a_deploy_replaces_code_unless_it_fails() {
    let script =
        "local word = require 'word' return { say = function() return word, os.getenv 'V' end }";
    let machine = machine_with(&[("app.lua", script), ("word.lua", "return 'first'")]);
    machine.line("start lua --name app").ok();
    machine.line("deploy app --env V=1 app.lua").ok();
    machine.file("word.lua", "return 'second'");
    for (text, error) in [
        ("return {", "app.lua:1:"),
        ("require 'word' error 'no'", "app.lua:1: no"),
        ("", "returns no table"),
    ] {
        machine.file("app.lua", text);
        machine.line("deploy app --env V=2 app.lua").fails(1, error);
        assert_eq!(machine.line("call app say").ok(), r#"["first","1"]"#);
    }
    write(
        &machine,
        &[("app.lua", script), ("more.lua", "return { more = function() return 1 end }")],
    );
    machine.line("deploy app app.lua more.lua").ok();
    for _ in 0..2 {
        assert_eq!(machine.line("call app say").ok(), r#"["second","1"]"#);
        assert_eq!(machine.line("call app more").ok(), "1");
        restart(&machine);
    }
}

#[test]
fn a_call_points_to_the_log_if_its_script_failed_at_boot() {
    let script = "assert(not io.open 'poison', 'poisoned')
        return { poison = function() io.open('poison', 'w'):close() end }";
    let machine = machine_with(&[("app.lua", script)]);
    for line in ["start lua --name app", "deploy app app.lua", "call app poison"] {
        machine.line(line).ok();
    }
    restart(&machine);
    machine.line("call app poison").fails(1, "`donjon logs` says why");
    assert!(machine.line("logs app").ok().contains("poisoned"));
}

#[test]
fn garbage_is_collected_to_make_room_for_many_arguments() {
    let machine = serving(EVALUATOR, "--memory 32M");
    eval(&machine, "collectgarbage 'stop' for _ = 1, 240 do local _ = ('x'):rep(65000) end").ok();
    let mut arguments = vec![Value::from(1); 100_000];
    arguments[0] = "return 42".into();
    assert_eq!(machine.session_with("app").call("eval", arguments, false).unwrap().0, 42.into());
}
