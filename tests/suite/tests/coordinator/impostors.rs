//! What is not the enrolled enclave, or not its coordinator.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use donjon_protocol::coordinator::{
    BANNER, CoordinatorAnswer, CoordinatorRequest, CoordinatorTask, Enrolment,
    MAX_COORDINATOR_MESSAGE, Position, Term,
};
use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::state::{Mark, Protection};
use donjon_protocol::tls::MessageStream;
use donjon_session::Handshake;
use donjon_session::host_client::HostClient;
use donjon_tests::{CoordinatorHost, Machine, eventually};

use crate::rig::Rig;

/// The answer to one request about the rig's enclave, from whoever has `key`.
fn ask(rig: &Rig, key: &Secret, task: CoordinatorTask) -> String {
    let mut socket = TcpStream::connect(&rig.coordinator.address).unwrap();
    socket.read_exact(&mut [0; BANNER.len()]).unwrap();
    let expected = rig.coordinator.key().parse().unwrap();
    let mut stream =
        MessageStream::connect(socket, key, expected, MAX_COORDINATOR_MESSAGE).unwrap();
    let request = CoordinatorRequest {
        owner: rig.owner.owner_key().public_key(),
        name: "bank".parse().unwrap(),
        task,
    };
    format!("{:?}", stream.exchange::<CoordinatorAnswer>(&request).unwrap())
}

#[test]
fn neither_a_stranger_nor_another_user_gets_a_key_a_term_or_a_say() {
    let (rig, other) = (Rig::enrolled(), Machine::default());
    rig.coordinator.machine.file("users", format!("{}\n{}", rig.owner.whoami(), other.whoami()));
    let packed = rig.owner.enclave_named("bank").record.packed.clone().unwrap();
    let (term, nonce) = (Term { series: Nonce::random(), number: 9 }, Nonce::random());
    let mark = Mark { store: nonce, boot: nonce, version: 99, records: [].into(), salt: None };

    let host = HostClient::connect(&donjon_session::Address::parse(&rig.host.address)).unwrap();
    let socket = host.request_session(packed.identity.owner, &"bank".parse().unwrap()).unwrap();
    let genuine = Handshake::begin(socket, &Secret::random()).unwrap().hello.attestation;
    let enrolment = Enrolment {
        identity: packed.identity,
        evidence: packed.evidence,
        measurement: packed.measurement,
        mrtd: None,
        policy: None,
        simulated_host: other.host_key().parse().ok(),
        protection: Protection::Simulated,
        key: None,
    };
    for key in [Secret::random(), other.owner_key()] {
        let (boot, position) = (key.public_key(), Position { term, mark: mark.clone() });
        let as_its_own = donjon_protocol::evidence::Attestation { key: boot, ..genuine.clone() };
        for (task, answer) in [
            (CoordinatorTask::Key(nonce), "WantsEvidence"),
            (
                CoordinatorTask::Claim { found: Some(position.clone()), is_by_owner: true },
                "WantsEvidence",
            ),
            (CoordinatorTask::Record(position), "Fenced"),
            (CoordinatorTask::Attest(genuine.clone().into()), "of another boot"),
            (CoordinatorTask::Attest(as_its_own.into()), "another connection"),
            (
                CoordinatorTask::Enrol {
                    enrolment: enrolment.clone().into(),
                    boot,
                    is_restore: true,
                },
                "only the enclave's owner",
            ),
            (CoordinatorTask::Policy(Vec::new().into()), "only the enclave's owner"),
            (CoordinatorTask::Withdraw, "only the enclave's owner"),
            (CoordinatorTask::Forget(None), "only the enclave's owner"),
        ] {
            let given = ask(&rig, &key, task);
            assert!(given.contains(answer), "{given}");
        }
    }
    assert_eq!(rig.add(), 2);
}

#[test]
fn a_changed_image_gets_no_key() {
    let mut rig = Rig::enrolled();
    rig.keep("state");
    // The host has its own Donjon, but cannot choose the owner's key, so this pack stands in for it.
    let forger = Machine::default();
    forger.whoami();
    std::fs::copy(rig.owner.home().join("owner.pem"), forger.home().join("owner.pem")).unwrap();
    forger
        .line(&format!(
            "pack lua --name bank --out bundle --memory 900M --coordinator {}",
            rig.coordinator.name()
        ))
        .ok();

    // An honest image does not even ask for another's key. So the root's clear header is made to name it.
    let digest = |machine: &Machine| {
        machine.enclave_named("bank").record.packed.as_ref().unwrap().identity.digest().0
    };
    let path = rig.host.sealed().join("root");
    let mut root = std::fs::read(&path).unwrap();
    let at = root.windows(32).position(|it| it == digest(&rig.owner)).unwrap();
    root[at..][..32].copy_from_slice(&digest(&forger));
    root.truncate(root.len() - 32);
    root.extend(donjon_protocol::crypto::Digest::of(&root).0);
    std::fs::write(&path, root).unwrap();

    let keys_given = |rig: &Rig| rig.coordinator.log().matches("gave the key").count();
    let before = keys_given(&rig);
    rig.host.launch(&forger.path("bundle"));
    eventually("it is refused", || {
        rig.coordinator.log().contains("the measurement is not the one expected").then_some(())
    });
    rig.host.await_state("locked");
    assert_eq!(keys_given(&rig), before);
    rig.reboot_from("state");
    assert_eq!(rig.balance(), 1);
}

#[test]
fn a_false_coordinator_is_told_nothing() {
    let mut rig = Rig::enrolled();
    rig.coordinator.kill();
    let mut impostor = CoordinatorHost::on(Machine::default(), "127.0.0.1", &[&rig.owner]);
    impostor.address = rig.coordinator.address.clone();
    impostor.start();
    let words = format!("has the key {}", impostor.key());
    eventually("the enclave notices", || {
        let status = rig.owner.line("status bank --json").json();
        status["storage_failure"].as_str()?.contains(&words).then_some(())
    });
    rig.reboot();
    rig.is_locked(&words);
    rig.owner.line("unlock bank").fails(0, "is not the one that --coordinator names");
    assert_eq!(impostor.log().lines().count(), 1, "{}", impostor.log());
}

#[test]
fn a_launcher_sends_nothing_to_what_is_no_coordinator() {
    let mut rig = Rig::enrolled();
    rig.host.kill();
    rig.coordinator.kill();
    let listener = TcpListener::bind(&rig.coordinator.address).unwrap();
    rig.reboot();
    let (mut socket, mut received) = (listener.accept().unwrap().0, Vec::new());
    socket.write_all(b"220 mail.test ESMTP x\n").unwrap();
    // The launcher hangs up with a byte unread.
    let _ = socket.read_to_end(&mut received);
    assert_eq!(received, b"");
}
