//! `donjon shell`.

use donjon_tests::{Outcome, free_port};

use crate::farm::Owner;

pub fn session(user: &Owner, name: &str, typed: &str) -> Outcome {
    Outcome::of(&mut user.command(&["shell", name]), typed.as_bytes())
}

#[test]
fn the_shell_is_the_owners_alone() {
    let (owner, caller) = (Owner::default(), Owner::default());
    let address = format!("127.0.0.1:{}", free_port());
    owner.line(&format!("start beam --name a --listen {address}")).ok();
    let typed = "X = 6 *\r\n7.\n1 / 0.\nio:format(\"~ts~n\", [[233, $!]]).\npersistent_term:put(<<\"x\">>, X).";
    let shown = session(&owner, "a", typed).ok();
    assert!(["42", "arithmetic", "é!"].iter().all(|it| shown.contains(it)), "{shown}");

    session(&owner, "a", &"1".repeat((1 << 20) + 1)).fails(1, "larger than 1M");

    let token = caller.path("token");
    owner.line(&format!("grant a friend --allow call:* call:persistent_term:* --out {token}")).ok();
    let host = owner.host_key();
    caller.line(&format!("connect a {address} --token {token} --trust-simulated {host}")).ok();
    session(&caller, "a", "persistent_term:put(<<\"x\">>, 0).\n").fails(3, "owner");
    caller.line("expel a").fails(1, "no cluster");
    // The node has outlived the end of the owner's input, too.
    assert_eq!(caller.line(r#"call a persistent_term:get "x""#).ok(), "42");

    owner.file("fixed.erl", "-module(fixed).\n-export([one/0]).\none() -> 1.\n");
    owner.line("start beam --name pinned --pin fixed.erl").ok();
    session(&owner, "pinned", "1.\n").fails(3, "pinned");
    owner.line("join pinned a").fails(3, "pinned");
}
