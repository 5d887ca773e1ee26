//! A failure to store is never hidden.

use donjon_test_needs::needs;
use donjon_tests::{SmallDisk, eventually};
use serde_json::{Value, json};

use crate::rig::App;

const CAUSE: &str = "No space left";

/// The disk is dropped first, so that the folder under it can be removed.
struct OnSmallDisk {
    disk: SmallDisk,
    app: App,
}

impl OnSmallDisk {
    fn start() -> Self {
        let app = App::of("beam", "");
        let this = Self { disk: SmallDisk::mount(app.sealed(), "32m"), app };
        this.app.start();
        this.app.file("rows.erl", include_str!("code/rows.erl"));
        this.app.line("deploy app rows.erl").ok();
        this
    }

    fn failure(&self) -> Value {
        self.app.line("status app --json").json()["storage_failure"].clone()
    }
}

#[needs(root)]
#[test]
fn transactions_on_a_full_disk_show_in_the_log_in_the_status_and_at_the_stop() {
    let host = OnSmallDisk::start();
    let app = &host.app;
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    assert_eq!(app.call("rows:add", json!([3])).json(), 3);
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    let status = app.line("status app --json").json();
    assert_eq!(
        (&status["name"], &status["state"], status.get("storage_failure")),
        (&json!("app"), &json!("running"), Some(&Value::Null))
    );

    host.disk.fill();
    // Mnesia may give up on the way.
    app.call("rows:add", json!([200]));
    let says = |line: &str| app.line(line).stdout.contains(CAUSE).then_some(());
    for line in ["status app", "status app --json", "logs app"] {
        eventually(line, || says(line));
    }
    app.line("stop app").fails(1, CAUSE);
    assert_eq!(app.line("status app").ok(), "app is stopped");

    host.disk.free();
    app.start();
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    assert!(app.call("rows:count", json!([])).json().as_u64().unwrap() >= 3);
    app.line("stop app").ok();
}

#[needs(root)]
#[test]
fn later_writes_fail_until_there_is_room() {
    let host = OnSmallDisk::start();
    let write = || host.app.call("rows:write", json!([200_000])).json();
    host.disk.fill();
    assert_eq!(eventually("a write fails", || Some(write()).filter(|it| *it != true)), "enospc");
    assert!(host.failure().as_str().unwrap().contains(CAUSE));

    host.disk.free();
    eventually("a write succeeds", || (write() == true).then_some(()));
    eventually("all is stored", || host.failure().is_null().then_some(()));
    let size = host.app.call("filelib:file_size", json!(["note"])).json();
    host.app.stop_and_start();
    assert_eq!(host.app.call("filelib:file_size", json!(["note"])).json(), size);
}
