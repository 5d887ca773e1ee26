//! A backup brings keys back, and no grant that has been taken away since.

use std::process::Command;

use donjon_client::Options;
use donjon_protocol::session::Request;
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

const BACK_UP: &str = "cp -a home/enclaves/keys/sealed backup";
const PUT_BACK: &str = "rm -r home/enclaves/keys/sealed; cp -a backup home/enclaves/keys/sealed";

fn sh(owner: &Machine, script: &str) {
    Outcome::of(Command::new("sh").args(["-ec", script]).current_dir(owner.path("")), b"").ok();
}

/// A running store, and a backup of it with a grant for `nginx`.
fn backed_up() -> Machine {
    let owner = Machine::default();
    owner.line("start keys --name keys").ok();
    owner.line("grant keys nginx --allow sign:* --out token").ok();
    owner.line("stop keys").ok();
    sh(&owner, BACK_UP);
    owner.line("start keys --name keys").ok();
    owner
}

fn put_back(owner: &Machine) {
    owner.line("stop keys").ok();
    sh(owner, PUT_BACK);
    owner.line("start keys --name keys").fails(3, "older copy");
}

#[test]
fn any_command_notes_the_grants_and_a_restore_without_a_list_says_so() {
    let owner = backed_up();
    // As under 0.1.0, which kept no list.
    owner.line("revoke keys nginx").ok();
    sh(&owner, "rm home/enclaves/keys/grants");
    owner.line("key list").ok();
    put_back(&owner);
    owner.line("unlock keys --restore").fails(0, "`nginx` in this state was revoked");

    put_back(&owner);
    sh(&owner, "rm home/enclaves/keys/grants");
    owner.line("unlock keys --restore").fails(0, "run `donjon revoke keys nginx`");
}

#[test]
fn a_revocation_by_a_program_outlasts_a_restore() {
    // A client takes its home from the environment, so this test runs itself as the program.
    const ROLE: &str = "DONJON_TEST_AS_PROGRAM";
    if std::env::var_os(ROLE).is_some() {
        let mut client = Options::as_owner("keys").connect().unwrap();
        let revoke = Request::Revoke("nginx".parse().unwrap());
        return client.with_session(|session| session.command(revoke)).unwrap();
    }
    let owner = backed_up();
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args(["--exact", std::thread::current().name().unwrap()]);
    Outcome::of(program.env(ROLE, "1").env("DONJON_HOME", owner.home()), b"").ok();
    put_back(&owner);
    owner.line("unlock keys --restore").ok();
    assert!(!owner.line("grants keys").ok().contains("nginx"));
}

#[test]
fn a_list_that_is_older_than_the_state_gives_no_grant_back() {
    let owner = backed_up();
    // Another of the owner's machines replaces the token, and this one does not see that.
    sh(&owner, "cp home/enclaves/keys/mark home/enclaves/keys/grants .");
    owner.line("grant keys nginx --allow sign:web --out token").ok();
    let grants = owner.line("grants keys --json").json();
    sh(&owner, "cp mark grants home/enclaves/keys");
    owner.line("unlock keys --restore").ok();
    assert_eq!(owner.line("grants keys --json").json(), grants);
}

#[test]
fn a_restore_that_fails_halfway_is_completed_by_the_next_command() {
    let owner = backed_up();
    owner.line("revoke keys nginx").ok();
    put_back(&owner);
    // The list is first read just after the backup's mark has been kept.
    sh(&owner, "mv home/enclaves/keys/grants list; mkdir home/enclaves/keys/grants");
    owner.line("unlock keys --restore").fails(1, "grants");
    sh(&owner, "rmdir home/enclaves/keys/grants; mv list home/enclaves/keys/grants");
    assert!(!owner.line("grants keys").ok().contains("nginx"));
}

#[test]
fn a_restore_is_logged_and_names_the_keys_that_it_leaves() {
    let owner = Machine::default();
    owner.line("start keys --name keys").ok();
    owner.line("key gen deleted --type p256").ok();
    owner.line("stop keys").ok();
    sh(&owner, BACK_UP);
    owner.line("key delete deleted").ok();
    owner.line("key gen newer --type p256").ok();
    put_back(&owner);
    owner.line("unlock keys --restore").fails(0, "has the key `deleted`; any key that was deleted");
    owner.line("unlock keys").ok();
    let log = owner.line("audit keys --json").json();
    let restores = log.as_array().unwrap().iter().filter(|it| it["operation"] == "restore");
    assert_eq!(Vec::from_iter(restores.map(|it| &it["count"])), [1], "{log}");
}
