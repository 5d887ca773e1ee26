use donjon_protocol::crypto::Secret;
use donjon_protocol::identity::Kind;
use donjon_session::document::{Document, DocumentBody};
use donjon_tests::Machine;
use donjon_verifier::verify_origin;

use crate::store::Store;

#[test]
fn a_generated_key_has_a_statement_that_others_can_check() {
    let (store, elsewhere) = (Store::start(), Machine::default());
    store.sh("donjon key gen web --type p384; donjon stop keys; donjon key attest web --out web.json").ok();
    let (file, host) = (store.machine.path("web.json"), store.machine.host_key());
    let report = elsewhere.donjon(&["verify", &file, "--trust-simulated", &host, "--json"]).json();
    assert_eq!(
        [&report["label"], &report["type"], &report["origin"]],
        ["web", "p384", "generated"]
    );
    assert_eq!(report["public_key"].as_str().unwrap().trim(), store.sh("donjon key pub web").ok());
    assert!(report["notes"].to_string().contains("no proof against the owner"), "{report}");
}

#[test]
fn an_imported_key_gets_none_even_under_a_label_that_had_one() {
    let store = Store::start();
    store
        .sh("donjon key gen web --type p256; donjon key attest web --out first.json
        donjon key delete web; openssl genpkey -algorithm ed25519 | donjon key import web -")
        .ok();
    store.sh("donjon key attest web --out second.json").fails(1, "was imported");
    store.sh("test ! -e second.json; donjon stop keys").ok();
    store.sh("donjon key attest web --out second.json").fails(1, "was imported");
}

#[test]
fn a_statement_from_anyone_else_is_refused() {
    let (store, other) = (Store::start(), Store::start());
    let [own, others] = [&store, &other].map(|store| {
        store.sh("donjon key gen web --type p256").ok();
        store.owner().attest_key("web").unwrap()
    });
    let session = store.owner();
    let verify = |signed| {
        let document =
            Document { evidence: session.evidence().clone(), body: DocumentBody::Key(signed) };
        store.machine.donjon(&["verify", &store.machine.file("web.json", document.to_json())])
    };
    verify(own.clone()).ok();
    let origin = verify_origin(session.attested(), &own).unwrap();
    for forged in [others, Secret::random().sign(&origin)] {
        verify(forged).fails(3, "not signed by the attested enclave");
    }

    let mut runs_code = session.attested().clone();
    runs_code.identity.kind = Kind::Native;
    assert!(verify_origin(&runs_code, &own).unwrap_err().to_string().contains("cannot vouch"));
}
