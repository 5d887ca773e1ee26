//! The `donjon` module in Lua 5.4, LuaJIT and wrk, and the examples that use it.

mod examples;
mod moving;
mod rock;
mod wrap;

use std::path::Path;
use std::process::Command;

use donjon_tests::{Machine, Outcome, built, checkout, executable, platform};

const INTERPRETERS: [&str; 2] = ["lua5.4", "luajit"];

/// A machine whose folder holds the files of this one of the checkout.
fn machine_with(folder: &str) -> Machine {
    let machine = Machine::default();
    for file in std::fs::read_dir(checkout().join(folder)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), Path::new(&machine.path("")).join(file.file_name())).unwrap();
    }
    machine
}

fn with_fixtures() -> Machine {
    machine_with("tests/suite/tests/lua_client/lua")
}

/// A program that finds the module where the build leaves it.
fn program(machine: &Machine, name: &str) -> Command {
    let launch = platform().options().join(" ");
    let mut command = Command::new(name);
    command
        .current_dir(machine.path(""))
        .env("DONJON_HOME", machine.home())
        .env("DONJON_BIN", executable())
        .env("LUA_PATH", format!("./?.lua;./?/init.lua;{}/client/lua/?.lua", checkout().display()))
        .env("LUA_CPATH", built("?.so"))
        .env("LAUNCH", launch);
    command
}

fn run(machine: &Machine, name: &str, arguments: &[&str]) -> Outcome {
    Outcome::of(program(machine, name).args(arguments), b"")
}

/// Runs a chunk, which has the module as `donjon` and the options of this platform as `launch`.
fn lua(machine: &Machine, interpreter: &str, chunk: &str) -> Outcome {
    let prelude = r#"local donjon, launch = require("donjon"), {}
        for word in os.getenv("LAUNCH"):gmatch("%S+") do launch[#launch + 1] = word end "#;
    run(machine, interpreter, &["-e", &format!("{prelude}{chunk}")])
}

fn start(machine: &Machine, name: &str, deploy: &[&str]) {
    machine.donjon(&["start", "lua", "--name", name]).ok();
    machine.donjon(&[&["deploy", name], deploy].concat()).ok();
}
