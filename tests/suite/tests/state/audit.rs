//! The audit log: what it shows, who can check it, and what a kill leaves of it.

use donjon_protocol::audit::Batch;
use donjon_session::document::{Document, DocumentBody};
use donjon_tests::Machine;
use serde_json::{Value, json};

use crate::app::App;

/// How often the log has an event: its caller, outcome, operation and target.
fn count(entries: &Value, event: [&str; 4]) -> u64 {
    let fields = ["caller", "outcome", "operation", "target"];
    let entries = entries.as_array().unwrap().iter();
    let alike = entries.filter(|entry| fields.map(|it| entry[it].as_str().unwrap()) == event);
    alike.map(|entry| entry["count"].as_u64().unwrap()).sum()
}

#[test]
fn use_and_refusal_are_checked_from_another_machine_and_offline() {
    let app = App::with_probe(&[]);
    let (web, auditor) =
        (app.caller("web", &["call:probe:echo"]), app.caller("auditor", &["audit:*"]));
    (0..3).for_each(|_| drop(web.call("probe:echo", json!(["an argument"])).ok()));
    web.read_note().fails(3, "no grant covers");
    web.order("revoke", &["auditor"]).fails(3, "only the owner");
    let key = web.enclave().key().public_key().to_string();
    app.order("revoke", &["web"]).ok();
    web.read_note().fails(3, "revoked");

    let saved = auditor.path("audit.json");
    let entries = auditor.order("audit", &["--json", "--out", &saved]).json();
    for (event, times) in [
        (["(owner)", "allowed", "deploy", ""], 1),
        (["(owner)", "allowed", "grant", "web"], 1),
        (["web", "allowed", "call", "probe:echo"], 3),
        (["web", "refused", "call", "probe:read"], 1),
        (["web", "refused", "revoke", "auditor"], 1),
        (["(owner)", "allowed", "revoke", "web"], 1),
        (["(unknown)", "refused", "connect", &key], 1),
        (["auditor", "allowed", "audit", ""], 1),
    ] {
        assert_eq!(count(&entries, event), times, "{event:?} in {entries:#}");
    }
    assert!(!entries.to_string().contains("an argument"));
    app.stop();

    let (offline, host) = (Machine::default(), app.host_key());
    let verify =
        |file: &str| offline.donjon(&["verify", file, "--json", "--trust-simulated", &host]);
    assert_eq!(verify(&saved).json()["entries"], entries);
    let edited = |edit: fn(&mut Vec<Batch>)| {
        let mut document = Document::from_json(&std::fs::read(&saved).unwrap()).unwrap().unwrap();
        let DocumentBody::Audit(batches, _) = &mut document.body else {
            panic!("not an audit log")
        };
        edit(batches);
        verify(&offline.file("edited.json", document.to_json()))
    };
    edited(|_| {}).ok();
    edited(|it| it[1].entries[0].count += 1).fails(3, "chain breaks at batch 3");
    edited(|it| drop(it.remove(0))).fails(3, "chain breaks at batch 1");
    edited(|it| drop(it.remove(1))).fails(3, "chain breaks at batch 2");
    edited(|it| it.swap(1, 2)).fails(3, "chain breaks at batch 2");
    edited(|it| drop(it.pop())).fails(3, "does not end where");
    edited(|it| it.last_mut().unwrap().entries.clear()).fails(3, "does not end where");
    edited(|it| {
        it.remove(1);
        (1..it.len()).for_each(|index| it[index].follows = it[index - 1].head());
    })
    .fails(3, "does not end where");
}

#[test]
fn grants_revocations_and_deploys_are_on_record_after_a_kill() {
    let app = App::with_probe(&[]);
    let orders: [(&[&str], _, _); 3] = [
        (&["grant", "web", "--allow", "call:*", "--out", "token"], "web", 1),
        (&["revoke", "web"], "web", 1),
        (&["deploy", "--env", "A=b"], "", 2),
    ];
    for (order, target, times) in orders {
        app.order(order[0], &order[1..]).ok();
        app.kill();
        let entries = app.order("audit", &["--json"]).json();
        assert_eq!(count(&entries, ["(owner)", "allowed", order[0], target]), times, "{entries:#}");
    }
}

#[test]
fn an_auditor_notices_an_older_copy() {
    let app = App::with_probe(&[]);
    let auditor = app.caller("auditor", &["audit:*"]);
    app.stop();
    let backup = app.snapshot();
    app.start(&[]).ok();
    auditor.order("audit", &[]).ok();
    app.stop();

    backup.put_into(&app.sealed());
    app.start(&[]).fails(3, "older copy");
    auditor.order("audit", &[]).fails(3, "lacks entries that were read earlier");
}

#[test]
fn a_kill_hides_no_call_of_a_caller() {
    let app = App::with_probe(&[]);
    let mut session = app.caller("web", &["call:probe:echo"]).session();
    crate::app::call(&mut session, "probe:echo", json!([1])).unwrap();
    app.kill();
    let entries = app.order("audit", &["--json"]).json();
    assert!(count(&entries, ["web", "allowed", "may-call", "probe:echo"]) > 0, "{entries:#}");
}
