//! However a file is written, it is kept.

use std::time::Duration;

use donjon_tests::eventually;
use serde_json::json;

use crate::rig::App;

const COMMON: &[&str] = &["write", "stream", "fdopen", "freopen", "stderr", "mapping", "renameat2"];

/// Each text has the length of the one before, and follows it within the same second if it can.
fn check(flags: &str, ways: &[&str]) {
    let app = App::native("ways", flags, "");
    let lost = |text: &str| {
        let differs = |way: &&&str| app.call("get", json!([way])).json() != text;
        Vec::from_iter(ways.iter().filter(differs).copied())
    };
    let put_after_the_call = |text: &str| {
        app.call("put_after_the_call", json!([format!("{text} {}", ways.join(" "))])).ok();
        let is_put = || app.line("logs app").ok().contains(&format!("has put {text}"));
        eventually("it has written", || is_put().then_some(()));
    };

    for text in ["at first", "returned"] {
        ways.iter().for_each(|way| _ = app.call("put", json!([way, text])).ok());
    }
    app.crash();
    assert_eq!(lost("returned"), [""; 0]);

    for way in ways {
        app.call("put", json!([way, "not this"])).ok();
        let died = app.call("put_sync_and_die", json!([way, "a synced"]));
        assert!(died.status != 0 && !died.stderr.contains("line "), "{died:?}");
        app.crash();
    }
    assert_eq!(lost("a synced"), [""; 0]);

    put_after_the_call("stopping");
    app.stop_and_start();
    assert_eq!(lost("stopping"), [""; 0]);

    // Only a crash shows whether a write that nobody syncs has been sealed, so there is nothing to
    // wait for. The pause is many times what sealing takes.
    put_after_the_call("unsynced");
    std::thread::sleep(Duration::from_secs(15));
    app.crash();
    assert_eq!(lost("unsynced"), [""; 0]);
}

#[test]
fn by_streams_mappings_and_renamings() {
    check("", COMMON);
}

#[test]
fn by_functions_that_write_within_the_c_library() {
    check("-DOBSCURE", &["aio", "dprintf"]);
}

#[test]
fn by_system_calls_through_the_c_library() {
    check("", &["raw-write", "raw-rename"]);
}

#[test]
fn by_a_vector_through_the_c_librarys_system_call() {
    let app = App::native("ways", "", "");
    for text in ["at first", "returned"] {
        app.call("put", json!(["raw-vector", text])).ok();
    }
    app.crash();
    assert_eq!(app.call("get", json!(["raw-vector"])).json(), "returned");
}

#[test]
fn by_a_mapping_whose_file_is_synced_through_a_reader() {
    let app = App::native("ways", "", "");
    let died = app.call("store_sync_for_reading_and_die", json!(["a synced"]));
    assert!(died.status != 0 && !died.stderr.contains("line "), "{died:?}");
    app.crash();
    assert_eq!(app.call("get", json!(["mapped"])).json(), "a synced");
}

#[test]
fn by_the_programs_own_system_calls() {
    check("-DRAW", &["raw-write", "raw-rename"]);
}

#[test]
fn long_paths_odd_names_modes_and_reused_names_come_back_exactly() {
    let app = App::native("ways", "", "");
    app.call("make_odd_things", json!([])).ok();
    let expected = "100640:far 100644:odd 100600:a 100400:b 100000: 100751: 40750: 100444:d \
                    40000: 100644:1234500 40755:";
    for _ in 0..2 {
        assert_eq!(app.call("describe_odd_things", json!([])).json(), expected);
        app.crash();
    }
}

#[test]
fn a_small_change_to_a_large_file_seals_little() {
    let app = App::native("ways", "", "");
    app.call("fill", json!(["large", 16, b'a'])).ok();
    let before = app.disk_use();
    for _ in 0..3 {
        app.call("nudge", json!(["large"])).ok();
        app.call("put", json!(["write", "one more"])).ok();
        assert!(app.disk_use() < before + (8 << 20), "{} after {before}", app.disk_use());
    }
    app.crash();
    assert_eq!(app.call("length", json!(["large"])).json(), (16 << 20) + 15);
    assert!(app.call("get", json!(["large"])).ok().starts_with("\"daaa"));
}

#[test]
fn writes_cuts_and_mappings_agree_with_a_model() {
    let app = App::native("mixture", "", "");
    (1..=4).for_each(|seed| _ = app.call("mix", json!([seed, 1])).ok());
    app.crash();
    (1..=4).for_each(|seed| _ = app.call("mix", json!([seed, 0])).ok());
}
