//! A host brings back older state, or runs two copies.

use std::fs;

use donjon_tests::{Machine, eventually, is_alive, signal};

use crate::rig::{Rig, copy};

#[test]
fn an_older_disk_never_runs_though_the_owner_has_not_seen_the_newer_one() {
    let mut rig = Rig::enrolled();
    // The owner's machine takes no part until the end.
    rig.keep_two_states();
    rig.reboot_from("older");
    rig.host.await_state("locked");
    rig.caller.line("call bank balance").fails(3, "locked");
    assert!(rig.coordinator.log().contains("refused `bank`"), "{}", rig.coordinator.log());
    assert_eq!(rig.coordinator.metric("older_states_total"), 1);
    rig.reboot_from("newest");
    assert_eq!(rig.balance(), 2);

    rig.reboot_from("older");
    rig.is_locked("older copy");
    rig.owner.line("call bank balance").fails(3, "unlock bank --restore");
    rig.owner.line("unlock bank").fails(3, "that the coordinator has recorded");
    rig.owner.line("unlock bank --restore").ok();
    rig.reboot();
    assert_eq!(rig.balance(), 1);
    rig.reboot_from("newest");
    rig.is_locked("older copy");
}

#[test]
fn a_write_that_the_disk_drops_within_a_boot_is_missed() {
    let mut rig = Rig::enrolled();
    let core = rig.host.core();
    signal(core, "STOP");
    copy(rig.host.sealed(), rig.host.machine.path("older"));
    signal(core, "CONT");
    assert_eq!(rig.add(), 2);
    rig.reboot_from("older");
    rig.is_locked("older copy");
}

#[test]
fn a_revoked_token_stays_revoked() {
    let mut rig = Rig::enrolled();
    rig.keep("granted");
    rig.reboot();
    rig.owner.line("revoke bank teller").ok();
    rig.reboot();
    rig.caller.line("call bank add").fails(3, "revoked");
    rig.reboot_from("granted");
    rig.is_locked("older copy");
    rig.owner.line("unlock bank --restore").fails(0, "stays so");
    rig.caller.line("call bank add").fails(3, "revoked");
}

#[test]
fn a_second_copy_fences_the_first() {
    let rig = Rig::enrolled();
    let (mut second, other_caller, first) =
        (rig.host.twin(Machine::default()), Machine::default(), rig.host.core());
    signal(first, "STOP");
    copy(rig.host.sealed(), second.sealed());
    second.launch(&rig.owner.path("bundle"));
    rig.connect_caller(&other_caller, &second).ok();
    assert_eq!(other_caller.line("call bank add").ok(), "2");

    signal(first, "CONT");
    assert_ne!(rig.caller.line("call bank add").status, 0);
    rig.is_locked("older copy");
    assert!(rig.coordinator.log().contains("fenced a copy of `bank`"));
    assert_eq!(other_caller.line("call bank add").ok(), "3");

    // A copy that nobody uses ends too.
    let (mut third, idle) = (rig.host.twin(Machine::default()), second.core());
    signal(idle, "STOP");
    copy(second.sealed(), third.sealed());
    third.launch(&rig.owner.path("bundle"));
    third.await_state("running");
    signal(idle, "CONT");
    second.await_state("locked");
}

#[test]
fn a_host_that_has_lost_the_state_gets_no_empty_one() {
    let mut rig = Rig::enrolled();
    rig.keep("newest");
    fs::remove_dir_all(rig.host.sealed()).unwrap();
    rig.reboot();
    // Only the coordinator knows that there was state.
    fs::remove_file(rig.owner.home().join("enclaves/bank/mark")).unwrap();
    rig.owner.line("unlock bank").fails(3, "the coordinator has recorded other state");
    rig.reboot_from("newest");
    assert_eq!(rig.balance(), 1);
}

#[test]
fn a_coordinator_that_is_restored_from_a_backup_catches_up() {
    let mut rig = Rig::enrolled();
    let (records, backup) =
        (rig.coordinator.machine.home(), rig.coordinator.machine.path("backup"));
    rig.keep("older");
    copy(&records, &backup);
    rig.reboot();
    assert_eq!(rig.add(), 2);
    let restore = |rig: &mut Rig| {
        rig.coordinator.kill();
        copy(&backup, &records);
        rig.coordinator.start();
    };

    // From an enclave that runs.
    let core = rig.host.core();
    restore(&mut rig);
    eventually("it catches up", || (rig.coordinator.metric("catch_ups_total") == 1).then_some(()));
    assert_eq!(rig.add(), 3);
    assert!(is_alive(core));
    rig.keep("newest");
    rig.reboot_from("older");
    rig.is_locked("older copy");

    // From one that boots.
    rig.host.kill();
    restore(&mut rig);
    rig.reboot_from("newest");
    assert_eq!(rig.balance(), 3);
    assert!(rig.coordinator.log().contains("had lost records"));
    rig.owner.line("call bank balance").ok();

    // If the older disk comes first, only the owner can tell.
    rig.host.kill();
    restore(&mut rig);
    rig.reboot_from("older");
    rig.owner.line("call bank balance").fails(3, "that its owner has seen");
}

#[test]
fn a_backup_is_restored_on_purpose_and_the_state_before_it_does_not_come_back() {
    let mut rig = Rig::enrolled();
    rig.owner.line("backup bank --out backup").ok();
    assert_eq!(rig.add(), 2);
    rig.keep("before");
    rig.reboot();
    rig.owner.line("restore bank backup --force").ok();
    rig.reboot();
    assert_eq!(rig.balance(), 1);
    rig.reboot_from("before");
    rig.is_locked("no key for this state");
}
