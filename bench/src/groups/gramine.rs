//! The BEAM's figures under `gramine-direct`, and the system calls that SGX would make exits.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use donjon_tests::{Platform, signal};

use super::{Group, call, start, workloads};
use crate::figure::{Target, Unit};
use crate::rig::Rig;

pub const GROUP: Group = Group {
    name: "gramine",
    title: "Erlang under Gramine",
    about: "On SGX each system call to the host leaves the enclave, so `strace` counts them. \
            Gramine's own glibc calls Gramine directly. Any other call first traps into Gramine, \
            and `rt_sigreturn` is the way back: `strace` counts both. To keep the calls few, an \
            answer is encrypted and sent by the scheduler that made it, and audit entries are \
            sealed once a second.",
    measure,
};

const MOST_EXITS: Target = Target::AtMost(4.0);

fn measure(rig: &Rig) {
    let path = std::env::var_os("PATH").unwrap_or_default();
    if !std::env::split_paths(&path).any(|folder| folder.join("gramine-direct").exists()) {
        return println!("  not run, since gramine-direct is not on PATH");
    }
    let [gramine, process] = [Platform::Gramine, Platform::Process].map(|it| rig.on(it));
    workloads::measure(&gramine);
    start::measure(&gramine);
    call::measure(&gramine);
    for rig in [gramine.with_targets(), process] {
        match count_system_calls(&rig) {
            Ok(counts) => record_counts(&rig, counts),
            Err(why) => println!("  system calls are not counted: {why}"),
        }
    }
}

/// Tracing slows the enclave, which changes how often its threads spin and sleep.
fn count_system_calls(rig: &Rig) -> Result<Vec<(String, f64)>, String> {
    let mut inside = rig.enclave("traced", &[]);
    let calls = rig.amount(1000);
    inside.round_trip(calls);

    let processes: Vec<_> = rig.processes_of("traced").iter().map(u32::to_string).collect();
    let summary = rig.machine.path("summary");
    let mut strace = rig.program("strace");
    strace.args(["-f", "-c", "-U", "name,calls", "-o", &summary, "-p", &processes.join(",")]);
    let mut strace = strace.stderr(Stdio::piped()).spawn().map_err(|it| format!("strace: {it}"))?;
    let mut notices = BufReader::new(strace.stderr.take().unwrap()).lines().map_while(Result::ok);
    let first = notices.next().unwrap_or_default();
    let is_attached = first.contains(" attached");
    if is_attached {
        notices.by_ref().take(processes.len() - 1).for_each(drop);
        inside.round_trip(calls);
        signal(strace.id(), "INT");
    }
    notices.for_each(drop);
    strace.wait().unwrap();
    if !is_attached {
        return Err(format!("only root can trace an enclave ({first})"));
    }

    let summary = std::fs::read_to_string(summary).unwrap();
    let rows = summary.lines().filter_map(|line| {
        let (name, count) = line.trim().split_once(' ')?;
        Some((name.to_owned(), count.trim().parse::<f64>().ok()? / calls as f64))
    });
    Ok(rows.filter(|(name, _)| name != "total").collect())
}

fn record_counts(rig: &Rig, mut counts: Vec<(String, f64)>) {
    let (place, target) = match rig.platform {
        Platform::Process => (", on `process`", Target::None),
        _ => ("", MOST_EXITS),
    };
    rig.table(&format!("system calls for each warm call{place}"));
    counts.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total = counts.iter().map(|(_, count)| count).sum();
    let traps = counts.iter().find(|(name, _)| name == "rt_sigreturn");
    rig.record_alone("all", total, Unit::Count, target);
    if let Some((_, traps)) = traps {
        rig.record_alone("all but the traps", total - 2.0 * traps, Unit::Count, Target::None);
    }
    for (name, count) in counts.iter().filter(|(_, count)| *count >= 0.5) {
        rig.record_alone(name, *count, Unit::Count, Target::None);
    }
}
