//! How long a server keeps an enclave.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use donjon_tests::{Platform, eventually, is_alive, platform};

use crate::server::Server;

/// Waits until nothing counts against a quota, and one process is left, which is not `used`.
fn spare_after(server: &Server, used: Option<u32>) -> u32 {
    eventually("only a new spare is left", || match server.enclaves()[..] {
        [pid] if Some(pid) != used && server.metrics().sum("enclaves") == 0 => Some(pid),
        _ => None,
    })
}

#[test]
fn a_run_releases_its_enclave_and_the_next_finds_a_spare() {
    let server = Server::new(&["--max-enclaves", "1"]);
    let user = server.user();
    let run = user.begin_endless_run();
    let first = server.enclaves()[0];
    assert_eq!(server.metrics().sum("enclaves"), 1);
    assert_eq!(server.metrics().sum("spares_used_total"), 0);

    drop(run);
    if platform() == Platform::Vm {
        // A server keeps no spare VM.
        eventually("the VM is released", || (server.metrics().sum("enclaves") == 0).then_some(()));
        assert_eq!(user.run(&["job.erl", "hello"]).ok(), "hello");
        return assert_eq!(server.metrics().sum("spares_used_total"), 0);
    }
    let spare = spare_after(&server, Some(first));
    assert_eq!(user.run(&["job.erl", "hello"]).ok(), "hello");
    let spare = spare_after(&server, Some(spare));
    assert_eq!(server.metrics().sum("spares_used_total"), 1);

    // A spare of other limits is of no use, and takes no room.
    assert_eq!(user.run(&["--memory", "512M", "job.erl", "again"]).ok(), "again");
    spare_after(&server, Some(spare));
    let metrics = server.metrics();
    assert_eq!((metrics.sum("runs_total"), metrics.sum("spares_used_total")), (3, 1));
}

#[test]
fn a_named_enclave_stays_until_it_is_stopped_and_its_state_until_it_is_removed() {
    let mut server = Server::new(&[]);
    let user = server.user();
    user.start_job("kept");
    user.start_job("paused");
    user.donjon(&["call", "paused", "job:jot", "\"remember\""]).ok();
    let pid = user.pid("paused");
    user.donjon(&["stop", "paused"]).ok();
    assert!(!is_alive(pid));

    server.kill_everything();
    server.start();
    user.assert_answers("kept");
    assert_eq!(server.enclaves().len(), 1);
    user.donjon(&["call", "paused", "job:recall"]).fails(1, "donjon start");
    user.donjon(&["start", "beam", "--name", "paused"]).ok();
    assert_eq!(user.donjon(&["call", "paused", "job:recall"]).json(), "remember");

    let (folder, disk) = (server.folder_of(&user, "paused"), server.metrics().sum("disk_bytes"));
    assert!(folder.exists());
    user.donjon(&["rm", "paused"]).ok();
    assert!(!folder.exists() && user.ps_entry("paused").is_null());
    assert_eq!(server.enclaves().len(), 1);
    assert!(server.metrics().sum("disk_bytes") < disk);
    user.start_job("paused");
    assert_eq!(user.donjon(&["call", "paused", "job:recall"]).json(), "enoent");
}

#[test]
fn sigterm_ends_everything_and_keeps_what_was_not_synced() {
    let mut server = Server::new(&[]);
    let user = server.user();
    user.start_job("app");
    let mut run = user.begin_endless_run();
    let enclaves = server.enclaves();
    assert_eq!(enclaves.len(), 2);
    user.donjon(&["call", "app", "job:jot", "\"last words\""]).ok();

    assert_eq!(server.terminate(), Some(0));
    eventually("the enclaves end", || (!enclaves.iter().any(|it| is_alive(*it))).then_some(()));
    assert_eq!(run.0.wait().unwrap().code(), Some(1));
    server.start();
    assert_eq!(user.donjon(&["call", "app", "job:recall"]).json(), "last words");
}

#[test]
fn a_server_waits_for_a_port_that_is_about_to_be_free_but_not_for_ever() {
    let mut server = Server::new(&[]);
    server.terminate();
    let held = eventually("the port is free", || TcpListener::bind(server.address()).ok());
    let serve = format!("serve --listen {} --users users", server.address());
    server.machine.line(&serve).fails(1, "Address already in use");
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(300));
        drop(held);
    });
    server.start();
}
