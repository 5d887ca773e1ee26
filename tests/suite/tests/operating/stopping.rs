//! A workload gets its time to stop, and it is said when that has run out.

use donjon_tests::Machine;
use serde_json::json;

fn slow(options: &str) -> Machine {
    let machine = Machine::default();
    machine.line(&format!("start beam --name app {options}")).ok();
    machine.donjon(&["deploy", "app", &machine.file("slow.erl", include_str!("slow.erl"))]).ok();
    machine
}

#[test]
fn a_stop_that_takes_twelve_seconds_keeps_its_last_write() {
    let machine = slow("");
    machine.line("call app slow:begin_with 12").ok();
    machine.line("stop app").fails(0, "waiting for");
    machine.line("start beam --name app").ok();
    assert_eq!(machine.line(r#"call app file:read_file "last""#).json(), json!(["ok", "12"]));
}

#[test]
fn when_the_time_runs_out_the_command_fails_and_the_log_says_so() {
    const OVERRUN: &str = "did not end within 1s, and was killed; raise that with --stop-timeout";
    let machine = slow("--stop-timeout 1s");
    machine.line("upgrade app --stop-timeout 11m").fails(2, "10m at most");
    machine.line("deploy app --env A=1").ok();
    for line in ["restart app", "deploy app --unset A", "stop app"] {
        machine.line("call app slow:begin_with 1000").ok();
        machine.line(line).fails(1, OVERRUN);
    }
    assert_eq!(machine.line("logs app").ok().matches(OVERRUN).count(), 3);
}
