//! A core that never answers its FUSE connection can still be stopped, and none gets round the
//! sealed folder.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use donjon_protocol::control::{Ask, Reply};
use donjon_protocol::identity::Limits;
use donjon_test_needs::needs;
use donjon_tests::{eventually, is_alive, kill};

use crate::rig::{Host, Puppet, Rig};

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

#[needs(root)]
#[test]
fn a_workload_that_holds_the_connection_and_waits_on_it_ends_with_the_launcher() {
    for host in Host::all() {
        let rig = Rig::on(host, Limits::default());
        let (child, id) = rig.init.child();
        let processes = [rig.host_pid(id), rig.keeper_pid()];
        deadlock(&rig, &child, child.open("/data", libc::O_PATH));
        kill(rig.launcher.pid());
        eventually("all processes end", || (!processes.into_iter().any(is_alive)).then_some(()));
    }
}

#[test]
fn a_core_that_waits_on_its_own_mount_is_stopped() {
    let stop_timeout = Some(std::time::Duration::from_secs(1));
    let rig = Rig::on(Host::Tester, Limits { stop_timeout, ..Limits::default() });
    let processes = [rig.core_pid(), rig.host_pid(1), rig.keeper_pid()];
    let folder = rig.init.hand_over(rig.init.open("/data", libc::O_PATH));
    deadlock(&rig, &rig.core, rig.core.obey("take", Some(folder.as_fd())));
    let Rig { launcher, .. } = rig;
    assert_eq!(launcher.terminate(), Some(1));
    assert!(!processes.into_iter().any(is_alive));
}

#[test]
fn a_core_that_hangs_in_its_exit_is_killed() {
    let rig = Rig::default();
    let core = rig.core_pid();
    rig.ask(&Ask::Exiting);
    eventually("it has ended", || (!is_alive(core)).then_some(()));
}

#[test]
fn a_strangers_core_is_lent_no_descriptor_of_its_sealed_files() {
    let (rig, file) = (Rig::default(), || String::from("own"));
    assert!(matches!(rig.ask(&Ask::Truncate { file: file(), length: 8 }), (Reply::Done, None)));
    let refusal = rig.ask(&Ask::Lend { file: file() });
    assert!(matches!(refusal, (Reply::Failed { errno: libc::EPERM }, None)), "{refusal:?}");
}
