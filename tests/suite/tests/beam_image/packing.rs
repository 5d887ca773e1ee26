//! The options that shape a split bundle: `--with`, `--cpus`, and the pin of a release's run.

use std::process::Command;

use donjon_protocol::receipt::command_line_digest;
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, release};

/// The names in `/bin` of a bundle.
fn programs_in(machine: &Machine, bundle: &str) -> Vec<String> {
    let names = Outcome::of(Command::new("tar").args(["-tf", &machine.path(bundle)]), b"").ok();
    names.lines().filter_map(|name| Some(name.strip_prefix("root/bin/")?.into())).collect()
}

#[test]
fn with_and_cpus_are_refused_by_name_where_there_is_one_process() {
    let machine = Machine::default();
    for (launch, place) in [
        ("keys --platform process", "in a keys enclave"),
        ("tls --platform process", "in a tls enclave"),
        ("beam --platform sgx --simulate", "on sgx"),
    ] {
        for (option, value) in [("--with", "cat"), ("--cpus", "1")] {
            let packed = machine.line(&format!("pack {launch} --name a --out a {option} {value}"));
            packed.fails(2, &format!("{option} is not available {place}"));
        }
    }
}

#[test]
fn with_says_what_is_wrong_with_a_program() {
    let machine = Machine::default();
    machine.file("lonely", "#!/usr/bin/env no-such-interpreter\n");
    machine.file("elsewhere", "#!/opt/bin/bash\n");
    machine.file("text", "no program");
    machine.file("cat", "#!/bin/sh\n");
    for (programs, problem) in [
        ("no-such-program", "no such program on PATH"),
        ("./absent", "no such file"),
        ("./lonely", "a script for no-such-interpreter, which is missing"),
        ("./elsewhere", "begin it with `#!/usr/bin/env bash`"),
        ("./text", "not an ELF file"),
        ("./cat --with cat", "two programs that would have one name"),
    ] {
        let line = format!("pack lua --platform process --name a --out a --with {programs}");
        machine.line(&line).fails(1, problem);
    }
}

#[test]
fn added_programs_are_measured_and_stay_until_they_are_taken_away() {
    let machine = Machine::default();
    let measure = |bundle: &str| machine.donjon(&["measure", bundle]).ok();
    machine.file("greet", "#!/usr/bin/env bash\necho hello\n");
    machine.line("pack lua --platform process --name a --out plain").ok();
    assert_eq!(programs_in(&machine, "plain"), [""; 0]);

    machine.line("upgrade a --with ./greet --with tac --out more").ok();
    assert_eq!(programs_in(&machine, "more"), ["bash", "env", "greet", "sh", "tac"]);
    assert_ne!(measure("more"), measure("plain"));

    // Nothing is taken from the cache, so this also shows that packing gives the same bytes.
    std::fs::remove_dir_all(machine.home().join("cache")).unwrap();
    std::fs::remove_dir_all(machine.home().join("trees")).unwrap();
    machine.line("upgrade a --out kept").ok();
    assert_eq!(measure("kept"), measure("more"));
    let said = machine.line("upgrade a --with tac --out fewer").stderr;
    assert!(said.contains("takes away --with /") && said.contains("greet;"), "{said}");
    machine.line("upgrade a --with none --out cleared").ok();
    assert_eq!(measure("cleared"), measure("plain"));
}

#[test]
fn packing_an_enclave_that_has_run_drops_none_of_its_options() {
    let machine = Machine::default();
    machine.line("start lua --name a --memory 256M").ok();
    machine.line("stop a").ok();
    machine.line("pack lua --name a --out a").fails(1, "`donjon upgrade a --out FILE`");
    machine.line("pack lua --name a --out a --memory 256M").ok();
    machine.line("start lua --name a").ok();
}

#[needs(linux)]
#[test]
fn packing_an_enclave_that_has_run_keeps_its_lock_and_its_programs() {
    let machine = Machine::default();
    machine.line("start lua --name a --unlock owner --with tac").ok();
    machine.line("stop a").ok();
    machine.line("pack lua --name a --out a --with tac").fails(1, "would drop --unlock;");
    machine.line("pack lua --name a --out a --unlock owner").fails(1, "would drop --with;");
    machine.line("pack lua --name a --out a --unlock owner --with none").ok();
}

#[needs(linux)]
#[test]
fn starting_again_with_other_programs_is_refused() {
    let machine = Machine::default();
    machine.line("start lua --name a --with tac").ok();
    machine.line("stop a").ok();
    machine.line("start lua --name a --with cat").fails(1, "exists with other options");
    machine.line("start lua --name a --with tac").ok();
}

#[needs(linux, releases)]
#[test]
fn the_pin_of_a_run_covers_the_command_of_a_release_only() {
    let ledger = release("ledger-debian-bare");
    let machine = Machine::default();
    let pinned_arguments = |file: &str, arguments: &[&str]| {
        machine
            .donjon(&[&["run", "--pin", file, "--receipt", "receipt", file], arguments].concat())
            .ok();
        let words = arguments.iter().flat_map(|word| ["--arg", word]);
        let verify: Vec<_> = ["verify", "receipt", "--json"].into_iter().chain(words).collect();
        machine.donjon(&verify).json()["pinned_arguments"].clone()
    };
    let command = ["eval", "IO.puts(1)"];
    let digest = command_line_digest(&command.map(String::from));
    assert_eq!(pinned_arguments(&ledger, &command), digest.to_string());
    machine.donjon(&["verify", "receipt", "--code", &ledger]).fails(3, "with --arg");
    machine.line("verify receipt --arg start").fails(3, "arguments");

    machine.file("quiet.erl", "-module(quiet).\n-export([main/1]).\nmain(_) -> ok.\n");
    assert!(pinned_arguments("quiet.erl", &["input"]).is_null());
}
