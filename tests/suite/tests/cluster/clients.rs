//! Programs that act as the owner replicate their changes.

use std::process::Command;

use donjon_client::{KeyType, Options};
use donjon_protocol::crypto::Secret;
use donjon_protocol::grant::Grant;
use donjon_protocol::keys::{NewKey, Usage};
use donjon_protocol::session::Request;
use donjon_tests::{Outcome, built, checkout};

use crate::changes::{holdings, pair, without};

#[test]
fn a_key_that_the_c_client_puts_in_place_reaches_every_replica() {
    let owner = pair();
    owner.file("owner.c", include_str!("owner.c"));
    let (include, library) = (checkout().join("include"), built("libdonjon.so"));
    owner
        .sh(&format!("cc -Wall -Werror -I'{}' owner.c '{library}' -o owner", include.display()))
        .ok();
    owner.sh(&format!("ln -s '{library}' libdonjon.so")).ok();
    let run = || {
        let mut program = Command::new(owner.path("owner"));
        program.env("DONJON_HOME", owner.home()).env("LD_LIBRARY_PATH", owner.path(""));
        Outcome::of(&mut program, b"")
    };
    let keys = || ["a", "b"].map(|name| owner.session_with(name).keys().unwrap());

    owner.line("key gen old --type p256 --in a").ok();
    run().ok();
    let [in_a, in_b] = keys();
    assert_eq!(Vec::from_iter(in_a.iter().map(|key| key.key_type)), [KeyType::Ed25519]);
    assert_eq!(in_a, in_b);
    owner.line("sync b").ok();
    assert_eq!(keys(), [in_a, in_b]);

    without(&owner, "b", || _ = run().fails(1, "the change missed 1 of the members:\n  b: "));
    owner.line("sync b").ok();
    assert_eq!(keys(), [[], []]);
}

#[test]
fn grants_and_keys_that_the_rust_client_changes_reach_every_replica() {
    // A client takes its home from the environment, so this test runs itself as the program.
    const ROLE: &str = "DONJON_TEST_AS_PROGRAM";
    if std::env::var_os(ROLE).is_some() {
        let mut client = Options::as_owner("b").connect().unwrap();
        client.generate_key("new", KeyType::P256).unwrap();
        let (caller, key) = ("apache".parse().unwrap(), Secret::random().public_key());
        let grant = Grant { caller, key, permits: vec!["sign:*".parse().unwrap()] };
        let changed = client.with_session(|session| {
            session.command(Request::Grant(grant))?;
            session.command(Request::Revoke("nginx".parse().unwrap()))?;
            let usage = Usage { sign: false, ..Usage::ANY };
            session.generate_key(NewKey { usage: Some(usage), .."mute".into() }, KeyType::P256)?;
            session.delete_key("web")
        });
        return drop(changed.unwrap());
    }
    let owner = pair();
    owner.line("grant a nginx --allow sign:* --out token").ok();
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args(["--exact", std::thread::current().name().unwrap()]);
    Outcome::of(program.env(ROLE, "1").env("DONJON_HOME", owner.home()), b"").ok();
    assert_eq!(["a", "b"].map(|name| holdings(&owner, name)), ["apache local mute new"; 2]);
    owner.line("key sign new web.pub --in a --out signature").ok();
    owner.line("key sign mute web.pub --in a --out signature").fails(3, "does not let it sign");
}

#[test]
fn a_clients_change_is_made_in_another_replica_if_its_own_is_down() {
    const ROLE: &str = "DONJON_TEST_AS_PROGRAM";
    if let Some(donjon) = std::env::var_os(ROLE) {
        let mut client = Options::as_owner("b").connect().unwrap();
        Outcome::of(Command::new(donjon).args(["stop", "b"]), b"").ok();
        let missed = client.generate_key("new", KeyType::P256).unwrap_err();
        return assert!(missed.to_string().contains("missed 1 of the members"), "{missed}");
    }
    let owner = pair();
    let mut program = Command::new(std::env::current_exe().unwrap());
    program.args(["--exact", std::thread::current().name().unwrap()]);
    program.env(ROLE, owner.command(&["stop"]).get_program()).env("DONJON_HOME", owner.home());
    Outcome::of(&mut program, b"").ok();
    assert_eq!(holdings(&owner, "a"), "local new web");
}
