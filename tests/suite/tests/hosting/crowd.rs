//! Many users, and many connections that go nowhere.

use std::io::{self, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::thread;

use donjon_admin::workload::Workload;
use donjon_protocol::crypto::Secret;
use donjon_protocol::encoding::frame;
use donjon_protocol::hosting::HostRequest;
use donjon_protocol::tls::Tls;
use donjon_tests::{
    DEBIAN_OTP, Outcome, Platform, allow_many_descriptors, eventually, is_open, platform,
};

use crate::bundles::Bundle;
use crate::server::Server;

const USERS: usize = 200;
const IDLERS: usize = 1000;

fn all_at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn two_hundred_users_run_at_once() {
    allow_many_descriptors();
    let (server, bundle) = (Server::alone(), Bundle::stock());
    let mut compiler = Command::new(format!("{DEBIAN_OTP}/bin/erlc"));
    let source = bundle.machine.file("job.erl", include_str!("job.erl"));
    Outcome::of(compiler.args(["-o", &bundle.machine.path(""), &source]), b"").ok();
    let keys: Vec<_> = (0..USERS).map(|_| Secret::random()).collect();
    keys.iter().for_each(|key| server.admit(key.public_key()));

    // One goes ahead, so that the rest find the files in the server's cache.
    let mut sessions = vec![bundle.claim(&server, &keys[0])];
    sessions.extend(all_at_once(&keys[1..], |key| bundle.claim(&server, key)));
    assert_eq!(server.enclaves().len(), USERS);
    assert_eq!(server.metrics().sum("enclaves"), USERS as u64);

    all_at_once(sessions.into_iter().enumerate(), |(number, mut session)| {
        let (mut program, mut printed) = (Workload::default(), Vec::new());
        program.add_code(Path::new(&bundle.machine.path("job.beam")), 1 << 20).unwrap();
        let (word, print) = (format!("user-{number}"), |_, bytes: &[u8]| printed.write_all(bytes));
        let outcome = donjon_admin::run(
            &mut session,
            &program,
            vec![word.clone()],
            false,
            drop,
            io::empty(),
            print,
        );
        let printed = String::from_utf8_lossy(&printed);
        assert_eq!((outcome.unwrap().status, printed.trim()), (0, word.as_str()));
    });
    assert_eq!(server.metrics().sum("failed_orders_total"), 0);
}

#[test]
fn idle_and_half_open_connections_stall_nobody() {
    allow_many_descriptors();
    let server = Server::new(&[]);
    let user = server.user();
    user.start_job("app");
    let (pid, owner, name) =
        (user.pid("app"), user.owner_key().public_key(), "app".parse().unwrap());
    let (request, mut hello) = (frame(&HostRequest::Manage), Vec::new());
    Tls::client(&Secret::random()).unwrap().drain(&mut hello);
    // In turn they say nothing, part of their first message, and all of it.
    let stall = |mut socket: TcpStream, message: &[u8], number: usize| {
        socket.write_all(&message[..message.len() * (number % 3) / 2]).unwrap();
        socket
    };

    let stall_in_tls =
        |number| stall(server.host_client().request_session(owner, &name).unwrap(), &hello, number);
    // An emulated VM takes longer to admit them all than an idle one may stay.
    let admitted = if platform() == Platform::Vm { IDLERS / 10 } else { IDLERS };
    let _in_tls: Vec<_> = (0..admitted).map(stall_in_tls).collect();
    let in_lobby: Vec<_> = (0..IDLERS)
        .map(|number| stall(TcpStream::connect(server.address()).unwrap(), &request, number))
        .collect();
    let newest_in_tls = [0, 1, 2].map(stall_in_tls);

    user.assert_answers("app");
    // So the call did not wait for them to be sent away. An enclave may drop the oldest.
    assert!(in_lobby.iter().all(is_open) && newest_in_tls.iter().all(is_open));
    assert_eq!(user.run(&["job.erl", "hello"]).ok(), "hello");
    assert_eq!(user.pid("app"), pid);
}

#[test]
fn the_oldest_silent_connection_makes_room() {
    allow_many_descriptors();
    let server = Server::new(&[]);
    let connect = |_| TcpStream::connect(server.address()).unwrap();
    let silent: Vec<_> = (0..2049).map(connect).collect();
    eventually("the oldest is closed", || (!is_open(&silent[0])).then_some(()));
    // So it was not closed for its silence, which the others share.
    assert!(silent[100..].iter().all(is_open));
    server.user().start("app", &[]).ok();
}
