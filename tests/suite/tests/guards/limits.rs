//! A workload is stopped at its memory and time limits, and the message names the limit.

use donjon_tests::{Machine, Platform, platform};

const MEMORY: &str = "memory limit of 256M";

fn machine() -> Machine {
    let machine = Machine::default();
    machine.file("greedy.erl", include_str!("greedy.erl"));
    machine
}

/// An SGX enclave has a fixed size, which is the limit rounded up with room for the runtime.
fn too_much() -> &'static str {
    if platform() == Platform::Hardware { "4096" } else { "1024" }
}

#[test]
fn a_run_is_stopped_at_each_limit() {
    let machine = machine();
    let run =
        |limit: [&str; 2], task| machine.donjon(&["run", limit[0], limit[1], "greedy.erl", task]);
    assert_eq!(run(["--memory", "256M"], "32").ok(), "32");
    run(["--memory", "256M"], too_much()).fails(1, MEMORY).fails(1, "--memory");
    assert_eq!(run(["--timeout", "600s"], "1").ok(), "1");
    run(["--timeout", "1s"], "spin").fails(1, "time limit of 1s").fails(1, "--timeout");
}

#[test]
fn a_named_enclave_is_stopped_at_its_memory_limit_and_comes_back() {
    let machine = machine();
    machine.donjon(&["start", "beam", "--name", "small", "--memory", "256M"]).ok();
    machine.donjon(&["deploy", "small", "greedy.erl"]).ok();
    let hold = |megabytes| machine.donjon(&["call", "small", "greedy:hold", megabytes]);
    assert_eq!(hold("32").ok(), "32");
    hold(too_much()).fails(1, MEMORY);
    assert_eq!(hold("32").ok(), "32");
}

#[test]
fn a_call_is_stopped_at_the_time_limit_and_the_enclave_lives_on() {
    let machine = machine();
    machine.donjon(&["start", "beam", "--name", "brief", "--timeout", "2s"]).ok();
    machine.donjon(&["deploy", "brief", "greedy.erl"]).ok();
    let pid = machine.pid("brief");
    machine.donjon(&["call", "brief", "greedy:spin"]).fails(1, "time limit of 2s");
    assert_eq!(machine.donjon(&["call", "brief", "greedy:hold", "1"]).ok(), "1");
    assert_eq!(machine.pid("brief"), pid);
}
