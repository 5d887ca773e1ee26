//! The lua image, with Debian's `lua5.4` as its peer.

mod calls;
mod files;
mod globals;
mod hostile;
mod modules;
mod programs;
mod receipts;
mod remote;
mod sandbox;

use std::process::Command;

use donjon_tests::{Machine, Outcome};

/// Writes files, in folders if need be.
fn machine_with(files: &[(&str, &str)]) -> Machine {
    let machine = Machine::default();
    write(&machine, files);
    machine
}

fn write(machine: &Machine, files: &[(&str, &str)]) {
    for (name, text) in files {
        std::fs::create_dir_all(std::path::Path::new(&machine.path(name)).parent().unwrap())
            .unwrap();
        machine.file(name, text);
    }
}

fn stock(machine: &Machine, arguments: &[&str], input: &[u8]) -> Outcome {
    Outcome::of(Command::new("lua5.4").args(arguments).current_dir(machine.path("")), input)
}

/// A machine whose enclave `app` has `script` deployed.
fn serving(script: &str, options: &str) -> Machine {
    let machine = machine_with(&[("app.lua", script)]);
    machine.line(format!("start lua --name app {options}").trim_end()).ok();
    machine.line("deploy app app.lua").ok();
    machine
}

fn restart(machine: &Machine) {
    machine.line("stop app").ok();
    machine.line("start lua --name app").ok();
}

/// A script with which a test runs Lua code in a named enclave.
const EVALUATOR: &str = "return { eval = function(code) return assert(load(code, '=eval'))() end }";

fn eval(machine: &Machine, code: &str) -> Outcome {
    machine.donjon(&["call", "app", "eval", &serde_json::Value::from(code).to_string()])
}
