//! A crash leaves files as they were at some moment, however busy their writers are.

use std::time::Duration;

use donjon_tests::{eventually, platform};
use serde_json::json;

use crate::rig::App;

fn busy(overwriters: u32) -> App {
    let app = App::native("busy", "", "");
    app.call("start", json!([overwriters])).ok();
    eventually("it is busy", || app.line("logs app").ok().contains("is busy").then_some(()));
    app
}

fn number_in(app: &App, name: &str) -> u64 {
    app.call("number_in", json!([name])).json().as_u64().unwrap()
}

#[test]
fn a_file_that_is_replaced_or_overwritten_without_pause_is_sealed_whole() {
    for overwriters in [0, 1] {
        let app = busy(overwriters);
        app.call("nothing", json!([])).ok();
        // The background gets its turn too, with its patrol.
        std::thread::sleep(Duration::from_millis(1200));
        app.crash();
        assert!(number_in(&app, "first") >= 2);
    }
}

#[test]
fn busy_files_do_not_starve_the_sync_of_another() {
    let app = busy(2);
    let died = app.call("sync_another_and_die", json!([]));
    assert!(died.status != 0 && !died.stderr.contains("line "), "{died:?}");
    app.crash();
    assert_eq!(number_in(&app, "quiet"), 7);
    assert!(number_in(&app, "first") >= 2 && number_in(&app, "second") >= 2);
}

#[test]
fn a_call_beside_busy_files_is_sealed_or_says_why_not() {
    let app = busy(2);
    let called = || app.call("nothing", json!([]));
    if !platform().is_sgx() {
        called().ok();
    } else {
        let failed = eventually("a call fails", || Some(called()).filter(|it| it.status != 0));
        failed.fails(1, "keep changing");
        for line in ["logs app", "status app"] {
            eventually(line, || app.line(line).stdout.contains("keep changing").then_some(()));
        }
        app.call("pause", json!([])).ok();
    }
    assert!(app.line("status app --json").json()["storage_failure"].is_null());
    app.crash();
    assert!(number_in(&app, "first") >= 2 && number_in(&app, "second") >= 2);
}
