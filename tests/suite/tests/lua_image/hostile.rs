//! Scripts that do not end, or take all the memory.

use donjon_admin::{Enclave, Opening};
use donjon_protocol::session::Request;
use donjon_protocol::value::Value;
use donjon_tests::{Machine, Process, eventually};

use crate::{EVALUATOR, eval, machine_with, serving};

/// The calls that must succeed are held to this too, so it is long enough for a busy machine.
const TIMEOUT: &str = "--timeout 5s";
const TIME: &str = "stopped at the time limit of 5s";
const MEMORY: &str = "stopped at the memory limit of 128M";

const LOOPS: [&str; 8] = [
    "while true do end",
    "while true do pcall(function() while true do end end) end",
    "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
    "while true do xpcall(error, function() while true do end end) end",
    "xpcall(function() while true do end end, function() while true do end end)",
    "local x <close> = setmetatable({}, {__close = function() while true do end end}) while true do end",
    "local it = coroutine.create(function() local x <close> = setmetatable({}, {__close = function() while true do end end}) coroutine.yield() end) coroutine.resume(it) coroutine.close(it)",
    "error(setmetatable({}, {__tostring = function() while true do end end}))",
];

/// No hook is called in these.
const STUCK: [&str; 2] = [
    "setmetatable({}, {__gc = function() while true do end end}) collectgarbage()",
    "string.find(('a'):rep(60), ('a*'):rep(60) .. 'b')",
];

const BOMBS: [&str; 3] = [
    "local t = {} while true do t[#t + 1] = ('x'):rep(1e6) .. #t end",
    "local t while true do pcall(function() while true do t = { t, 1, 2, 3, 4, 5, 6, 7, 8, 9 } end end) end",
    "local s = 'x' while true do s = s .. s end",
];

const RECURSIONS: [&str; 2] = [
    "local function f() return 1 + f() end f()",
    "local function f() return string.gsub('a', 'a', f) end f()",
];

#[test]
fn a_run_is_stopped_at_each_limit() {
    let machine = machine_with(&[]);
    let run = |limit: &str, script: &str| {
        machine.file("x.lua", script);
        machine.line(&format!("run {limit} x.lua"))
    };
    let at_exit = "kept = setmetatable({}, {__gc = function() while true do end end})";
    for script in [LOOPS[1], STUCK[1], at_exit] {
        run("--timeout 500ms", script).fails(1, "stopped at the time limit of 500ms");
    }
    for script in BOMBS {
        let outcome = run("--memory 128M", &format!("print 'before' {script}")).fails(1, MEMORY);
        assert_eq!(outcome.stdout, "before\n");
    }
    for script in RECURSIONS {
        run("--memory 256M", script).fails(1, "stack overflow");
    }
    let within = "for i = 1, 500 do local s = ('x'):rep(1e6) .. i end print 'done'";
    assert_eq!(run("--memory 128M", within).ok(), "done");
}

#[test]
fn a_loop_is_stopped_and_the_globals_stay() {
    let machine = serving(EVALUATOR, TIMEOUT);
    eval(&machine, "kept = 42").ok();
    for script in LOOPS {
        eval(&machine, script).fails(1, TIME);
        assert_eq!(eval(&machine, "return kept").ok(), "42", "{script}");
    }
    machine.file("endless.lua", LOOPS[0]);
    machine.line("deploy app endless.lua").fails(1, TIME);
    assert_eq!(eval(&machine, "return kept").ok(), "42");
}

#[test]
fn what_no_hook_can_stop_costs_a_restart() {
    let machine = serving(EVALUATOR, TIMEOUT);
    eval(&machine, "kept = 42").ok();
    machine.line("state snapshot app").ok();
    for script in STUCK {
        eval(&machine, &format!("kept = 0 {script}")).fails(1, TIME).fails(1, "starts again");
        assert_eq!(eval(&machine, "return kept").ok(), "42", "{script}");
    }
}

#[test]
fn memory_is_there_again_for_the_next_call() {
    let machine = serving(EVALUATOR, "--memory 128M");
    eval(&machine, "kept = 42").ok();
    for script in BOMBS {
        eval(&machine, script).fails(1, MEMORY);
        assert_eq!(
            eval(&machine, "return kept, #('x'):rep(1e7)").ok(),
            "[42,10000000]",
            "{script}"
        );
    }
    eval(&machine, "while true do hoard = { hoard, ('x'):rep(1000) } end").fails(1, MEMORY);
    assert_eq!(eval(&machine, "return hoard, #('x'):rep(1e7)").ok(), "[null,10000000]");
    eval(&machine, "kept = 42").ok();
    for script in RECURSIONS {
        eval(&machine, script).fails(1, "stack overflow");
    }
    assert_eq!(eval(&machine, "return kept").ok(), "42");
}

fn spins(machine: &Machine) -> usize {
    machine.line("logs app").ok().matches("spinning").count()
}

/// Starts a command that makes the enclave spin, and kills it once the spinning has begun.
fn abandon(machine: &Machine, arguments: &[&str]) {
    let (before, client) = (spins(machine), Process::spawn(&mut machine.command(arguments)));
    eventually("it spins", || (spins(machine) > before).then_some(()));
    drop(client);
}

const ANNOUNCE: &str = "print 'spinning' io.stdout:flush()";

#[test]
fn a_call_or_a_deploy_that_spins_ends_once_its_caller_has_gone() {
    let machine = serving(EVALUATOR, "");
    eval(&machine, "kept = 42").ok();
    for script in [LOOPS[0], LOOPS[1]] {
        let code = serde_json::Value::from(format!("{ANNOUNCE} {script}")).to_string();
        abandon(&machine, &["call", "app", "eval", &code]);
        assert_eq!(eval(&machine, "return kept").ok(), "42");
    }
    machine.file("endless.lua", format!("{ANNOUNCE} {}", LOOPS[0]));
    abandon(&machine, &["deploy", "app", "endless.lua"]);
    machine.line("deploy app app.lua").ok();

    let home = donjon_local_files::Home::at(&machine.home()).unwrap();
    let mut local = machine.enclave_named("app");
    local.record.token = donjon_session::local_token::read(&home, &local.name);
    let mut local =
        Enclave::new(&home, &local.name, local.record.clone(), || unreachable!()).unwrap();
    local.switchless = true;
    let mut session = local.open(Opening::Never).unwrap();
    let arguments = Value::List(vec![Value::Text(format!("{ANNOUNCE} {}", LOOPS[0]))]);
    session.submit(Request::Call { function: "eval".into(), arguments, receipt: false }).unwrap();
    eventually("it spins", || (spins(&machine) == 4).then_some(()));
    drop(session);
    let stopped = || machine.line("logs app").ok().matches("its caller had gone").count();
    eventually("each is in the log", || (stopped() == 4).then_some(()));

    let slow = "local from = os.time() while os.time() < from + 3 do end return kept";
    assert_eq!(eval(&machine, slow).ok(), "42");
}

#[test]
fn an_abandoned_call_that_no_hook_can_stop_makes_way_by_a_restart() {
    let machine = serving(EVALUATOR, "");
    let code = serde_json::Value::from(format!("{ANNOUNCE} {}", STUCK[1])).to_string();
    abandon(&machine, &["call", "app", "eval", &code]);
    eval(&machine, "return 1").fails(1, "its caller had gone");
    assert_eq!(eval(&machine, "return 1").ok(), "1");
}
