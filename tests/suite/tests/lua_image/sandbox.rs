//! What a script is kept from. Each attempt works under `lua5.4`.

use std::fmt::Write;
use std::process::Command;

use donjon_protocol::crypto::Digest;
use donjon_tests::Outcome;

use crate::{machine_with, stock};

const ATTEMPTS: [&str; 20] = [
    "os.execute()",
    "io.popen 'true'",
    "string.dump(function() end)",
    "load(io.open 'made.luac':read 'a')",
    "load(io.open 'made.luac':read 'a', 'made', 'b')",
    "load(io.lines('made.luac', 1))",
    "loadfile 'made.luac'",
    "dofile 'made.luac'",
    "(function() package.path = './?.luac' return require 'made' end)()",
    "package.loadlib('./lpeg.so', 'luaopen_lpeg')",
    "(function() package.cpath = './?.so' return require 'lpeg' end)()",
    "io.open '/dev/../proc/self/stat' or io.open '/program' or io.open '/dev/attestation/keys/default'",
    "debug.getregistry()",
    "debug.setlocal(1, 1, 1) or true",
    "debug.setmetatable(io.tmpfile(), {})",
    "debug.setmetatable(debug.upvalueid(function() return arg end, 1), nil)",
    "debug.getupvalue(('x'):gmatch 'x', 3)",
    "debug.setupvalue(('x'):gmatch 'x', 3, 0)",
    "select(2, xpcall(('x'):gmatch '%', function() return debug.getinfo(2, 'f').func end))",
    "debug.getlocal(0, 1)",
];

#[test]
fn no_way_leads_to_programs_bytecode_or_raw_memory() {
    let mut script = String::new();
    for attempt in ATTEMPTS {
        writeln!(script, "do local ran, got = pcall(function() return {attempt} end) print(ran and got and 'open' or 'shut') end").unwrap();
    }
    let machine = machine_with(&[("x.lua", &script), ("made.lua", "return true")]);
    Outcome::of(
        Command::new("luac5.4").args(["-o", "made.luac", "made.lua"]).current_dir(machine.path("")),
        b"",
    )
    .ok();
    std::fs::remove_file(machine.path("made.lua")).unwrap();
    std::fs::copy("/usr/lib/x86_64-linux-gnu/lua/5.4/lpeg.so", machine.path("lpeg.so")).unwrap();

    let theirs = stock(&machine, &["x.lua"], b"").ok();
    let ours = machine.line("run --file made.luac --file lpeg.so x.lua").ok();
    let outcomes: Vec<_> = theirs.lines().zip(ours.lines()).collect();
    assert_eq!(outcomes.len(), ATTEMPTS.len());
    for (attempt, outcome) in ATTEMPTS.iter().zip(outcomes) {
        assert_eq!(outcome, ("open", "shut"), "{attempt}");
    }
    std::fs::copy(machine.path("made.luac"), machine.path("compiled.lua")).unwrap();
    machine.line("run compiled.lua").fails(1, "attempt to load a binary chunk");
}

#[test]
fn the_rest_of_debug_works() {
    let script = r#"
        local count, lines = 1, {}
        local function get(first) return count, debug.getlocal(1, 1) end
        debug.setupvalue(get, 1, 5)
        debug.sethook(function(_, line) lines[#lines + 1] = line end, "l")
        print(get "argument")
        debug.sethook()
        print(table.concat(lines, " "), debug.getupvalue(get, 1))
        print(debug.getinfo(1, "l").currentline, debug.getinfo(print).what, debug.traceback "here")
    "#;
    let machine = machine_with(&[("x.lua", script)]);
    assert_eq!(machine.line("run x.lua").ok(), stock(&machine, &["x.lua"], b"").ok());
}

#[test]
fn bytecode_on_standard_input_is_refused() {
    let machine = machine_with(&[("x.lua", "print(loadfile '/dev/stdin')")]);
    let refusal = Outcome::of(&mut machine.command(&["run", "x.lua"]), b"\x1bLua").ok();
    assert!(refusal.contains("attempt to load a binary chunk"), "{refusal}");
}

#[test]
fn a_c_module_cannot_be_moved_or_removed() {
    let script = r#"
        require "lpeg"
        io.open("/tmp/own", "w"):close()
        print(os.rename("/tmp/own", "/tmp/moved"), (os.rename("/tmp/moved", arg[1])))
        print((os.rename(arg[1], "/tmp/taken")), (os.remove(arg[1])), os.remove "/tmp/moved")
    "#;
    let object = std::fs::read("/usr/lib/x86_64-linux-gnu/lua/5.4/lpeg.so").unwrap();
    let place = format!("/work/objects/{}.so", Digest::of(&object));
    let machine = machine_with(&[("x.lua", script)]);
    let outcomes = machine.donjon(&["run", "--c-modules", "x.lua", &place]).ok();
    assert_eq!(outcomes, "true\tnil\nnil\tnil\ttrue");
}
