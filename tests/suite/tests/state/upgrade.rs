//! State follows its owner to other limits, runtimes, bundles and hosts, and does not go back.

use std::net::TcpStream;

use donjon_test_needs::needs;
use donjon_tests::{Daemon, free_port, newest_otp};
use serde_json::json;

use crate::app::{App, PROBE};

/// An owner, and a host that runs the owner's `first.bundle` with a note in it.
fn hosted() -> (App, App, Daemon) {
    let (owner, host) = (App::default(), App::default());
    owner.donjon(&["pack", "beam", "--name", "app", "--out", "first.bundle"]).ok();
    let daemon = host.launch(&owner.path("first.bundle"));
    owner.connect(&host, &[]).ok();
    owner.deploy_probe();
    owner.write_note("kept");
    (owner, host, daemon)
}

#[test]
fn ports_and_memory_change_with_the_old_enclave_alive_or_dead() {
    let (app, port) = (App::with_probe(&[]), free_port());
    let can_listen = || {
        let listens = app.call("probe:can_listen", json!([port])).json() == true;
        json!(listens && TcpStream::connect(("127.0.0.1", port)).is_ok())
    };
    let memory = || app.session().attested().identity.limits.memory;
    let caller = app.caller("reader", &["call:probe:read"]);
    app.write_note("kept");
    assert_eq!((can_listen(), memory()), (json!(false), 1 << 30));

    app.start(&["--allow-listen", &port.to_string()]).fails(1, "donjon upgrade app");
    app.order("upgrade", &["--allow-listen", &port.to_string()]).ok();
    assert_eq!(can_listen(), true);

    app.kill_launcher_of(app.pid("app"));
    app.order("upgrade", &["--memory", "2G"]).ok();
    assert_eq!((can_listen(), memory()), (json!(true), 2 << 30));

    let upgraded = app.order("upgrade", &["--allow-listen", "none"]);
    assert!(upgraded.stderr.contains(&format!("takes away --allow-listen {port};")));
    upgraded.ok();
    app.kill();
    assert_eq!(can_listen(), false);
    assert_eq!(caller.read_note().json(), "kept", "a token outlives upgrades");
}

#[needs(newest_otp)]
#[test]
fn the_runtime_changes_with_the_old_enclave_dead() {
    let newest = newest_otp();
    let app = App::default();
    app.start(&[]).ok();
    app.order("deploy", &[&app.file("probe.erl", PROBE)]).ok();
    app.write_note("kept");
    let otp = || app.call("probe:otp", json!([])).json().as_u64().unwrap();
    let before = otp();

    app.kill_launcher_of(app.pid("app"));
    app.order("upgrade", &["--runtime", &app.path("nowhere")]).fails(1, "nowhere");
    app.order("upgrade", &["--runtime", &newest]).ok();
    assert!(otp() > before);
    assert_eq!(app.read_note().json(), "kept");
}

#[test]
fn a_host_launches_the_new_bundle_and_the_old_one_is_shut_out() {
    let (owner, host, daemon) = hosted();
    drop(daemon);
    let daemon = host.launch(&owner.path("first.bundle"));
    host.wait_for_state("running");
    owner.order("upgrade", &["--memory", "2G"]).fails(1, "--out");
    owner.order("upgrade", &["--memory", "2G", "--out", "second.bundle"]).ok();
    assert_eq!(owner.read_note().json(), "kept", "the old one serves until it is replaced");
    drop(daemon);
    let before = host.snapshot();

    let daemon = host.launch(&owner.path("second.bundle"));
    owner.read_note().fails(1, "donjon unlock app");
    owner.order("unlock", &[]).ok();
    assert_eq!(owner.read_note().json(), "kept");
    owner.write_note("newer");
    let caller = App::default();
    caller.connect(&host, &["--token", &owner.grant("reader", &["call:*"])]).ok();
    drop(daemon);
    let after = host.snapshot();

    let daemon = host.launch(&owner.path("first.bundle"));
    host.wait_for_state("locked");
    owner.order("unlock", &[]).fails(3, "refused");
    owner.order("unlock", &["--restore"]).fails(3, "refused");
    drop(daemon);
    assert!(host.snapshot() == after);

    // With its own old state it does run, but neither the owner nor a newer token accepts it.
    before.put_into(&host.sealed());
    let daemon = host.launch(&owner.path("first.bundle"));
    host.wait_for_state("running");
    owner.read_note().fails(3, "refused");
    caller.read_note().fails(3, "a bundle that was replaced");
    drop(daemon);

    after.put_into(&host.sealed());
    let _daemon = host.launch(&owner.path("second.bundle"));
    assert_eq!(caller.read_note().json(), "newer");
    assert!(!host.home().join("owner.pem").exists());
}

#[test]
fn a_copy_of_the_sealed_folder_moves_an_enclave_to_another_host() {
    let (owner, old_host, daemon) = hosted();
    let token = owner.grant("reader", &["call:*"]);
    drop(daemon);
    let (new_host, caller) = (App::default(), App::default());
    old_host.snapshot().put_into(&new_host.sealed());

    let _daemon = new_host.launch(&owner.path("first.bundle"));
    owner.connect(&new_host, &[]).ok();
    // Hardware seals to the processor, which both hosts share here.
    if donjon_tests::platform() != donjon_tests::Platform::Hardware {
        owner.read_note().fails(1, "sealing key has changed");
    }
    owner.order("unlock", &[]).ok();
    assert_eq!(owner.read_note().json(), "kept");
    owner.write_note("moved");
    new_host.kill();
    caller.connect(&new_host, &["--token", &token]).ok();
    assert_eq!(caller.read_note().json(), "moved");

    let _left_behind = old_host.launch(&owner.path("first.bundle"));
    owner.connect(&old_host, &[]).fails(3, "older copy");
}
