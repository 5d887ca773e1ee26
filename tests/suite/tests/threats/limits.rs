//! A workload is stopped at its memory and time limits, and the message names the limit.

use std::fs;

use donjon_test_needs::needs;
use donjon_tests::{Machine, Platform, children_of, eventually, free_port, platform};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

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
    // The limit is long, since the calls that must succeed are held to it too, on a busy machine.
    machine.donjon(&["start", "beam", "--name", "brief", "--timeout", "10s"]).ok();
    machine.donjon(&["deploy", "brief", "greedy.erl"]).ok();
    let pid = machine.pid("brief");
    machine.donjon(&["call", "brief", "greedy:spin"]).fails(1, "time limit of 10s");
    assert_eq!(machine.line("call brief greedy:hold 1").ok(), "1");
    assert_eq!(machine.pid("brief"), pid);
}

/// How often the thread that watches an enclave's memory has gone to sleep, unless it has ended.
fn rounds_of_the_watcher(launcher: u32) -> Option<u64> {
    let threads = fs::read_dir(format!("/proc/{launcher}/task")).unwrap().flatten();
    let mut states = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
    let state = states.find(|state| state.starts_with("Name:\twatcher\n"))?;
    state.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:\t")?.parse().ok())
}

#[test]
fn a_launcher_that_runs_out_of_descriptors_keeps_its_enclave() {
    let (machine, address) = (Machine::default(), format!("127.0.0.1:{}", free_port()));
    machine.donjon(&["pack", "keys", "--name", "keys", "--out", "bundle"]).ok();
    let daemon = machine.daemon(&["launch", "bundle", "--listen", &address]);
    let (launcher, enclave) = (daemon.pid(), children_of(daemon.pid()));

    let none_to_spare = Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) };
    prlimit(Pid::from_raw(launcher as i32), Resource::Nofile, none_to_spare).unwrap();
    let before = eventually("the enclave is watched", || rounds_of_the_watcher(launcher));
    eventually("its memory has been checked again and again", || {
        assert_eq!(children_of(launcher), enclave, "{}", daemon.log());
        rounds_of_the_watcher(launcher).filter(|rounds| *rounds > before + 20)
    });
}

#[needs(process)]
#[test]
fn erlang_sizes_itself_by_the_limits() {
    let machine = machine();
    machine.line("start beam --name small --memory 256M --cpus 1").ok();
    let online = r#"{"$atom": "schedulers_online"}"#;
    assert_eq!(machine.donjon(&["call", "small", "erlang:system_info", online]).ok(), "1");
    machine.donjon(&["deploy", "small", "greedy.erl"]).ok();
    let sh =
        |line: &str| machine.donjon(&["call", "small", "greedy:sh", &format!("{line:?}")]).ok();
    assert!(sh("grep MemTotal /proc/meminfo").contains(" 262144 kB"));
    assert!(sh("df -k /tmp").contains(" 262144 "));
    let everything = sh("df -lk; echo status $?");
    assert!(everything.contains("status 0") && !everything.contains("/proc"), "{everything}");
}

#[needs(process)]
#[test]
fn a_program_that_the_workload_starts_counts_against_its_memory() {
    let machine = machine();
    machine.line("start beam --name small --memory 256M").ok();
    machine.donjon(&["deploy", "small", "greedy.erl"]).ok();
    let core = machine.pid("small");
    // `tail` keeps a line until its end.
    let hoard = r#""(head -c 400000000 /dev/zero; sleep 600) | tail""#;
    machine.donjon(&["call", "small", "greedy:sh", hoard]).fails(1, MEMORY);
    assert_eq!(machine.line("call small greedy:hold 1").ok(), "1");
    assert_eq!(machine.pid("small"), core);
}
