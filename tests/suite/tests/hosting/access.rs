//! Who may give a server orders, and about whose enclaves.

use std::io::Write;
use std::net::TcpStream;

use donjon_local_files::Home;
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::fault::FaultKind;
use donjon_protocol::hosting::{
    Challenge, HostRequest, MAX_HOST_MESSAGE, Order, Response, SignedOrder, Task,
};
use donjon_protocol::identity::Name;
use donjon_session::record::Record;
use donjon_session::{Error, Handshake};
use donjon_tests::{eventually, is_alive};

use crate::server::Server;

#[test]
fn the_users_file_counts_at_once() {
    let server = Server::new(&[]);
    let (user, other) = (server.stranger(), Secret::random().public_key());
    let (key, run) = (&user.key, || user.run(&["job.erl", "hello"]));
    run().fails(3, "is not a user of this server");
    user.start("app", &[]).fails(3, key);
    assert!(server.enclaves().is_empty());
    assert!(server.metrics().sum("unknown_users_total") >= 2);

    for text in [
        format!("\u{feff}{key}\r\n{other}\r\n"),
        format!("# The team\r\n\r\n{other} a colleague\r\n  {key}# a laptop"),
    ] {
        server.machine.file("users", text);
        assert_eq!(run().ok(), "hello");
    }
    for text in [format!("{other}\n# {key}\n"), format!("{other} {key}\n")] {
        server.machine.file("users", text);
        run().fails(3, "is not a user of this server");
    }
}

#[test]
fn a_bad_line_is_named_in_the_log_and_locks_nobody_out() {
    let mut server = Server::new(&[]);
    let user = server.stranger();
    server.machine.file("users", [b"# caf\xe9\nnobody\n", user.key.as_bytes()].concat());
    for _ in 0..2 {
        assert_eq!(user.run(&["job.erl", "hello"]).ok(), "hello");
        let log = std::fs::read_to_string(server.machine.path("serve.log")).unwrap();
        assert_eq!(log.matches("users, line 2:").count(), 1, "{log}");
        server.terminate();
        server.start();
    }
}

#[test]
fn a_removed_users_enclaves_are_stopped_until_the_user_is_back() {
    let server = Server::new(&[]);
    let (gone, kept) = (server.user(), server.user());
    gone.start_job("app");
    kept.start_job("app");
    let (pids, mut run) = ([gone.pid("app"), kept.pid("app")], gone.begin_endless_run());
    server.machine.file("users", &kept.key);
    eventually("it is stopped", || (!is_alive(pids[0])).then_some(()));
    assert_eq!(run.0.wait().unwrap().code(), Some(1));
    eventually("no other is left", || (server.enclaves() == [pids[1]]).then_some(()));
    assert_eq!(gone.ps_entry("app")["state"], "refused");
    gone.donjon(&["ps"]).fails(0, "is not a user of this server");
    gone.donjon(&["call", "app", "job:echo", "7"]).fails(1, "no longer a user of this server");

    server.admit(format!("\n{}", gone.key));
    eventually("it is back", || (gone.ps_entry("app")["state"] == "running").then_some(()));
    gone.assert_answers("app");
    assert_eq!(kept.pid("app"), pids[1]);
}

#[test]
fn a_user_has_no_power_over_anothers_enclave() {
    let server = Server::new(&[]);
    let (owner, rival) = (server.user(), server.user());
    let name: Name = "app".parse().unwrap();
    owner.start_job("app");
    let pid = owner.pid("app");
    let home = Home::at(&owner.home()).unwrap();
    let record = Record::require(&home, &name).unwrap();
    let packed = record.packed.as_ref().unwrap();

    // The same name is another enclave.
    rival.start("app", &[]).ok();
    assert_ne!(rival.pid("app"), pid);
    assert_eq!(rival.donjon(&["call", "app", "job:echo", "7"]).status, 1);
    rival.donjon(&["stop", "app"]).ok();
    rival.donjon(&["rm", "app"]).ok();

    let launch = |key: &Secret| {
        let cached = || -> Result<_, Error> { unreachable!("the server has the files") };
        server.host_client().launch(key, &[], &packed.label, cached, |_, _| {}).map(drop)
    };
    launch(&owner.owner_key()).unwrap();
    let error = launch(&rival.owner_key()).unwrap_err();
    assert!(error.is_refusal() && error.to_string().contains("another owner"), "{error}");

    let visit = |key: &Secret| {
        let socket = server.host_client().request_session(packed.identity.owner, &name).unwrap();
        let expected = record.trust.expectation(Some(packed)).unwrap();
        Handshake::begin(socket, key)?.verify(&expected, &home)?.grants()
    };
    visit(&owner.owner_key()).unwrap();
    let error = visit(&rival.owner_key()).unwrap_err();
    assert!(error.is_refusal() && error.to_string().contains("no grant"), "{error}");

    assert_eq!(owner.pid("app"), pid);
    owner.assert_answers("app");
}

/// Sends the frame that `order` makes of a new connection's challenge.
fn answer_challenge(server: &Server, order: impl FnOnce(Challenge) -> Vec<u8>) -> Response {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.write_all(&frame(&HostRequest::Manage)).unwrap();
    let Response::Challenge(challenge) = read_frame(&socket, MAX_HOST_MESSAGE).unwrap() else {
        panic!("no challenge came");
    };
    socket.write_all(&order(challenge)).unwrap();
    read_frame(&socket, MAX_HOST_MESSAGE).unwrap()
}

#[test]
fn a_replayed_or_forged_order_is_refused() {
    let server = Server::new(&[]);
    let (owner, rival) = (server.user(), server.user());
    let stop = |signer: Secret, challenge| {
        let order = signer.sign(&Order { challenge, task: Task::Stop("app".parse().unwrap()) });
        frame(&SignedOrder { user: owner.owner_key().public_key(), order })
    };
    owner.start("app", &[]).ok();
    let mut overheard = Vec::new();
    let genuine = answer_challenge(&server, |challenge| {
        overheard = stop(owner.owner_key(), challenge);
        overheard.clone()
    });
    assert!(matches!(genuine, Response::Done), "{genuine:?}");
    assert_eq!(owner.ps_entry("app")["state"], "stopped");

    owner.start("app", &[]).ok();
    let replayed = answer_challenge(&server, |_| overheard);
    let forged = answer_challenge(&server, |challenge| stop(rival.owner_key(), challenge));
    for answer in [replayed, forged] {
        let refused = matches!(&answer, Response::Fault(it) if it.kind == FaultKind::Refused);
        assert!(refused, "{answer:?}");
    }
    assert_eq!(owner.ps_entry("app")["state"], "running");
}
