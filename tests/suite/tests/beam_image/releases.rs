//! Releases that know nothing of Donjon: `shop` from rebar3, and `ledger` from Mix.

use donjon_test_needs::needs;
use donjon_tests::{Machine, free_port, release};
use serde_json::json;

use crate::network::Certificates;
use crate::node::{NAME, Node};
use crate::otp::Otp;

on_both_otps!(
    run_picks_the_runtime_of_each_release needs(releases),
    a_rebar3_release_with_erts_works needs(releases),
    a_rebar3_release_without_erts_works needs(releases),
    a_mix_release_with_erts_works needs(releases),
    a_mix_release_without_erts_works needs(releases),
);

fn run_picks_the_runtime_of_each_release(otp: &Otp) {
    let machine = Machine::default();
    for (project, exit) in [("shop", "SHOP_EXIT=17"), ("ledger", "LEDGER_EXIT=17")] {
        for variant in ["erts", "bare"] {
            let tarball = otp.release(project, variant);
            let ended = machine.donjon(&["run", "--env", exit, &tarball]).fails(17, "");
            assert!(ended.stdout.contains(&format!("{project}: booted")), "{ended:#?}");
        }
    }
}

fn a_rebar3_release_with_erts_works(otp: &Otp) {
    let tarball = otp.release("shop", "erts");
    shop_works(otp, &tarball, &tarball);
}

fn a_rebar3_release_without_erts_works(otp: &Otp) {
    let tarball = otp.release("shop", "bare");
    shop_works(otp, &otp.folder, &tarball);
}

fn a_mix_release_with_erts_works(otp: &Otp) {
    let tarball = otp.release("ledger", "erts");
    ledger_works(otp, &tarball, &tarball);
}

fn a_mix_release_without_erts_works(otp: &Otp) {
    let tarball = otp.release("ledger", "bare");
    ledger_works(otp, &otp.folder, &tarball);
}

/// Deploys a release with a certificate and its settings, and checks the page that it serves.
fn serve(runtime: &str, tarball: &str, prefix: &str, settings: &str, page: &str) -> Node {
    let port = free_port();
    let node = Node::start(runtime, &["--allow-listen", &port.to_string()]);
    let certificates = Certificates::make(&node.machine);
    node.machine.file("settings.env", settings);
    let (listen, greeting) = (format!("{prefix}_PORT={port}"), format!("{prefix}_GREETING=ahoy"));
    let variables = ["--env-file", "settings.env", "--env", &listen, "--env", &greeting];
    let files = ["--file", &certificates.certificate, "--file", &certificates.key];
    node.deploy(&[&variables[..], &files, &[tarball]].concat()).ok();
    assert_eq!(certificates.curl(port).ok(), page);
    node
}

fn shop_works(otp: &Otp, runtime: &str, tarball: &str) {
    let settings = "# --env wins over this file\nSHOP_GREETING=overruled\nSHOP_SECRET='pa$$ word'\n\
                    export SHOP_ZONE=north\nSHOP_NODE=till\nSHOP_PROCESS_LIMIT=131072\n";
    let node = serve(runtime, tarball, "SHOP", settings, "ahoy from shop");
    assert_eq!(node.call("shop:otp", &[]).json(), otp.major());

    let config = node.call("shop:config", &[]).json();
    assert_eq!(
        config,
        json!({"greeting": "ahoy", "secret": "pa$$ word", "pool_size": 4, "region": "region-north"})
    );
    assert_eq!(node.call("shop:process_limit", &[]).json(), 131072);
    let name = node.call("shop:node_name", &[]).json();
    let host = name.as_str().unwrap().strip_prefix("till@").expect("the name from vm.args");

    assert_eq!(node.call("shop:priv", &[]).json(), "Welcome to the shop.");
    assert_eq!(node.call("shop:nif_add", &["40", "2"]).json(), 42);
    assert_eq!(
        node.call("shop:sha256", &[r#""abc""#]).json(),
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
    node.call("shop:put", &[r#""tea""#, "3"]).ok();
    assert_eq!(node.call("shop:get", &[r#""tea""#]).json(), 3);
    node.call("shop:log", &[r#""open for business""#]).ok();
    node.await_log("shop: open for business");

    a_module_joins(&node);
    assert_eq!(node.eval(r#"shop:get(<<"tea">>)"#), 3);
    let own_address = node.eval(&format!(r#"inet:getaddr("{host}", inet)"#));
    assert_eq!(own_address, json!(["ok", [127, 0, 0, 1]]), "of {host}");
}

fn ledger_works(otp: &Otp, runtime: &str, tarball: &str) {
    let settings = "LEDGER_SECRET=\"première\\nligne\"\r\n";
    let node = serve(runtime, tarball, "LEDGER", settings, "ahoy from ledger");
    assert_eq!(node.call("Elixir.Ledger:otp", &[]).json(), otp.major());
    assert_eq!(
        node.call("Elixir.Ledger:config", &[]).json(),
        json!({"currency": "EUR", "greeting": "ahoy", "secret": "première\nligne"})
    );
    assert_eq!(node.call("Elixir.Ledger:get", &[r#""rent""#]).json(), json!(null));
    node.call("Elixir.Ledger:put", &[r#""rent""#, "900"]).ok();
    assert_eq!(node.call("Elixir.Ledger:get", &[r#""rent""#]).json(), 900);

    a_module_joins(&node);
    node.eval(r#"logger:notice("books balanced")"#);
    node.await_log("books balanced");
}

/// As a .beam where the runtime may have no compiler: Debian's is the oldest, so any OTP loads it.
fn a_module_joins(node: &Node) {
    let source = node.machine.file("probe.erl", include_str!("erlang/probe.erl"));
    Otp::debian().tool(&node.machine, "erlc", &[&source]);
    node.mark();
    node.deploy(&["probe.beam"]).ok();
    assert!(node.is_marked(), "the release was restarted");
    assert_eq!(node.eval("erlang:system_info(emu_flavor)"), "jit");
}

#[needs(releases, newest_otp)]
#[test]
fn a_release_restarts_the_node_into_itself() {
    let first = release("ledger-newest-erts");
    let second = release("ledger-newest-erts-v2");
    let node = Node::start(&first, &[]);
    let version = || node.call("Elixir.Ledger:version", &[]).json();
    node.deploy(&[&first]).ok();
    assert_eq!(version(), "1.0.0");
    a_module_joins(&node);

    node.deploy(&[&second]).ok();
    assert_eq!(version(), "2.0.0");
    assert!(!node.is_marked());
    node.call("probe:echo", &["1"]).fails(1, "no module probe");
}

#[needs(releases, newest_otp)]
#[test]
fn deploying_to_the_wrong_runtime_names_the_right_one() {
    let (debian, newest) = (Otp::debian(), Otp::newest());
    for (running, needed) in [(&debian, &newest), (&newest, &debian)] {
        let node = Node::start(&running.folder, &[]);
        node.mark();
        let ledger = needed.release("ledger", "erts");
        let shop = needed.release("shop", "bare");
        for tarball in [&ledger, &shop] {
            node.deploy(&[tarball]).fails(1, &format!("upgrade {NAME} {tarball}"));
        }
        assert!(node.is_marked());

        // The advice must work.
        node.machine.donjon(&["upgrade", NAME, &shop]).ok();
        assert_eq!(node.call("shop:otp", &[]).json(), needed.major());
    }
}

#[needs(releases)]
#[test]
fn a_release_that_cannot_boot_says_why_and_can_be_replaced() {
    let shop = release("shop-debian-bare");
    let node = Node::start(&shop, &[]);
    node.deploy(&["--env", "SHOP_BREAK=1", &shop]).fails(1, "shop_break_is_set");
    node.deploy(&[&shop]).ok();
    assert_eq!(node.call("shop:nif_add", &["1", "2"]).json(), 3);
}
