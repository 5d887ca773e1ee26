//! `logs`, `status` and `metrics`.

use std::io::{BufRead, BufReader};

use donjon_test_needs::needs;
use donjon_tests::{Machine, Process, SmallDisk, eventually, kill};

use crate::book::Guestbook;

const PRINTER: &str = r#"
local function say(text) io.write(text) io.flush() end
local function flood(first, count)
  for number = first, first + count - 1 do print(("%08d"):format(number) .. ("."):rep(1015)) end
  io.flush()
end
return { say = say, flood = flood }"#;

fn start_printer(machine: &Machine) {
    machine.line("start lua --name app").ok();
    machine.donjon(&["deploy", "app", &machine.file("printer.lua", PRINTER)]).ok();
}

fn printer() -> Machine {
    let machine = Machine::default();
    start_printer(&machine);
    machine
}

fn sealed_size(machine: &Machine) -> u64 {
    let files = std::fs::read_dir(machine.home().join("enclaves/app/sealed")).unwrap();
    files.map(|it| it.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn lines_are_chosen_by_their_time_and_their_number() {
    let machine = printer();
    for text in ["one\ntw", "o\n", "three\nfour"] {
        machine.donjon(&["call", "app", "say", &format!("{text:?}")]).ok();
    }
    let logs = |options: &str| machine.line(&format!("logs app {options}")).stdout;
    let tails = ["0", "1", "3", "99"].map(|lines| logs(&format!("--tail {lines}")));
    assert_eq!(tails, ["", "four", "two\nthree\nfour", "one\ntwo\nthree\nfour"]);
    let stamped = logs("--timestamps");
    let (times, lines): (Vec<_>, Vec<_>) =
        stamped.lines().map(|it| it.split_once(' ').unwrap()).unzip();
    assert!(lines == ["one", "two", "three", "four"] && times.is_sorted(), "{stamped}");
    assert_eq!(logs(&format!("--since {}", times[2])), "three\nfour");
    assert_eq!([logs("--since 1h"), logs("--since 2999-01-01T00:00:00Z")], [&tails[3], ""]);
    machine.line("logs app --since yesterday").fails(2, "such as 10m");
}

#[test]
fn the_log_keeps_its_last_64m_without_a_gap_and_is_read_while_stopped() {
    let machine = printer();
    (0..8)
        .for_each(|part| _ = machine.line(&format!("call app flood {} 10000", part * 10_000)).ok());
    machine.line("stop app").ok();
    assert!(sealed_size(&machine) < 76 << 20);
    let log = machine.line("logs app").ok();
    // The oldest line may have lost its start.
    let numbers =
        Vec::from_iter(log.lines().skip(1).map_while(|line| line[..8].parse::<usize>().ok()));
    assert!((60 << 10..70 << 10).contains(&numbers.len()), "{}", numbers.len());
    assert!(numbers.iter().copied().eq(80_000 - numbers.len()..80_000));
    assert_eq!(machine.line("logs app --tail 1").ok(), "donjon: the enclave was stopped");
    assert_eq!(machine.ps_entry("app")["state"], "stopped");
}

/// On this disk the log keeps 4M. Old parts are dropped whole, so it may take up to twice that.
#[needs(root)]
#[test]
fn the_log_keeps_to_its_bound_across_stops_and_starts() {
    const LINES: usize = 1500;
    let machine = Machine::default();
    let _disk = SmallDisk::mount(machine.home().join("enclaves/app/sealed"), "32m");
    start_printer(&machine);
    // Each boot prints less than the bound, and all together print 15M.
    for boot in 0..10 {
        machine.line(&format!("call app flood {} {LINES}", boot * LINES)).ok();
        machine.line("stop app").ok();
        assert!(sealed_size(&machine) < 10 << 20, "{} after {boot}", sealed_size(&machine));
        machine.line("start lua --name app").ok();
    }
    let log = machine.line("logs app").ok();
    // The oldest line may have lost its start.
    let printed = log.lines().skip(1).filter(|line| !line.starts_with("donjon: "));
    let numbers = Vec::from_iter(printed.map(|line| line[..8].parse::<usize>().unwrap()));
    assert!(numbers.len() > 2 * LINES, "{}", numbers.len());
    assert!(numbers.iter().copied().eq(10 * LINES - numbers.len()..10 * LINES));
}

#[test]
fn following_goes_on_across_a_kill_which_is_recorded() {
    let machine = printer();
    machine.line(r#"call app say "before\n""#).ok();
    let mut follower =
        Process::piped(machine.command(&["logs", "app", "-f"]).stderr(std::process::Stdio::null()));
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "before");
    kill(machine.pid("app"));
    machine.line(r#"call app say "after\n""#).ok();
    let seen = Vec::from_iter(lines.take(2));
    assert_eq!(seen, ["donjon: the enclave was killed, or its host went down", "after"]);
    assert_eq!(machine.line("status app --json").json()["restarts"], 1);
}

#[needs(releases)]
#[test]
fn status_tells_the_release_its_last_exit_and_what_it_takes() {
    let book = Guestbook::open("");
    book.line("call book erlang:halt 7");
    let status = eventually("it is back", || {
        Some(book.status())
            .filter(|it| it["restarts"] == 1 && it["state"] == "running" && it["uptime"].is_u64())
    });
    assert_eq!([&status["release"], &status["version"]], ["guestbook", "1.0.0"]);
    assert_eq!(status["last_exit"]["cause"], "the workload exited with status 7");
    assert_eq!(status["ports"][0], book.port.to_string());
    let [memory, cpu, disk] = ["memory", "cpu", "disk"].map(|it| status[it].as_f64().unwrap());
    assert!(memory > 1e6 && cpu > 0.1 && disk > 1e6, "{status}");
    assert!(book.log().contains("donjon: the workload exited with status 7"));

    // A stopped release is not booted for its log.
    book.line("stop book").ok();
    let boots = || book.log().matches("listens on port").count();
    assert_eq!([boots(), boots()], [2, 2]);
    assert_eq!([&book.status()["state"], &book.status()["version"]], ["stopped", "1.0.0"]);
}

#[test]
fn every_kind_has_metrics_and_can_be_restarted() {
    let machine = Machine::default();
    for kind in ["beam", "lua", "native", "keys", "tls"] {
        machine.line(&format!("start {kind} --name {kind}")).ok();
        machine.line(&format!("restart {kind}")).ok();
        let metrics = machine.line(&format!("metrics {kind}")).ok();
        for start in
            ["up{enclave=\"KIND\"} 1", "restarts_total{enclave=\"KIND\"} 0", "memory_bytes{"]
        {
            assert!(
                metrics.contains(&format!("donjon_enclave_{}", start.replace("KIND", kind))),
                "{metrics}"
            );
        }
    }
}
