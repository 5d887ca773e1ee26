//! Measures each speed target beside its peer: `donjon-bench [--quick] [GROUP…]`.
//!
//! It runs the command that the end-to-end tests run, and takes the same environment variables.
//! A missed target is printed, and is no failure: a busy machine misses any.

mod figure;
mod groups;
mod node;
mod rig;

use std::process::ExitCode;

use groups::GROUPS;
use rig::Rig;

fn main() -> ExitCode {
    let (flags, chosen): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it == "--quick");
    let names = GROUPS.map(|(name, _)| name);
    if !chosen.iter().all(|it| names.contains(&it.as_str())) {
        eprintln!("usage: donjon-bench [--quick] [GROUP…]\ngroups: {}", names.join(" "));
        return ExitCode::from(2);
    }
    let quick = !flags.is_empty();
    println!("Each figure is a median ± half the interquartile range, of rounds taken in turns.");
    if quick {
        println!("--quick only shows that the benchmarks run: its figures mean nothing.");
    }
    for (name, run) in GROUPS {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            run(&Rig::new(donjon_tests::platform(), quick));
        }
    }
    ExitCode::SUCCESS
}
