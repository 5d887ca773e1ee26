//! The owner's machine takes no state, and no change, that it could not check later.

use donjon_tests::free_port;
use serde_json::json;

use crate::app::{App, call};

#[test]
fn a_new_enclave_does_not_take_the_state_of_a_removed_one() {
    let app = App::with_probe(&[]);
    app.write_note("old");
    app.stop();
    let old = app.snapshot();
    app.order("rm", &[]).ok();

    old.put_into(&app.sealed());
    app.start(&[]).fails(3, "this one is new");
    app.read_note().fails(3, "this one is new");
    app.order("unlock", &["--restore"]).ok();
    assert_eq!(app.read_note().json(), "old");
}

#[test]
fn a_change_is_not_confirmed_while_the_host_withholds_a_new_mark() {
    let app = App::with_probe(&[]);
    let refusal = app.refuse_writes("app");
    app.kill();

    let (enclave, mut session) = (app.enclave(), app.session());
    let error = enclave.confirm(&mut session, false).unwrap_err();
    assert!(error.to_string().contains("could undo this change unnoticed"), "{error}");
    drop(refusal);
    enclave.confirm(&mut session, false).unwrap();
}

#[test]
fn a_move_without_the_sealed_folder_leaves_the_enclave_where_it_was() {
    let (app, host) = (App::with_probe(&[]), App::default());
    app.write_note("here");
    let (users, address) = (host.file("users", app.whoami()), format!("127.0.0.1:{}", free_port()));
    let _server = host.daemon(&["serve", "--listen", &address, "--users", &users]);

    let moving = ["--on", &address, "--trust-simulated", &host.host_key()];
    app.order("upgrade", &moving).fails(3, "stays as it was");
    assert_eq!(app.read_note().json(), "here");

    app.stop();
    let owner = app.whoami().replace("ed25519:", "");
    app.snapshot().put_into(&host.home().join(format!("users/{owner}/enclaves/app/sealed")));
    app.order("upgrade", &moving).ok();
    assert_eq!(app.read_note().json(), "here");
    assert_eq!(app.ps_entry("app")["host"], address);
}

#[test]
fn a_narrower_grant_to_the_same_key_ends_its_sessions() {
    let (app, holder) = (App::with_probe(&[]), App::default());
    let token = app.grant(&holder.whoami(), &["call:probe:echo", "logs:*"]);
    holder.connect(&app, &["--token", &token]).ok();
    let mut session = holder.session();
    assert_eq!(call(&mut session, "probe:echo", json!([1])).unwrap(), 1);

    app.grant(&holder.whoami(), &["call:probe:echo"]);
    call(&mut session, "probe:echo", json!([1])).unwrap_err();
    assert_eq!(holder.call("probe:echo", json!([1])).json(), 1);
    holder.order("logs", &[]).fails(3, "no grant covers");
}
