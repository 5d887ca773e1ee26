//! `donjon state`.

use donjon_protocol::encoding::encode;
use donjon_protocol::lua::state::{Body, Graph, GraphValue, Object};

use crate::{EVALUATOR, eval, restart, serving, stock, write};

const PROGRAM: &str = r#"
    local step <const>, count = 2, 10
    function bump() count = count + step return count end
    function peek() return count end
    pair = { function() return "left" end, function() return "right" end }
    local Class = {}
    Class.__index = Class
    function Class:describe() return format("%s %d", self.name, peek()) end
    format, out = string.format, io.stdout
    ring = setmetatable({ name = "ring\0\255", [1.5] = math.huge, [true] = 2.0 }, Class)
    ring.next, ring[ring] = { next = ring }, "key"
    for i = 1, 20000 do chain = { i, chain } end
    function fail() error("here") end
"#;

const CHECK: &str = r#"
    assert(ring.next.next == ring and ring[ring] == "key" and out == io.stdout)
    assert(ring[1.5] == math.huge and math.type(ring[true]) == "float")
    local length, link = 0, chain
    while link do length, link = length + 1, link[2] end
    bump()
    assert(ring:describe() == "ring\0\255 " .. peek())
    return peek(), pair[1](), pair[2](), length, select(2, pcall(fail)):match ":%d+: here"
"#;

fn checked(count: u32) -> String {
    format!(r#"[{count},"left","right",20000,":13: here"]"#)
}

#[test]
fn a_snapshot_outlives_a_restart() {
    let machine = serving(EVALUATOR, "");
    machine.line("state restore app").fails(1, "there is no snapshot");
    eval(&machine, PROGRAM).ok();
    assert_eq!(eval(&machine, CHECK).ok(), checked(12));
    machine.line("state snapshot app").ok();

    eval(&machine, "bump() later, ring, print = true").ok();
    machine.line("state restore app").ok();
    assert_eq!(eval(&machine, "return later, type(print)").ok(), r#"[null,"function"]"#);
    assert_eq!(eval(&machine, CHECK).ok(), checked(14));

    machine.file(
        "newer.lua",
        "function peek_twice() return 2 * peek() end format = 'newer' return {}",
    );
    restart(&machine);
    assert_eq!(eval(&machine, CHECK).ok(), checked(14));
    machine.line("deploy app newer.lua").ok();
    restart(&machine);
    assert_eq!(eval(&machine, "return format, peek_twice()").ok(), r#"["newer",24]"#);
}

#[test]
fn what_cannot_be_carried_is_named() {
    let machine = serving(EVALUATOR, "");
    let globals = "n = 1 jobs = { { task = coroutine.create(print) } } local file = io.tmpfile() function log() return file end";
    eval(&machine, globals).ok();
    machine
        .line("state snapshot app")
        .fails(1, "jobs[1].task: it is a coroutine")
        .fails(1, "log(upvalues).file: it is userdata");
    machine.line("state restore app").fails(1, "there is no snapshot");
    machine.line("state snapshot app --partial").fails(0, "jobs[1].task");
    restart(&machine);
    assert_eq!(eval(&machine, "return n, jobs, log()").ok(), "[1,[[]],null]");
}

#[test]
fn data_goes_out_and_in_as_json() {
    let machine = serving(EVALUATOR, "");
    eval(
        &machine,
        "shared = { 1, 2.5 } a = { x = shared, raw = '\\255' } a.me = a function f() end",
    )
    .ok();
    let exported = machine
        .line("state export app")
        .fails(0, "a.me: it is a cycle")
        .fails(0, "f: it is a function")
        .ok();
    assert_eq!(exported, r#"{"a":{"raw":{"$bytes":"/w=="},"x":[1,2.5]},"shared":[1,2.5]}"#);

    restart(&machine);
    machine.file("saved.json", format!("\u{feff}{exported}\r\n"));
    machine.line("state import app saved.json").ok();
    assert_eq!(machine.line("state export app").ok(), exported);
}

#[test]
fn a_local_program_moves_in_as_text() {
    let machine = serving(EVALUATOR, "");
    write(
        &machine,
        &[
            ("local/program.lua", &format!("{PROGRAM} bump() greet = require 'greeter'(...)")),
            ("local/greeter.lua", "return function(word) return function() return word end end"),
            ("stuck.lua", "fine = 1 job = coroutine.create(print)"),
        ],
    );
    machine.line("state import app local/program.lua hello").ok();
    assert_eq!(eval(&machine, CHECK).ok(), checked(14));
    assert_eq!(eval(&machine, "return greet()").ok(), r#""hello""#);
    machine.line("state import app stuck.lua").fails(1, "job: it is a coroutine");
    assert_eq!(eval(&machine, "return fine").ok(), "null");

    stock(&machine, &["-e", "io.open('dump', 'w'):write(string.dump(function() end))"], b"").ok();
    let bytecode = std::fs::read(machine.path("dump")).unwrap();
    let graph = Graph {
        globals: vec![(GraphValue::String(b"forged".to_vec().into()), GraphValue::Object(0))],
        objects: vec![Object::Function(Body::Compiled(bytecode.into()), Vec::new())],
        ..Graph::default()
    };
    machine.file("graph", encode(&graph));
    machine.line("state import app --graph graph").fails(3, "takes no bytecode");
}

#[test]
fn locals_stay_tied_to_the_globals_that_share_them() {
    let script = r#"
        Counts = {}
        local counts, calls, own, Class = Counts, 0, 0, {}
        local function count() counts.n, calls, own = (counts.n or 0) + 1, calls + 1, own + 1 end
        function Calls() return calls end
        Thing = setmetatable({}, Class)
        return { add = function() count() return Counts.n, Calls(), own, getmetatable(Thing) == Class end }
    "#;
    let machine = serving(script, "");
    assert_eq!(machine.line("call app add").ok(), "[1,1,1,true]");
    machine.line("state snapshot app").ok();
    restart(&machine);
    assert_eq!(machine.line("call app add").ok(), "[2,2,1,true]");
    machine.line("state restore app").ok();
    assert_eq!(machine.line("call app add").ok(), "[2,2,2,true]");
}

#[test]
fn a_snapshot_finds_its_c_modules_after_a_new_deployment() {
    let machine = serving(EVALUATOR, "");
    machine.file(
        "json.lua",
        "local json = require 'cjson' local n = 7 return { n = function() return n end }",
    );
    machine.line("deploy app --c-modules json.lua").ok();
    eval(&machine, "encode, kept = require('cjson').encode, { require('cjson').null }").ok();
    machine.line("state snapshot app").ok();
    machine.line("state restore app").ok();
    assert_eq!(machine.line("call app n").ok(), "7");
    machine.line("deploy app --c-modules json.lua").ok();
    restart(&machine);
    assert_eq!(eval(&machine, "return encode(kept)").ok(), r#""[null]""#);
}

#[test]
fn globals_too_large_to_copy_are_refused_and_kept() {
    let machine = serving(EVALUATOR, "--memory 256M");
    eval(&machine, "many = { ('x'):rep(1 << 20) } for i = 2, 1000 do many[i] = many[1] end").ok();
    machine.line("state snapshot app").fails(1, "memory limit");
    assert_eq!(eval(&machine, "return #many").ok(), "1000");
}

#[test]
fn no_hook_runs_while_the_globals_are_copied() {
    let machine = serving(EVALUATOR, "");
    let hook = "local runs = 0 debug.sethook(function() runs = runs + 1 end, 'c')";
    eval(&machine, &format!("{hook} function since() local n = runs runs = 0 return n end")).ok();
    eval(&machine, "return since()").ok();
    let in_one_call = eval(&machine, "return since()").ok();
    assert_ne!(in_one_call, "0");
    machine.line("state snapshot app").ok();
    assert_eq!(eval(&machine, "return since()").ok(), in_one_call);
}
