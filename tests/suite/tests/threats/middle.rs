//! Something that ends the owner's TLS itself, and shows a genuine enclave's evidence.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use donjon_local_files::Home;
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{Deframer, frame, read_frame};
use donjon_protocol::evidence::{Binding, Evidence, SimulatedReport, report_data};
use donjon_protocol::fault::Fault;
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE, Response};
use donjon_protocol::session::{Answer, Envelope, Hello, MAX_MESSAGE};
use donjon_protocol::tls::Acceptor;
use donjon_session::host_client::HostClient;
use donjon_session::record::{Location, Record};
use donjon_session::{Address, Handshake};
use donjon_tests::{Machine, Outcome, Platform, free_port, platform};

/// Serves one client, and says whether it sent a request.
fn pose(mut client: TcpStream, hello: impl FnOnce(Binding) -> Hello) -> bool {
    let _: HostRequest = read_frame(&client, MAX_HOST_MESSAGE).unwrap();
    client.write_all(&frame(&Response::Done)).unwrap();
    let mut tls = Acceptor::new(&Secret::random()).unwrap().accept().unwrap();
    let (mut inbox, mut buffer, mut hello) = (Deframer::new(MAX_MESSAGE), [0; 4096], Some(hello));
    while let Ok(length @ 1..) = client.read(&mut buffer) {
        let mut outbox = Vec::new();
        tls.absorb(&buffer[..length], &mut inbox).unwrap();
        tls.drain(&mut outbox);
        if let Some((_, binding)) = tls.established()
            && let Some(hello) = hello.take()
        {
            tls.seal(&Envelope { id: 0, body: Answer::Hello(hello(binding).into()) }, &mut outbox);
        }
        if inbox.next_size().unwrap().is_some() {
            tls.seal(&Envelope { id: 0, body: Answer::Fault(Fault::failed("heard")) }, &mut outbox);
            client.write_all(&outbox).unwrap();
            return true;
        }
        client.write_all(&outbox).unwrap();
    }
    false
}

fn deploy_to_poser(
    owner: &Machine,
    trusted: &str,
    hello: impl FnOnce(Binding) -> Hello + Send,
) -> (Outcome, bool) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (home, name) = (Home::at(&owner.home()).unwrap(), "prod".parse().unwrap());
    let mut record = Record::require(&home, &name).unwrap();
    record.place = Location::Connected(address.clone());
    record.trust.simulated_host = Some(trusted.parse().unwrap());
    record.save(&home, &name).unwrap();
    owner.file("secret.erl", "-module(secret).");
    thread::scope(|scope| {
        let poser = scope.spawn(|| pose(listener.accept().unwrap().0, hello));
        let outcome = owner.donjon(&["deploy", "prod", "secret.erl"]);
        // Frees a poser that was never called.
        let _ = TcpStream::connect(&address);
        (outcome, poser.join().unwrap())
    })
}

#[test]
fn replayed_and_relayed_evidence_is_refused_before_any_request() {
    let machine = Machine::default();
    let (address, host) = (format!("127.0.0.1:{}", free_port()), machine.host_key());
    machine.donjon(&["pack", "beam", "--name", "prod", "--out", "bundle"]).ok();
    let _launcher = machine.daemon(&["launch", "bundle", "--listen", &address]);
    machine.donjon(&["connect", "prod", &address, "--trust-simulated", &host]).ok();
    let owner = machine.whoami().parse().unwrap();
    let visit = || {
        let host_client = HostClient::connect(&Address::Remote(address.clone())).unwrap();
        let socket = host_client.request_session(owner, &"prod".parse().unwrap()).unwrap();
        Handshake::begin(socket, &Secret::random()).unwrap()
    };
    let is_refused = |(outcome, was_heard): (Outcome, bool)| {
        outcome.fails(3, "replayed or relayed");
        assert!(!was_heard);
    };

    let recorded = visit().hello;
    is_refused(deploy_to_poser(&machine, &host, |_| recorded));

    // The relay's own session with the enclave begins after the owner's, and stays open.
    let mut onward = None;
    is_refused(deploy_to_poser(&machine, &host, |_| {
        let attestation = onward.insert(visit()).hello.attestation.clone();
        Hello {
            attestation,
            endorsement: None,
            roster: None,
            direct: None,
            ledger: None,
            key_usage: None,
            operations: None,
        }
    }));

    // Only a processor or a TPM makes their evidence.
    if matches!(platform(), Platform::Hardware | Platform::Vm) {
        return;
    }
    // With evidence for its own connection it is heard, but only if its key is the trusted one.
    let key = Secret::random();
    let own_evidence = |claimed_host| {
        let (mut hello, key) = (visit().hello, &key);
        move |binding| {
            let it = &mut hello.attestation;
            let report_data = report_data(&binding, &it.key, &it.identity, None);
            let report =
                key.sign(&SimulatedReport { measurement: it.identity.digest(), report_data });
            it.evidence = Evidence::Simulated { host: claimed_host, report };
            hello
        }
    };
    let (forged, was_heard) = deploy_to_poser(&machine, &host, own_evidence(host.parse().unwrap()));
    forged.fails(3, "forged");
    assert!(!was_heard);
    let own = key.public_key();
    let (outcome, was_heard) = deploy_to_poser(&machine, &own.to_string(), own_evidence(own));
    assert!(was_heard, "{outcome:#?}");
}
