use std::sync::mpsc;
use std::time::Duration;

use donjon_protocol::fault::FaultKind;
use donjon_protocol::keys::{KeyRequest, KeyType, NewKey, PAGE, Scheme};
use donjon_protocol::session::Request;
use donjon_tests::{Platform, eventually, is_alive, platform, signal};

use crate::store::{Store, fault, kind, labels};

pub fn kill(store: &Store) {
    let pid = store.machine.pid("keys");
    signal(pid, "KILL");
    eventually("the enclave has ended", || (!is_alive(pid)).then_some(()));
}

#[test]
fn every_change_that_was_answered_survives_a_kill() {
    let (store, mut made) = (Store::start(), Vec::new());
    store.sh("donjon key gen gone --type p256; donjon key delete gone").ok();
    for round in 0..3 {
        let (mut session, (sender, answers)) = (store.owner(), mpsc::sync_channel(0));
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let labels = (0..).map(|index| format!("key {round} {index}"));
                let keys =
                    labels.map_while(|it| session.generate_key(it.as_str(), KeyType::P256).ok());
                keys.for_each(|key| sender.send(key).unwrap());
            });
            made.extend(answers.iter().take(5));
            scope.spawn(|| kill(&store));
            made.extend(answers.iter());
        });
    }
    let mut session = store.owner();
    let kept = session.keys().unwrap();
    assert!(made.len() >= 15 && made.iter().all(|key| kept.contains(key)));
    assert!(kept.iter().all(|key| key.label != "gone" && session.sign_message(key, b"").is_ok()));
    assert_eq!(session.keys_with_id(&made[0].id).unwrap(), made[..1]);
}

#[test]
fn a_deleted_key_is_gone_at_once_and_its_reference_never_names_the_next() {
    let store = Store::start();
    let (mut session, mut user) = (store.owner(), store.caller("user", "sign:*"));
    let first = session.generate_key("web", KeyType::Ed25519).unwrap();
    let signature = user.sign_message(&first, b"text").unwrap();
    session.delete_key("web").unwrap();
    assert_eq!(kind(user.sign("web", Scheme::Ed25519, b"text")), FaultKind::Missing);
    assert_eq!(kind(session.delete_key("web")), FaultKind::Missing);

    session.generate_key("web", KeyType::Ed25519).unwrap();
    assert_ne!(user.sign("web", Scheme::Ed25519, b"text").unwrap(), signature);
    assert_eq!(kind(user.sign_message(&first, b"text")), FaultKind::Missing);
    assert_eq!(kind(session.delete_key(first.reference())), FaultKind::Missing);
    assert_eq!(session.keys_with_id(&first.id).unwrap(), []);
}

#[test]
fn of_those_who_race_for_a_label_one_gets_it() {
    let store = Store::start();
    let results = std::thread::scope(|scope| {
        let sessions = [(); 3].map(|()| store.owner());
        let racers =
            sessions.map(|mut it| scope.spawn(move || it.generate_key("one", KeyType::Rsa(2048))));
        racers.map(|racer| racer.join().unwrap())
    });
    let (won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(won.into_iter().flatten().collect::<Vec<_>>(), store.owner().keys().unwrap());
    assert_eq!(lost.into_iter().map(kind).collect::<Vec<_>>(), [FaultKind::Taken; 2]);
}

#[test]
fn lists_run_over_pages_by_label_and_by_id() {
    let store = Store::start();
    let mut session = store.owner();
    let mut all: Vec<_> = (0..PAGE + 20).map(|index| format!("key{index}")).collect();
    for label in &all {
        let id = (label != "key7").then(|| vec![1].into());
        session.generate_key(NewKey { id, ..label.as_str().into() }, KeyType::Ed25519).unwrap();
    }
    all.sort();
    assert_eq!(labels(&mut session), all);
    assert_eq!(labels(&mut store.caller("last", "sign:key99")), ["key99"]);
    all.retain(|label| label != "key7");
    assert!(session.keys_with_id(&[1]).unwrap().iter().map(|key| &key.label).eq(&all));
}

/// In user mode, and in hundredths of a second.
fn processor_ticks(pid: u32) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(11).unwrap().parse().unwrap()
}

#[test]
fn signatures_are_answered_while_rsa_4096_is_generated() {
    let store = Store::start();
    let (mut signer, mut maker) = (store.owner(), store.owner());
    let key = signer.generate_key("web", KeyType::P256).unwrap();
    let pid = store.machine.pid("keys");
    // Were signing held up, only the few that beat the request to the enclave could be answered.
    // Primes can be found early by luck, so there is more than one try.
    let mut signed_during = |label: &str| {
        let (idle, mut count) = (processor_ticks(pid), 0);
        maker.submit(Request::Key(KeyRequest::Generate(label.into(), KeyType::Rsa(4096)))).unwrap();
        while count < 50 && maker.poll(Duration::from_millis(1)).unwrap().is_none() {
            // Nothing else keeps the store busy, so by then it is looking for primes.
            if processor_ticks(pid) > idle + 3 {
                signer.sign_message(&key, b"text").unwrap();
                count += 1;
            }
        }
        count
    };
    assert!((0..20).any(|attempt| signed_during(&format!("big{attempt}")) == 50));
}

#[test]
fn a_full_store_says_so_and_still_starts() {
    let store = Store::start_with(&["--memory", "64M"]);
    let mut session = store.owner();
    let mut fill = |index| {
        let key = session.generate_key(format!("key{index}").as_str(), KeyType::Ed25519)?;
        session.certify_key(key.reference(), vec![key.spki, vec![0; 60 << 10].into()])
    };
    let refusal = fault((0..1000).map(&mut fill).find(Result::is_err).unwrap());
    assert!(refusal.kind == FaultKind::Limit && refusal.message.contains("--memory"), "{refusal}");
    kill(&store);
    store
        .sh("donjon key sign key0 message; donjon key delete key0; donjon key gen new --type p256")
        .ok();
    let warned = store.sh("donjon logs keys").ok().contains("can be swapped out");
    assert_eq!(warned, platform() == Platform::Process);
}
