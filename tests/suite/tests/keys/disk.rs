//! A key store whose disk is full, or takes no writes at all.

use donjon_test_needs::needs;
use donjon_tests::{Machine, Platform, SmallDisk, eventually, is_alive, kill, platform, signal};

use crate::audit::{count, sign, with_key_and_caller};
use crate::store::Store;

/// The disk holds all of `DONJON_HOME`, and so the launcher's log too.
fn on_small_disk() -> (SmallDisk, Store) {
    let machine = Machine::default();
    let disk = SmallDisk::mount(machine.home(), "96m");
    (disk, with_key_and_caller(Store::on(machine, &[])))
}

fn launcher_of(core: u32) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{core}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().parse().unwrap()
}

#[needs(root)]
#[test]
fn a_full_disk_stops_no_signature_no_restart_and_no_command_that_reads() {
    let (disk, store) = on_small_disk();
    for _ in 0..3 {
        disk.fill();
        kill(store.machine.pid("keys"));
        let mut session = store.again("nginx");
        for _ in 0..10 {
            (0..100).for_each(|_| sign(&mut session).unwrap());
            disk.fill();
        }
    }
    assert!(count(&store, "sign") + count(&store, "may-sign") >= 3000);
    for line in ["ps", "key list", "key pub web", "grants keys", "logs keys", "whoami"] {
        store.machine.line(line).ok();
    }

    // It says so if the last entries of the audit log have not fitted.
    let stop = store.machine.line("stop keys");
    assert!(stop.status == 0 || stop.stderr.contains("No space left"), "{stop:?}");
    assert_eq!(store.machine.ps_entry("keys")["state"], "stopped");
    disk.fill();
    store.sh("donjon key sign web message --out signature").ok();
    let launcher = launcher_of(store.machine.pid("keys"));
    disk.fill();
    kill(store.machine.pid("keys"));
    let recorded = || count(&store, "sign") + count(&store, "may-sign");
    let before = recorded();
    sign(&mut store.again("nginx")).unwrap();
    if platform() == Platform::Process {
        signal(launcher, "TERM");
        eventually("the launcher ends", || (!is_alive(launcher)).then_some(()));
    }
    disk.free();
    store.sh("donjon key list").ok();
    assert!(recorded() > before);
}

#[needs(root)]
#[test]
fn a_grant_is_revoked_on_a_full_disk_and_stays_so() {
    let (disk, store) = on_small_disk();
    let mut session = store.again("nginx");
    disk.fill();
    store.sh("donjon revoke keys nginx").ok();
    sign(&mut session).unwrap_err();
    disk.free();
    kill(store.machine.pid("keys"));
    assert!(!store.sh("donjon grants keys").ok().contains("nginx"));
}

#[test]
fn a_change_that_the_host_refuses_is_absent_before_a_restart_and_after() {
    let store = with_key_and_caller(Store::start());
    let mut session = store.again("nginx");
    sign(&mut session).unwrap();
    let standing = || store.sh("donjon grants keys; donjon key list").ok();
    let (before, refusal) = (standing(), store.machine.refuse_writes("keys"));
    for change in [
        "revoke keys nginx",
        "grant keys nginx --allow sign:other --out other.token",
        "key delete web",
        "key gen new --type p256",
    ] {
        store.machine.line(change).fails(1, "cannot write");
        assert_eq!(standing(), before, "{change}");
        sign(&mut session).unwrap();
    }
    drop(refusal);
    kill(store.machine.pid("keys"));
    assert_eq!(standing(), before);
}

#[needs(root)]
#[test]
fn a_token_that_cannot_be_saved_replaces_no_grant() {
    let store = with_key_and_caller(Store::start());
    let disk = SmallDisk::mount(store.machine.path("full").into(), "1m");
    disk.fill();
    store.machine.line("grant keys nginx --allow sign:web --out full/token").fails(1, "No space");
    sign(&mut store.again("nginx")).unwrap();
}
