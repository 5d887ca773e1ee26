//! The coordinator cannot be reached, for a while or for good.

use std::fs;

use donjon_admin::Opening;
use donjon_protocol::keys::Scheme;
use donjon_protocol::session::Request;
use donjon_tests::{CoordinatorHost, Machine, eventually};

use crate::rig::Rig;

#[test]
fn a_change_waits_out_a_restart_and_a_boot_waits_as_locked() {
    let mut rig = Rig::enrolled();
    rig.coordinator.kill();
    let status = rig.owner.line("status bank").ok();
    assert!(status.contains("cannot be reached"), "{status}");
    let Rig { coordinator, caller, .. } = &mut rig;
    std::thread::scope(|scope| {
        let change = scope.spawn(|| caller.line("call bank add"));
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert!(!change.is_finished());
        coordinator.start();
        assert_eq!(change.join().unwrap().ok(), "2");
    });
    let log = rig.owner.line("logs bank").ok();
    assert!(log.contains("cannot be reached") && log.contains("in contact again"), "{log}");

    rig.coordinator.kill();
    rig.reboot();
    rig.is_locked("cannot be reached");
    rig.coordinator.start();
    rig.host.await_state("running");
    assert_eq!(rig.add(), 3);
}

#[test]
fn keys_in_use_go_on_signing_and_all_else_fails_clearly() {
    let owner = Machine::default();
    let mut coordinator = CoordinatorHost::of(&[&owner]);
    owner.line(&format!("start keys --name keys --coordinator {}", coordinator.name())).ok();
    owner.line("key gen busy --type p256").ok();
    owner.line("key gen idle --type p256").ok();
    owner.line("grant keys web --allow sign:* --out token").ok();
    let sign = |label: &str, times| {
        let mut session = owner.enclave_named("keys").open(Opening::Never).unwrap();
        (0..times).try_for_each(|_| session.sign(label, Scheme::Ecdsa, &[1; 32]).map(drop))
    };
    sign("busy", 1).unwrap();

    // The revocation is the first to meet the outage, and so waits with its change on the disk.
    let mut revoker = owner.session_with("keys");
    coordinator.kill();
    std::thread::scope(|scope| {
        let revocation = scope.spawn(|| revoker.command(Request::Revoke("web".parse().unwrap())));
        std::thread::sleep(std::time::Duration::from_millis(100));
        // This is more than one entry of the audit log covers.
        sign("busy", 600).unwrap();
        assert!(!revocation.is_finished());
        let error = revocation.join().unwrap().unwrap_err().to_string();
        assert!(
            error.contains("keeps its grant") && error.contains("cannot be reached"),
            "{error}"
        );
    });
    owner.line("key gen new --type p256").fails(1, "cannot be reached");
    assert!(sign("idle", 1).unwrap_err().to_string().contains("cannot be put on record"));
    sign("busy", 1).unwrap();

    coordinator.start();
    sign("idle", 1).unwrap();
    owner.line("stop keys").ok();
    owner.line("start keys --name keys").ok();
    assert!(!owner.line("key list").ok().contains("new"));
    assert!(owner.line("grants keys").ok().contains("web"));
    owner.line("audit keys").ok();
}

#[test]
fn the_owner_unlocks_without_it_and_nothing_is_acknowledged_until_it_has_judged() {
    let mut rig = Rig::enrolled();
    rig.keep_two_states();
    rig.coordinator.kill();
    rig.reboot_from("older");
    rig.owner.line("unlock bank").fails(0, "stores no change without it");
    assert_eq!(rig.balance(), 1);
    rig.caller.line("call bank add").fails(1, "cannot be reached");
    rig.coordinator.start();
    rig.is_locked("older copy");

    rig.coordinator.kill();
    rig.reboot_from("newest");
    rig.owner.line("unlock bank --restore").ok();
    rig.coordinator.start();
    eventually("it has a term", || (rig.coordinator.metric("records_total") > 0).then_some(()));
    assert_eq!(rig.add(), 3);
}

#[test]
fn the_owner_goes_on_when_it_is_lost_for_good() {
    let mut rig = Rig::enrolled();
    rig.owner.line("backup bank --out backup").ok();

    // Its records are lost, and its key is not.
    rig.coordinator.kill();
    fs::remove_dir_all(rig.coordinator.machine.home().join("coordinator")).unwrap();
    rig.coordinator.start();
    assert!(rig.owner.line("status bank").ok().contains("is not enrolled"));
    rig.owner.line("unlock bank").ok();
    assert_eq!(rig.add(), 2);
    rig.reboot();
    assert_eq!(rig.add(), 3);

    rig.coordinator.kill();
    let next = CoordinatorHost::of(&[&rig.owner]);
    rig.upgrade(&format!("--coordinator {}", next.name()));
    rig.owner.line("unlock bank").fails(0, "is not fenced");
    rig.reboot();
    assert_eq!(rig.add(), 4);

    let elsewhere = Machine::default();
    elsewhere.whoami();
    fs::copy(rig.owner.home().join("owner.pem"), elsewhere.home().join("owner.pem")).unwrap();
    let restore = format!("restore bank {} --force", rig.owner.path("backup"));
    elsewhere.line(&restore).fails(1, "--coordinator names another");
    elsewhere.line(&format!("{restore} --coordinator none")).ok();
    assert_eq!(elsewhere.line("call bank balance").ok(), "1");
}

#[test]
fn not_even_a_sync_with_nothing_to_write_succeeds_before_the_boot_is_on_record() {
    let owner = Machine::default();
    let mut coordinator = CoordinatorHost::of(&[&owner]);
    owner.line(&format!("start beam --name db --coordinator {}", coordinator.name())).ok();
    owner.file(
        "db.erl",
        r#"-module(db).
        -export([sync/0]).
        sync() -> {ok, File} = file:open("log", [read, raw]), file:sync(File)."#,
    );
    owner.line("deploy db db.erl").ok();
    owner.line(r#"call db file:write_file "log" "entry""#).ok();
    owner.line("stop db").ok();
    coordinator.kill();
    owner.line("start beam --name db").fails(1, "cannot be reached");
    owner.line("unlock db").ok();
    assert_eq!(owner.line("call db db:sync").ok(), r#"["error","eio"]"#);
    coordinator.start();
    eventually("it is on record", || (coordinator.metric("records_total") > 0).then_some(()));
    owner.line("status db").ok();
    assert_eq!(owner.line("call db db:sync").ok(), r#""ok""#);
}
