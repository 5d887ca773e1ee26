//! Members on one machine: releases in embedded mode, on the oldest OTP and the newest.

use donjon_test_needs::needs;
use donjon_tests::{platform, release};
use serde_json::json;

use crate::farm::Owner;
use crate::nodes::assert_distribution_works;

/// Each has a node name and a cookie of its own, which the cluster overrules.
fn two_releases_form_a_cluster(names: [&str; 2]) {
    let [first, second] = names.map(release);
    let owner = Owner::default();
    owner.line(&format!("start beam --name a --runtime {first}")).ok();
    owner.line(&format!("start beam --name b --runtime {second} --join a")).ok();
    for (name, tarball) in [("a", first), ("b", second)] {
        owner.line(&format!("deploy {name} {tarball}")).ok();
        owner.equip(name);
        assert_eq!(owner.eval(name, "code:get_mode()"), "embedded");
    }
    owner.await_mesh(&["a", "b"]);
    assert_distribution_works(&owner, &["a", "b"]);
    assert!(crate::shell::session(&owner, "a", "nodes().\n").ok().contains("[b@donjon]"));

    owner.line("expel b").ok();
    owner.await_peers("a", &[]);
    assert_eq!(owner.eval("b", "[node() | nodes()]"), json!(["b@donjon"]));
}

#[needs(releases)]
#[test]
fn rebar3_meets_mix_on_the_oldest_otp() {
    two_releases_form_a_cluster(["shop-debian-erts", "ledger-debian-erts"]);
}

#[needs(releases, newest_otp)]
#[test]
fn rebar3_meets_mix_on_the_newest_otp() {
    two_releases_form_a_cluster(["shop-newest-erts", "ledger-newest-erts"]);
}

#[test]
fn members_on_one_machine_need_no_address_and_outlive_a_restart_of_the_runtime() {
    let owner = Owner::default();
    owner.line("start beam --name a").ok();
    owner.equip("a");
    owner.line("start beam --name b --join a").ok();
    owner.equip("b");
    owner.await_mesh(&["a", "b"]);
    let launched_as = platform().options().get(1).copied().unwrap_or("process");
    assert_eq!(owner.ps_entry("b")["platform"], launched_as);

    let creation = "rpc:call(b@donjon, erlang, system_info, [creation])";
    let before = owner.eval("a", creation);
    owner.eval("a", "erpc:cast(b@donjon, init, restart, [])");
    donjon_tests::eventually("b is back", || {
        Some(owner.eval("a", creation)).filter(|now| now.is_number() && *now != before)
    });
    // Distribution is up before the boot is through.
    donjon_tests::eventually("b takes calls", || {
        (owner.line("call b erlang:node").status == 0).then_some(())
    });
    owner.await_mesh(&["a", "b"]);

    owner.line("rm b").ok();
    assert_eq!(owner.members("a"), ["a"]);
}
