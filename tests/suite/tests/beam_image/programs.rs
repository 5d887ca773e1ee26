//! `donjon run` of a module or an escript.

use std::fs::File;

use donjon_tests::{Machine, Outcome};

use crate::otp::Otp;

pub const TOOL: &str = include_str!("erlang/tool.erl");

on_both_otps!(
    a_source_file_runs_as_an_editor_saved_it,
    a_beam_gets_its_arguments_and_gives_its_status,
    standard_input_passes_through_unchanged,
    escripts_run_from_source_and_from_an_archive,
    no_scheduler_misses_a_timer_or_a_wake_up,
);

fn with_compiled_tool(otp: &Otp) -> Machine {
    let machine = Machine::default();
    otp.tool(&machine, "erlc", &[&machine.file("tool.erl", TOOL)]);
    machine
}

fn a_source_file_runs_as_an_editor_saved_it(otp: &Otp) {
    let machine = Machine::default();
    let saved = |lines: &[&str]| format!("\u{feff}{}\r\n", lines.join("\r\n"));
    machine.file("inner.hrl", saved(&[r#"-define(WHOM, "world")."#]));
    machine.file("outer.hrl", saved(&[r#"-include("inner.hrl")."#]));
    let source = saved(&[
        "-module(hello).",
        "-export([main/1]).",
        r#"-include("outer.hrl")."#,
        r#"-include_lib("kernel/include/file.hrl")."#,
        r#"main([]) -> #file_info{} = #file_info{}, io:format("hello, ~s~n", [?WHOM])."#,
    ]);
    assert_eq!(otp.run(&machine, &[&machine.file("hello.erl", source)]).ok(), "hello, world");
}

fn a_beam_gets_its_arguments_and_gives_its_status(otp: &Otp) {
    let machine = with_compiled_tool(otp);
    let runtime = otp.run(&machine, &["tool.beam", "runtime"]).ok();
    assert_eq!(runtime, format!("{} jit", otp.major()));

    // Neither Donjon nor the emulator may take any of these for its own.
    let arguments = ["two words", "", "naïve ☃", "--json", "--help", "-extra", "+S", "--", "-s"];
    let code_points = arguments.map(|it| it.chars().map(u32::from).collect::<Vec<_>>());
    let seen = otp.run(&machine, &[&["tool.beam", "arguments"][..], &arguments].concat());
    assert_eq!(seen.json(), serde_json::json!(code_points));

    for status in [0, 42, 255] {
        let ended = otp.run(&machine, &["tool.beam", "exit", &status.to_string()]);
        assert_eq!(ended.fails(status, "to errors\n").stdout, "to output\n");
    }
    otp.run(&machine, &["tool.beam", "raise"]).fails(1, "out_of_cheese");

    machine.file("note.txt", "a note");
    let given = |options: &[&str]| {
        let arguments = [options, &["--file", "note.txt", "tool.beam", "given", "HUE", "note.txt"]];
        Outcome::of(otp.run_command(&machine, &arguments.concat()).env("HUE", "red"), b"").ok()
    };
    assert_eq!(given(&[]), "unset a note");
    assert_eq!(given(&["--env", "HUE"]), "red a note");
}

fn standard_input_passes_through_unchanged(otp: &Otp) {
    let machine = with_compiled_tool(otp);
    let noise = (0..8u32 << 20).map(|n| (n.wrapping_mul(2_654_435_761) >> 19) as u8);
    let large: Vec<u8> = b"\r\n\0\x03\x04\x07\x1a\xff".iter().copied().chain(noise).collect();
    for input in [&[][..], &large] {
        let mut copy = otp.run_command(&machine, &["tool.beam", "copy"]);
        let copied =
            copy.stdin(File::open(machine.file("input", input)).unwrap()).output().unwrap();
        assert!(copied.status.success(), "{}", String::from_utf8_lossy(&copied.stderr));
        assert!(copied.stdout == input, "{} bytes became {}", input.len(), copied.stdout.len());
    }
}

fn escripts_run_from_source_and_from_an_archive(otp: &Otp) {
    let machine = with_compiled_tool(otp);
    let script = r#"#!/usr/bin/env escript
%%! +S 3:3
main([Word]) ->
    Name = filename:basename(escript:script_name()),
    io:format("~s ~s ~b ~s", [Name, Word, erlang:system_info(schedulers), io:get_line("")]),
    halt(7).
"#;
    let mut run = otp.run_command(&machine, &[&machine.file("script", script), "word"]);
    assert_eq!(Outcome::of(&mut run, b"line\n").fails(7, "").stdout, "script word 3 line\n");

    let pack = r#"{ok, Code} = file:read_file("tool.beam"),
        Archive = {archive, [{"tool/ebin/tool.beam", Code}], []},
        ok = escript:create("packed", [shebang, {emu_args, "-escript main tool"}, Archive]),
        halt()."#;
    otp.tool(&machine, "erl", &["-noshell", "-eval", pack]);
    assert_eq!(otp.run(&machine, &["packed", "arguments", "a"]).ok(), "[[97]]");
}

fn no_scheduler_misses_a_timer_or_a_wake_up(otp: &Otp) {
    let machine = Machine::default();
    machine.file("timers.erl", include_str!("erlang/timers.erl"));
    // The limit only ends a run that has hung.
    let stress = |options: &[&str]| {
        otp.run(&machine, &[options, &["--timeout", "120s", "timers.erl"]].concat()).ok()
    };
    assert!(stress(&[]).ends_with(" schedulers"));
    assert_eq!(stress(&["--env", "ERL_FLAGS=+S 4:4"]), "4 schedulers");
}
