//! Data that does not go through the emulator's own file calls into the data folder.

use std::process::Command;

use donjon_tests::{DEBIAN_OTP, Outcome};
use serde_json::json;

use crate::app::App;

const SCRIBE: &str = r#"-module(scribe).
-export([write/0, write_raw/0]).
-on_load(load/0).
load() -> erlang:load_nif("./scribe", 0).
write() -> erlang:nif_error(not_loaded).
write_raw() -> erlang:nif_error(not_loaded).
"#;

fn with_scribe(options: &[&str]) -> App {
    let app = App::with_probe(options);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", &app.path("scribe.so")]);
    compiler.arg(format!("-I{DEBIAN_OTP}/usr/include"));
    Outcome::of(compiler.arg(app.file("scribe.c", include_str!("scribe.c"))), b"").ok();
    app.order("deploy", &["--file", "scribe.so", &app.file("scribe.erl", SCRIBE)]).ok();
    app
}

#[test]
fn what_a_nif_wrote_by_stream_or_mapping_survives_once_synced() {
    let app = with_scribe(&[]);
    assert_eq!(app.call("scribe:write", json!([])).json(), 0);
    app.kill();
    assert_eq!(app.call("probe:read", json!(["streamed"])).json(), "words");
    assert_eq!(app.call("probe:read", json!(["mapped"])).json(), "pages");
}

#[test]
fn raw_system_calls_and_mappings_outlive_the_workload_without_a_sync() {
    let app = with_scribe(&["--platform", "process"]);
    let check = || {
        assert_eq!(app.call("probe:read", json!(["raw/file"])).json(), "bytes");
        assert_eq!(app.call("probe:read", json!(["raw/mapped"])).json(), "pages");
    };
    assert_eq!(app.call("scribe:write_raw", json!([])).json(), 0);
    app.kill_workload();
    check();
    app.stop();
    app.start(&["--platform", "process"]).ok();
    check();
}

#[test]
fn a_place_that_would_not_be_sealed_cannot_be_written() {
    let app = App::with_probe(&[]);
    assert_eq!(app.call("probe:write", json!(["/data/kept", "x"])).json(), true);
    assert_ne!(app.call("probe:write", json!(["/lost", "x"])).json(), true);
    assert_eq!(app.call("file:make_dir", json!(["/var"])).json()[0], "error");
}

#[test]
fn filling_the_space_for_files_is_an_error_and_no_crash() {
    // Under Gramine files count as memory, and meet that limit instead.
    let app = App::with_probe(&["--platform", "process", "--memory", "200M"]);
    let fill =
        |number: u32| app.call("probe:fill", json!([format!("/tmp/{number}"), 20 << 20])).json();
    assert_eq!((0..20).map(fill).find(|result| *result != true).unwrap(), "enospc");
    // This module is loaded, and so compiled by the JIT, only now.
    assert_eq!(app.call("calendar:is_leap_year", json!([2028])).json(), true);
}
