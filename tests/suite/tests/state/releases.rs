//! A release's tables survive, and a bad release never locks its owner out.

use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Outcome, eventually, release};
use serde_json::json;

use crate::app::App;

/// The enclave runs the shop, with the greeting `first`.
fn shop() -> (App, String) {
    let (app, shop) = (App::default(), release("shop-debian-bare"));
    app.start(&[]).ok();
    app.order("deploy", &[&shop, "--env", "SHOP_GREETING=first"]).ok();
    app.call("shop:put", json!(["apples", 3])).ok();
    (app, shop)
}

#[track_caller]
fn assert_runs(app: &App, greeting: &str) {
    assert_eq!(app.call("shop:config", json!([])).json()["greeting"], greeting);
    assert_eq!(app.call("shop:get", json!(["apples"])).json(), 3);
}

#[needs(releases)]
#[test]
fn mnesia_and_dets_survive_kills_and_a_stop() {
    let (app, _) = shop();
    for round in 0..3 {
        app.call("shop:put", json!([round, "in mnesia"])).ok();
        app.call("shop:dets_put", json!([round, "in dets"])).ok();
        if round == 1 {
            app.stop();
            app.start(&[]).ok();
        } else {
            app.kill();
        }
        for key in 0..=round {
            assert_eq!(app.call("shop:get", json!([key])).json(), "in mnesia");
            assert_eq!(app.call("shop:dets_get", json!([key])).json(), "in dets");
        }
    }
    assert_runs(&app, "first");
}

#[needs(releases)]
#[test]
fn a_release_that_fails_to_boot_gives_way_to_the_one_before() {
    let (app, shop) = shop();
    app.order("deploy", &[&shop, "--env", "SHOP_GREETING=second", "--env", "SHOP_BREAK=1"])
        .fails(1, "did not boot")
        .fails(1, "shop_break_is_set");
    assert_runs(&app, "first");
    app.kill();
    assert_runs(&app, "first");
    app.order("deploy", &[&shop, "--env", "SHOP_GREETING=third"]).ok();
    assert_runs(&app, "third");
}

#[needs(releases)]
#[test]
fn a_release_that_crashes_at_every_boot_can_be_replaced() {
    let (app, shop) = shop();
    app.order("deploy", &["--env", "SHOP_BREAK_IF=poison"]).ok();
    app.call("file:write_file", json!(["poison", ""])).ok();
    app.order("restart", &[]).fails(1, "shop_break_is_set");
    eventually("it has crashed again and again", || {
        let log = std::fs::read_to_string(app.home().join("enclaves/app/launcher.log")).unwrap();
        // Where the core outlives its workload, the sealed log has the count.
        let exits = app.order("logs", &[]).stdout.matches("the workload exited").count();
        (log.matches("starting it again").count() + exits >= 3).then_some(())
    });
    eventually("ps says so", || (app.ps_entry("app")["state"] == "crash-looping").then_some(()));
    app.order("upgrade", &["--memory", "2G"]).fails(1, "does not boot");
    app.order("deploy", &[&shop, "--env", "SHOP_GREETING=mended", "--unset", "SHOP_BREAK_IF"]).ok();
    assert_runs(&app, "mended");
}

#[needs(releases)]
#[test]
fn overlays_in_folders_are_read_only_and_the_files_beside_them_are_sealed() {
    let (app, shop) = (App::default(), release("shop-debian-bare"));
    let script = "mkdir -p tree/etc/inner; cd tree; tar xzf \"$0\"
        printf outer >etc/a.conf; printf inner >etc/inner/b.conf; tar czf ../overlaid.tar.gz *";
    let mut shell = Command::new("sh");
    Outcome::of(shell.args(["-ec", script, &shop]).current_dir(app.path("")), b"").ok();
    app.start(&[]).ok();
    app.order("deploy", &["overlaid.tar.gz", "--env", "SHOP_GREETING=first"]).ok();
    app.deploy_probe();
    assert_eq!(app.call("probe:write", json!(["etc/inner/own", "kept"])).json(), true);
    assert_ne!(app.call("probe:write", json!(["etc/a.conf", "changed"])).json(), true);

    app.kill();
    for (file, text) in [("a.conf", "outer"), ("inner/b.conf", "inner"), ("inner/own", "kept")] {
        assert_eq!(app.call("probe:read", json!([format!("etc/{file}")])).json(), text);
    }
}
