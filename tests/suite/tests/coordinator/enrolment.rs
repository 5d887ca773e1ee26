//! An enclave gains, changes and loses its coordinator.

use std::fs;

use donjon_tests::{CoordinatorHost, Machine, eventually, free_port, kill};

use crate::rig::{Rig, copy};

#[test]
fn a_key_store_here_boots_by_its_coordinator_and_is_forgotten_with_rm() {
    let owner = Machine::default();
    let coordinator = CoordinatorHost::of(&[&owner]);
    let start = format!("start keys --name keys --coordinator {}", coordinator.name());
    owner.line(&start).ok();
    owner.line("key gen web --type p256").ok();
    let first = owner.pid("keys");
    kill(first);
    assert!(owner.line("key list").ok().contains("web"));
    owner.line("stop keys").ok();
    owner.line("logs keys").ok();
    owner.line(&start).ok();
    assert_eq!(owner.line("status keys --json").json()["coordinator"], coordinator.name());
    assert_eq!(coordinator.metric("unlocks_total"), 4);

    let records = coordinator.machine.home().join("coordinator");
    let stored = fs::read(fs::read_dir(&records).unwrap().next().unwrap().unwrap().path()).unwrap();
    let (name, key) = (b"keys".to_vec(), owner.owner_key().public_key().0.to_vec());
    for clear in [name, key] {
        assert!(!stored.windows(clear.len()).any(|it| it == clear));
    }
    owner.line("rm keys --force").ok();
    assert_eq!(fs::read_dir(&records).unwrap().count(), 0);
    owner.line(&start).ok();
}

#[test]
fn a_mistake_is_named_before_anything_starts_or_stops() {
    let (owner, stranger) = (Machine::default(), Machine::default());
    let coordinator = CoordinatorHost::of(&[&owner]);
    let (name, key, address) = (coordinator.name(), coordinator.key(), &coordinator.address);
    let script = owner.file("a.lua", "return {}");
    let start =
        |machine: &Machine, options: String| machine.line(&format!("start lua --name a {options}"));
    start(&owner, format!("--coordinator {address}")).fails(2, "whoami --coordinator");
    start(&owner, format!("--coordinator {name} --pin {script}"))
        .fails(2, "does not go with --pin");
    owner.line(&format!("run --coordinator {name} {script}")).fails(2, "for a named enclave");
    start(&stranger, format!("--coordinator {name}")).fails(3, "is not in its file of users");
    start(&owner, format!("--coordinator {}@{address}", owner.whoami()))
        .fails(3, &format!("has the key {key}"));
    assert_eq!(owner.line("ps --json").ok(), "[]");

    start(&owner, String::new()).ok();
    let (core, nowhere) =
        (owner.pid("a"), format!("--coordinator {key}@127.0.0.1:{}", free_port()));
    owner.line(&format!("upgrade a {nowhere}")).fails(1, "cannot reach the coordinator");
    start(&owner, format!("--coordinator {name}")).fails(1, "donjon upgrade a");
    assert_eq!(owner.pid("a"), core);
}

#[test]
fn the_bundle_and_the_disk_from_before_enrolment_are_refused() {
    let mut rig = Rig::unenrolled();
    rig.keep("before");
    fs::copy(rig.owner.path("bundle"), rig.owner.path("old")).unwrap();
    rig.upgrade(&format!("--coordinator {}", rig.coordinator.name()));
    rig.owner.line("unlock bank").fails(0, "for `teller`");
    assert_eq!(rig.add(), 2);
    rig.owner.line("grant bank later --allow call:* --out token").ok();
    rig.keep("newest");

    rig.reboot_from("before");
    rig.is_locked("another measurement");
    rig.owner.line("unlock bank").fails(3, "older copy");
    // The old bundle does open its old disk.
    rig.host.launch(&rig.owner.path("old"));
    rig.host.await_state("running");
    rig.caller.line("call bank balance").fails(3, "from before its coordinator was added");
    rig.connect_caller(&Machine::default(), &rig.host)
        .fails(3, "replaced before this token was made");
    rig.owner.line("call bank balance").fails(3, "another --coordinator");

    rig.host.kill();
    copy(rig.host.machine.path("newest"), rig.host.sealed());
    rig.host.launch(&rig.owner.path("old"));
    rig.host.await_state("locked");
    rig.reboot();
    assert_eq!(rig.balance(), 2);
}

#[test]
fn no_upgrade_is_a_chance_to_roll_back() {
    let mut rig = Rig::enrolled();
    let next = CoordinatorHost::of(&[&rig.owner]);
    for options in
        ["--memory 900M", &format!("--coordinator {}", next.name()), "--coordinator none"]
    {
        rig.keep("older");
        rig.reboot();
        let balance = rig.add();
        rig.keep("newest");
        rig.upgrade(options);
        rig.reboot_from("older");
        rig.owner.line("unlock bank").fails(3, "that the coordinator has recorded");
        rig.reboot_from("newest");
        rig.owner.line("unlock bank").ok();
        rig.reboot();
        assert_eq!(rig.balance(), balance);
    }
    for left in [&rig.coordinator, &next] {
        assert_eq!(fs::read_dir(left.machine.home().join("coordinator")).unwrap().count(), 0);
    }
}

#[test]
fn a_new_sealing_key_needs_no_owner_if_the_policy_accepts_the_host() {
    let mut rig = Rig::enrolled();
    let (first, second) = (rig.host.machine.host_key(), Machine::default());
    rig.host.kill();
    fs::copy(rig.host.machine.home().join("host.key"), rig.owner.path("first")).unwrap();
    let move_to = |rig: &mut Rig, key: &std::path::Path| {
        rig.host.kill();
        fs::copy(key, rig.host.machine.home().join("host.key")).unwrap();
        rig.reboot();
    };
    rig.owner.file("policy", format!("simulated_hosts = ['{first}', '{}']", second.host_key()));
    move_to(&mut rig, &second.home().join("host.key"));
    eventually("it is refused", || {
        rig.coordinator.log().contains("a host that is not trusted").then_some(())
    });
    rig.host.await_state("locked");

    let first = rig.owner.path("first");
    move_to(&mut rig, first.as_ref());
    rig.connect(&rig.owner, &rig.host, "--policy policy").ok();
    move_to(&mut rig, &second.home().join("host.key"));
    rig.host.await_state("running");
    assert_eq!(rig.owner.line("call bank add").ok(), "2");
}

#[test]
fn with_unlock_owner_the_coordinator_only_vouches_for_the_state() {
    let owner = Machine::default();
    let coordinator = CoordinatorHost::of(&[&owner]);
    let options = format!("--unlock owner --coordinator {}", coordinator.name());
    let mut rig = Rig::with(owner, coordinator, &options);
    rig.reboot();
    rig.is_locked("waits for its owner");
    rig.owner.line("unlock bank").ok();
    donjon_tests::signal(rig.host.core(), "STOP");
    copy(rig.host.sealed(), rig.host.machine.path("older"));
    donjon_tests::signal(rig.host.core(), "CONT");
    assert_eq!(rig.add(), 2);
    rig.reboot_from("older");
    rig.owner.line("unlock bank").fails(3, "that the coordinator has recorded");
    assert!(!rig.coordinator.log().contains("has the key"));
}

#[test]
fn a_server_connects_an_enclave_and_a_removed_user_gets_no_key() {
    let (owner, server, address) =
        (Machine::default(), Machine::default(), format!("127.0.0.1:{}", free_port()));
    let coordinator = CoordinatorHost::of(&[&owner]);
    let users = server.file("users", owner.whoami());
    let _server = server.daemon(&["serve", "--listen", &address, "--users", &users]);
    let host = format!("--on {address} --trust-simulated {}", server.host_key());
    owner.line(&format!("start tls --name front {host} --coordinator {}", coordinator.name())).ok();
    owner.line("key gen web --type p256 --in front").ok();
    owner.line("stop front").ok();

    coordinator.machine.file("users", "");
    owner.line("upgrade front").fails(3, "is not in its file of users");
    owner.line("start tls --name front").fails(3, "is not in its file of users");
    coordinator.machine.file("users", format!("\u{feff}{}\r\n", owner.whoami()));
    eventually("it is unlocked", || (owner.ps_entry("front")["state"] == "running").then_some(()));
    assert!(owner.line("key list --in front").ok().contains("web"));
}

#[test]
fn a_restore_keeps_the_coordinator_and_removing_the_old_copy_leaves_the_new_one_enrolled() {
    let (owner, elsewhere) = (Machine::default(), Machine::default());
    let coordinator = CoordinatorHost::of(&[&owner]);
    owner.line("start keys --name keys").ok();
    owner.line("backup keys --out early").ok();
    owner.line(&format!("upgrade keys --coordinator {}", coordinator.name())).ok();
    owner.line("restore keys early --force").ok();
    assert_eq!(owner.line("status keys --json").json()["coordinator"], coordinator.name());
    owner.line("backup keys --out late").ok();

    elsewhere.whoami();
    fs::copy(owner.home().join("owner.pem"), elsewhere.home().join("owner.pem")).unwrap();
    elsewhere.line(&format!("restore keys {} --force", owner.path("late"))).ok();
    owner.line("rm keys --force").fails(0, "another machine has restored");
    elsewhere.line("stop keys").ok();
    elsewhere.line("start keys --name keys").ok();
}
