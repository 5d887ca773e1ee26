//! No use of a key escapes the audit log, whatever the host does to the enclave.

use donjon_session::Session;
use donjon_tests::kill;

use crate::store::{Store, fault};

pub fn sign(session: &mut Session) -> donjon_session::Result<()> {
    let key = session.key_info("web")?;
    session.sign_message(&key, b"message").map(drop)
}

/// How often the log has this operation of the caller `nginx` on the key `web`.
pub fn count(store: &Store, operation: &str) -> u64 {
    let entries = store.machine.line("audit keys --json").json();
    let wanted = [("caller", "nginx"), ("outcome", "allowed"), ("target", "web")];
    let entries = entries.as_array().unwrap().iter().filter(|entry| {
        entry["operation"] == operation && wanted.iter().all(|(name, it)| entry[name] == *it)
    });
    entries.map(|entry| entry["count"].as_u64().unwrap()).sum()
}

pub fn with_key_and_caller(store: Store) -> Store {
    store.sh("donjon key gen web --type p256").ok();
    store.caller("nginx", "sign:web");
    store
}

#[test]
fn quick_kills_hide_no_signature() {
    let store = with_key_and_caller(Store::start());
    for _ in 0..5 {
        let (mut session, core) = (store.again("nginx"), store.machine.pid("keys"));
        (0..10).for_each(|_| sign(&mut session).unwrap());
        kill(core);
    }
    assert_eq!(count(&store, "may-sign"), 5 * 256);

    let (mut session, core) = (store.again("nginx"), store.machine.pid("keys"));
    (0..3000).for_each(|_| sign(&mut session).unwrap());
    kill(core);
    assert!(count(&store, "sign") + count(&store, "may-sign") >= 5 * 256 + 3000);
}

#[test]
fn a_clean_stop_leaves_the_exact_count() {
    let store = with_key_and_caller(Store::start());
    let mut session = store.again("nginx");
    (0..700).for_each(|_| sign(&mut session).unwrap());
    store.sh("donjon stop keys; donjon key list").ok();
    assert_eq!((count(&store, "sign"), count(&store, "may-sign")), (700, 0));
}

#[test]
fn signing_stops_while_the_host_refuses_the_record() {
    let store = with_key_and_caller(Store::start());
    let mut session = store.again("nginx");
    sign(&mut session).unwrap();
    let refusal = store.machine.refuse_writes("keys");
    assert_eq!((0..1000).take_while(|_| sign(&mut session).is_ok()).count(), 255);
    assert!(fault(sign(&mut session)).message.contains("cannot be put on record"));
    store.sh("donjon key sign web message").fails(1, "cannot be put on record");
    assert_eq!(count(&store, "sign"), 256);
    drop(refusal);
    sign(&mut session).unwrap();
}

#[test]
fn a_kill_does_not_hide_who_changed_a_key() {
    let store = with_key_and_caller(Store::start());
    let (mut session, core) = (store.caller("nginx", "manage:web"), store.machine.pid("keys"));
    session.delete_key("web").unwrap();
    kill(core);
    assert!(count(&store, "may-delete") > 0);
}
