//! A server that runs something other than what the owner sent.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use donjon_protocol::encoding::{frame, read_frame};
use donjon_protocol::hosting::{HostRequest, MAX_HOST_MESSAGE};

use crate::relay;
use crate::server::Server;

#[test]
fn a_changed_file_in_the_servers_cache_is_refused() {
    let server = Server::new(&[]);
    let user = server.user();
    user.start_job("app");
    user.donjon(&["stop", "app"]).ok();

    let tree = fs::read_dir(server.machine.home().join("cache/trees")).unwrap().next().unwrap();
    let image = tree.unwrap().path().join("root").join(donjon_host::bundle::IMAGE);
    let genuine = fs::read(&image).unwrap();
    fs::set_permissions(&image, fs::Permissions::from_mode(0o700)).unwrap();
    // With a byte more it still runs.
    fs::write(&image, [&genuine[..], b"!"].concat()).unwrap();
    let run = user.run(&["job.erl", "hello"]).fails(3, "measurement");
    assert_eq!(run.stdout, "");
    user.start("app", &[]).fails(3, "measurement");
    user.donjon(&["deploy", "app", "job.erl"]).fails(3, "measurement");

    user.donjon(&["stop", "app"]).ok();
    fs::write(&image, genuine).unwrap();
    user.start("app", &[]).ok();
    user.assert_answers("app");
}

#[test]
fn another_enclave_of_the_same_owner_is_refused() {
    let (server, swapping) = (Server::new(&[]), Arc::new(AtomicBool::new(false)));
    let (mut user, swaps) = (server.user(), swapping.clone());
    user.address = relay::in_front_of(server.address(), move |client| {
        let mut request = read_frame(client, MAX_HOST_MESSAGE).ok()?;
        if let (HostRequest::Connect { name, .. }, true) = (&mut request, swaps.load(SeqCst)) {
            *name = "staging".parse().unwrap();
        }
        Some(frame(&request))
    });
    user.start_job("prod");
    user.start_job("staging");
    user.assert_answers("prod");

    swapping.store(true, SeqCst);
    user.donjon(&["call", "prod", "job:jot", "\"secret\""]).fails(3, "refused");
    assert_eq!(user.donjon(&["call", "staging", "job:recall"]).json(), "enoent");
}
