//! A core that never answers its FUSE connection can still be stopped.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use donjon_protocol::control::Ask;
use donjon_tests::{eventually, is_alive};

use crate::rig::{Puppet, Rig};

/// Leaves `victim` waiting for the answer to a request that has been read, which no signal ends.
/// It holds the only descriptor of the connection.
fn deadlock(rig: &Rig, victim: &Puppet, folder: i64) {
    const INIT: u32 = 26;
    let mut connection = File::from(rig.ask(&Ask::Volume).1.unwrap());
    let mut request = vec![0; 1 << 20];
    assert!(connection.read(&mut request).unwrap() > 0 && request[4..8] == INIT.to_ne_bytes());
    // A header with the request's number, and then the version 7.22 and no features.
    let words = |words: &[u32]| words.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>();
    let reply = [&words(&[40, 0]), &request[8..16], &words(&[7, 22, 0, 0, 0, 4096])].concat();
    connection.write_all(&reply).unwrap();

    assert!(victim.obey("take", Some(connection.as_fd())) >= 0);
    victim.tell(&format!("call {} {folder} @", libc::SYS_fstatfs), None);
    assert!(connection.read(&mut request).unwrap() > 0);
}

#[test]
fn a_workload_that_holds_the_connection_and_waits_on_it_is_ended() {
    let rig = Rig::named();
    let (child, id) = rig.init.child();
    rig.ask(&Ask::Workload(Some(id)));
    let pid = rig.instance.workload_pid().unwrap();
    deadlock(&rig, &child, child.open("/data", libc::O_PATH));
    rig.instance.kill_after(Duration::ZERO);
    eventually("the workload ends", || (!is_alive(pid)).then_some(()));
}
