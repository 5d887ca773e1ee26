//! `io` and `os` on the enclave's own files.

use std::fs;
use std::process::Command;

use donjon_tests::{Outcome, kill};

use crate::{EVALUATOR, eval, machine_with, serving, stock};

#[test]
fn files_behave_as_in_lua() {
    let script = r#"
        local file = assert(io.open("notes", "w+"))
        file:write("one\ntwo\n", 3)
        print(file:seek("set", 4), file:read "l", file:seek "end", file:close())
        file = assert(io.open("notes", "a+"))
        print(file:write "!" == file, file:seek "cur", file:seek "set", file:read "a", file:close())
        file = assert(io.open("notes", "r+"))
        print(file:read(2), file:seek "cur", file:write "E" == file, file:close())
        assert(os.rename("notes", "moved"))
        for line in io.lines "moved" do print(line) end
        print(io.open("moved", "w"):read(1))
        print(os.remove "moved", io.open "moved")
        print(io.open("no/folder", "w"))
        local name = os.tmpname()
        print(io.open(name, "w"):write "x":close(), os.remove(name), io.tmpfile():write "x":seek "cur")
        print(os.date("!%Y-%m-%d", 86400), os.time() > 1e9, os.clock() >= 0)
    "#;
    let machine = machine_with(&[("x.lua", script)]);
    assert_eq!(machine.line("run x.lua").ok(), stock(&machine, &["x.lua"], b"").ok());
}

#[test]
fn only_the_files_that_were_named_come_back() {
    let script = r#"
        io.open("out.txt", "w"):write(io.open "in.txt":read "a":upper():rep(100000))
        io.open("empty", "w")
        io.open("x.lua", "w"):write "overwritten"
    "#;
    let machine = machine_with(&[("x.lua", script), ("in.txt", "secret"), ("to/out.txt", "old")]);
    machine.line("run --file in.txt --fetch to/out.txt --fetch empty x.lua").ok();
    let read = |name| fs::read_to_string(machine.path(name)).unwrap();
    assert!(read("to/out.txt") == "SECRET".repeat(100_000));
    assert_eq!([read("empty"), read("x.lua")], ["", script]);
    assert!(!fs::exists(machine.path("out.txt")).unwrap());

    machine
        .line("run --file in.txt --fetch in.txt --fetch never x.lua")
        .fails(1, "left no file never");
    assert!(!fs::exists(machine.path("never")).unwrap());
    machine.line("run --fetch no/folder x.lua").fails(1, "no/folder");
}

#[test]
fn what_a_call_wrote_is_sealed_before_it_answers() {
    let machine = serving(EVALUATOR, "");
    eval(&machine, "io.open('gone', 'w'):close() log = io.open('log', 'a') log:write 'plumage '")
        .ok();
    eval(&machine, "assert(os.remove 'gone') log:write 'beak'").ok();
    kill(machine.pid("app"));
    let read = eval(&machine, "return io.open 'log':read 'a', (io.open 'gone'), log").ok();
    assert_eq!(read, r#"["plumage beak",null,null]"#);

    // A running enclave replaces files, of which grep would complain.
    machine.line("stop app").ok();
    let search =
        |folder: &str| Outcome::of(Command::new("grep").args(["-r", "plumage", folder]), b"");
    assert_eq!(search(&machine.path("home/enclaves")).status, 1);
    machine.file("home/enclaves/control", "plumage");
    assert_eq!(search(&machine.path("home/enclaves")).status, 0);
}
