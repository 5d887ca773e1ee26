//! A backup brings keys back, and no grant that has been taken away since.

use std::process::Command;

use donjon_tests::{Machine, Outcome};

#[test]
fn restoring_a_backup_revives_no_grant() {
    let owner = Machine::default();
    let sh = |script: &str| {
        Outcome::of(Command::new("sh").args(["-ec", script]).current_dir(owner.path("")), b"").ok()
    };
    let sign_as = |caller: &str, label: &str| {
        let (machine, socket) =
            (Machine::default(), owner.path("home/enclaves/keys/callers/socket"));
        machine.line(&format!("connect keys {socket} --token {}", owner.path(caller))).ok();
        machine.line(&format!("key sign {label} /etc/hosts --out signature")).status
    };
    owner.line("start keys --name keys").ok();
    for label in ["a", "b"] {
        owner.line(&format!("key gen {label} --type p256")).ok();
    }
    for caller in ["revoked", "narrowed", "kept"] {
        owner.line(&format!("grant keys {caller} --allow sign:* --out {caller}")).ok();
    }
    owner.line("stop keys").ok();
    sh("cp -a home/enclaves/keys/sealed backup");
    owner.line("start keys --name keys").ok();
    owner.line("revoke keys revoked").ok();
    owner.line("grant keys narrowed --allow sign:a --out narrower").ok();

    owner.line("stop keys").ok();
    sh("rm -r home/enclaves/keys/sealed; cp -a backup home/enclaves/keys/sealed");
    owner.line("start keys --name keys").fails(3, "older copy");
    owner.line("unlock keys --restore").fails(0, "`revoked`").fails(0, "`narrowed`");
    assert_eq!([sign_as("revoked", "a"), sign_as("narrowed", "a")], [3, 3]);
    assert_eq!(
        [sign_as("narrower", "a"), sign_as("narrower", "b"), sign_as("kept", "b")],
        [0, 3, 0]
    );
}
