//! Logs are sealed, can be followed, and keep the last crash dump.

use std::fs::{self, File};
use std::process::Stdio;

use donjon_tests::{Platform, Process, eventually, platform};
use serde_json::json;

use crate::app::App;

fn wait_for_log(app: &App, text: &str) -> String {
    eventually(text, || Some(app.order("logs", &[]).ok()).filter(|log| log.contains(text)))
}

#[test]
fn logs_are_sealed() {
    let app = App::with_probe(&[]);
    app.call("probe:print", json!(["a private line"])).ok();
    app.stop();
    assert!(!app.snapshot().shows("a private line"));
    let hosts_log = fs::read_to_string(app.home().join("enclaves/app/launcher.log")).unwrap();
    assert!(!hosts_log.contains("a private line"));
    app.start(&[]).ok();
    assert!(app.order("logs", &[]).ok().contains("a private line"));

    let to_full_disk =
        app.command(&["logs", "app"]).stdout(File::create("/dev/full").unwrap()).output();
    assert_eq!(to_full_disk.unwrap().status.code(), Some(1));
}

#[test]
fn follow_goes_on_across_a_crash_and_the_dump_is_kept() {
    let app = App::with_probe(&[]);
    app.order("logs", &["--crash"]).fails(1, "no crash dump");
    let output = app.path("followed");
    let followed = |text: &str| {
        eventually(text, || fs::read_to_string(&output).ok().filter(|it| it.contains(text)))
    };
    app.call("probe:print", json!(["backlog"])).ok();
    wait_for_log(&app, "backlog");
    let mut follow = app.command(&["logs", "app", "--follow"]);
    follow.stdout(File::create(&output).unwrap()).stderr(Stdio::null());
    let _follower = Process::spawn(&mut follow);
    followed("backlog");
    app.call("probe:print", json!(["live"])).ok();
    followed("live");

    for (restarts, slogan) in [(1, "first mishap"), (2, "second mishap")] {
        let pid = app.workload_pid("app");
        app.call("probe:crash", json!([slogan])).fails(1, "exited with status 1");
        eventually("it is started again", || match platform() {
            // The host sees no process inside a VM.
            Platform::Vm => {
                (app.line("status app --json").json()["restarts"] == restarts).then_some(())
            }
            _ => (app.workload_pid("app") != pid).then_some(()),
        });
        let dump = app.order("logs", &["--crash"]).ok();
        assert!(dump.starts_with("=erl_crash_dump") && dump.contains(&format!("Slogan: {slogan}")));
    }
    assert!(!app.snapshot().shows("mishap"));
    app.call("probe:print", json!(["afterwards"])).ok();
    let all = followed("afterwards");
    assert_eq!((all.matches("backlog").count(), all.matches("live").count()), (1, 1), "{all}");
}
