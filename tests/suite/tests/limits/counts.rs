//! What an enclave keeps only so many of.

use std::process::Command;

use donjon_client::{Options, Session};
use donjon_protocol::cluster::{ClusterRequest, Credentials, Member, Roster};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::grant::Grant;
use donjon_protocol::keys::{KeyType, NewKey};
use donjon_protocol::session::Request;
use donjon_tests::{Machine, Outcome};
use donjon_verifier::verify_audit;
use rustix::process::{Resource, geteuid, getrlimit};

fn store() -> (Machine, Session) {
    let machine = Machine::default();
    machine.donjon(&["start", "keys", "--name", "keys"]).ok();
    let session = machine.session_with("keys");
    (machine, session)
}

fn restart(machine: &Machine) -> Session {
    machine.donjon(&["stop", "keys"]).ok();
    machine.donjon(&["start", "keys", "--name", "keys"]).ok();
    machine.session_with("keys")
}

fn grant(number: usize, permit: &str, permits: usize) -> Request {
    let caller = format!("caller-{number}").parse().unwrap();
    let permits = vec![permit.parse().unwrap(); permits];
    Request::Grant(Grant { caller, key: Secret::random().public_key(), permits })
}

#[test]
fn a_thousand_grants_are_kept_and_one_more_is_refused() {
    let (machine, mut session) = store();
    for number in session.grants().unwrap().len()..1000 {
        session.command(grant(number, "sign:*", 1)).unwrap();
    }
    let refusal = session.command(grant(1000, "sign:*", 1)).unwrap_err().to_string();
    assert!(refusal.contains("1000 callers"), "{refusal}");
    // A token that has leaked can still be replaced.
    session.command(grant(999, "sign:*", 1)).unwrap();
    let grants = session.grants().unwrap();
    assert_eq!((grants.len(), restart(&machine).grants().unwrap()), (1000, grants));
}

#[test]
fn grants_that_are_too_large_together_are_refused_and_the_rest_stay() {
    let (machine, mut session) = store();
    let permit = format!("sign:{}", "x".repeat(256));
    let refusal = (0..200).find_map(|number| session.command(grant(number, &permit, 100)).err());
    assert!(refusal.unwrap().to_string().contains("may take 4M"));
    session.command(Request::Revoke("caller-0".parse().unwrap())).unwrap();
    let grants = session.grants().unwrap();
    assert!(grants.len() > 150 && restart(&machine).grants().unwrap() == grants);
}

#[test]
fn a_roster_has_a_hundred_members() {
    let (machine, mut session) = store();
    let member = |number| Member {
        name: format!("member-{number}").parse().unwrap(),
        credentials: Credentials { key: Secret::random().public_key(), node: None },
        addresses: Vec::new(),
        simulated_host: None,
        serial: 0,
    };
    let mut announce = |count| {
        let members = (0..count).map(member).collect();
        let roster = Roster { cluster: Nonce::random(), serial: 1, members };
        session.cluster(ClusterRequest::Roster(machine.owner_key().sign(&roster)))
    };
    assert!(announce(101).unwrap_err().to_string().contains("100 members"));
    announce(100).unwrap();
}

#[test]
fn a_keys_id_has_128_bytes() {
    let (_machine, mut session) = store();
    let mut generate = |length| {
        let new = NewKey { id: Some(vec![1; length].into()), ..NewKey::from("web") };
        session.generate_key(new, KeyType::P256)
    };
    assert!(generate(129).unwrap_err().to_string().contains("128 bytes"));
    generate(128).unwrap();
}

#[test]
fn the_owners_thirty_third_session_waits_for_a_place_and_callers_do_not() {
    let (machine, first) = store();
    let _others: Vec<_> = (1..32).map(|_| machine.session_with("keys")).collect();
    let folder = machine.home().join("enclaves/keys");
    let token = std::fs::read_to_string(folder.join("local.token")).unwrap();
    let caller = Options::with_token(&token).at(folder.join("callers/socket").to_str().unwrap());
    std::thread::scope(|scope| {
        let late = scope.spawn(|| machine.session_with("keys").grants().unwrap());
        for _ in 0..100 {
            caller.connect().unwrap().keys().unwrap();
        }
        assert!(!late.is_finished());
        drop(first);
        late.join().unwrap();
    });
}

#[test]
fn a_workload_gets_only_so_many_threads_and_descriptors() {
    // Linux does not count root's threads.
    let machine =
        if geteuid().is_root() { Machine::of_user(61_800, None) } else { Machine::default() };
    machine.file("hoarder.c", include_str!("hoarder.c"));
    let compile = ["-shared", "-fPIC", "hoarder.c", "-o", "hoarder.so"];
    Outcome::of(Command::new("cc").args(compile).current_dir(machine.path("")), b"").ok();
    let taken = machine.line("run --platform process hoarder.so").ok();
    let taken: Vec<u64> = taken.split(' ').map(|count| count.parse().unwrap()).collect();
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap().min(65_536);
    assert!((2000..2048).contains(&taken[0]), "{taken:?}");
    assert!((descriptors - 100..descriptors).contains(&taken[1]), "{taken:?}");
}

/// Calls functions that do not exist. Each name fills an entry of the audit log.
fn ask_around(session: &mut Session, names: usize) {
    for number in 0..names {
        session.call(&format!("{number}{}", "é".repeat(125)), Vec::new(), false).unwrap_err();
    }
}

#[test]
fn made_up_targets_fill_batches_of_the_audit_log_and_hide_nothing() {
    let (_machine, mut session) = store();
    ask_around(&mut session, 20_000);
    let batches = session.audit().unwrap().0;
    assert!(batches.iter().all(|batch| batch.entries.len() < 1030));
    let entries = batches.iter().flat_map(|batch| &batch.entries);
    let entries: Vec<_> = entries.filter(|entry| entry.event.operation == "call").collect();
    assert!(entries.iter().all(|entry| entry.event.target != "*"));
    assert!(entries.iter().all(|entry| entry.event.target.len() < 132));
    assert_eq!(entries.iter().map(|entry| entry.count).sum::<u64>(), 20_000);
}

#[test]
#[ignore = "a soak test"]
fn soak_the_audit_log_drops_its_older_part_and_the_rest_verifies() {
    let (machine, mut session) = store();
    // A change to the grants seals a batch, here of about 40K.
    for _ in 0..3800 {
        ask_around(&mut session, 255);
        session.command(grant(0, "sign:*", 1)).unwrap();
    }
    let mut session = restart(&machine);
    let (batches, span) = session.audit().unwrap();
    let span = verify_audit(session.attested(), &batches, &span, None).unwrap();
    assert!(span.follows.length > 0 && span.head.length >= 3800);
    let files = std::fs::read_dir(machine.home().join("enclaves/keys/sealed")).unwrap();
    let size: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((64 << 20..130 << 20).contains(&size), "{size}");
}
