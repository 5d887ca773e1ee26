//! A failure to store is never hidden.

use std::fs;
use std::process::Command;

use donjon_tests::{Outcome, eventually, skip};
use serde_json::{Value, json};

use crate::rig::App;

const CAUSE: &str = "No space left";

struct OnSmallDisk {
    app: App,
}

impl OnSmallDisk {
    fn start() -> Option<Self> {
        let app = App::of("beam", "");
        fs::create_dir_all(app.sealed()).unwrap();
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=32m", "tmpfs"]).arg(app.sealed());
        if Outcome::of(&mut mount, b"").status != 0 {
            skip("mounting needs root");
            return None;
        }
        let this = Self { app };
        this.app.start();
        this.app.file("rows.erl", include_str!("code/rows.erl"));
        this.app.line("deploy app rows.erl").ok();
        Some(this)
    }

    fn fill(&self) {
        fs::write(self.app.sealed().join("BALLAST"), vec![1; 33 << 20]).unwrap_err();
    }

    fn make_room(&self) {
        fs::remove_file(self.app.sealed().join("BALLAST")).unwrap();
    }

    fn failure(&self) -> Value {
        self.app.line("status app --json").json()["storage_failure"].clone()
    }
}

impl Drop for OnSmallDisk {
    fn drop(&mut self) {
        self.app.line("stop app");
        let _ = Command::new("umount").arg("--lazy").arg(self.app.sealed()).status();
    }
}

#[test]
fn transactions_on_a_full_disk_show_in_the_log_in_the_status_and_at_the_stop() {
    let Some(host) = OnSmallDisk::start() else { return };
    let app = &host.app;
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    assert_eq!(app.call("rows:add", json!([3])).json(), 3);
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    let status = json!({ "name": "app", "state": "running", "storage_failure": null });
    assert_eq!(app.line("status app --json").json(), status);

    host.fill();
    // Mnesia may give up on the way.
    app.call("rows:add", json!([200]));
    let says = |line: &str| app.line(line).stdout.contains(CAUSE).then_some(());
    for line in ["status app", "status app --json", "logs app"] {
        eventually(line, || says(line));
    }
    app.line("stop app").fails(1, CAUSE);
    assert_eq!(app.line("status app").ok(), "app is stopped");

    host.make_room();
    app.start();
    assert_eq!(app.call("rows:open", json!([])).json(), true);
    assert!(app.call("rows:count", json!([])).json().as_u64().unwrap() >= 3);
    app.line("stop app").ok();
}

#[test]
fn later_writes_fail_until_there_is_room() {
    let Some(host) = OnSmallDisk::start() else { return };
    let write = || host.app.call("rows:write", json!([200_000])).json();
    host.fill();
    assert_eq!(eventually("a write fails", || Some(write()).filter(|it| *it != true)), "enospc");
    assert!(host.failure().as_str().unwrap().contains(CAUSE));

    host.make_room();
    eventually("a write succeeds", || (write() == true).then_some(()));
    eventually("all is stored", || host.failure().is_null().then_some(()));
    let size = host.app.call("filelib:file_size", json!(["note"])).json();
    host.app.stop_and_start();
    assert_eq!(host.app.call("filelib:file_size", json!(["note"])).json(), size);
}
