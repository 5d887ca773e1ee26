//! Mnesia's default folder is named after the node, and lies in the working directory. A change to
//! either would leave its rows behind without a word.

use std::fs;
use std::path::Path;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{DEBIAN_OTP, Outcome, checkout};
use serde_json::json;

use crate::host::{Host, NAME};

#[needs(process, root, releases)]
#[test]
fn rows_that_each_release_wrote_outlive_an_upgrade_and_two_deploys() {
    let releases = fs::read_dir(checkout().join("tests/formats/mnesia")).unwrap();
    let releases: Vec<_> = releases.map(|it| it.unwrap().path()).collect();
    assert!(releases.iter().any(|it| it.ends_with("0.1.0")));
    releases.iter().for_each(|kept| upgrade_and_deploy_twice(kept));
}

fn upgrade_and_deploy_twice(kept: &Path) {
    let host = Host::with("kiosk");
    let mut copy = Command::new("cp");
    copy.args(["-rT", "--no-preserve=mode"]).arg(kept).arg(host.machine.path(""));
    Outcome::of(&mut copy, b"").ok();

    host.machine.donjon(&["upgrade", NAME, "--runtime", &host.tarball]).ok();
    let mut rows = vec!["apples", "pears"];
    // The kept release runs only on the OTP that built it.
    let erts = fs::read_to_string(kept.join("erts")).unwrap();
    if fs::exists(format!("{DEBIAN_OTP}/erts-{}", erts.trim())).unwrap() {
        host.await_application("kiosk");
        assert_eq!(host.call("kiosk:rows", json!([])), json!(rows));
    }
    for row in ["plums", "quinces"] {
        host.deploy(&[]);
        assert_eq!(host.call("kiosk:rows", json!([])), json!(rows));
        host.call("kiosk:add", json!([row]));
        rows.push(row);
    }
    host.stop_and_start();
    host.await_application("kiosk");
    assert_eq!(host.call("kiosk:rows", json!([])), json!(rows));
}
