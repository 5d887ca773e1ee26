//! `kiosk`: a rebar3 release is started by its own script, with all that the script reads.

use donjon_test_needs::needs;
use serde_json::{Value, json};

use crate::host::Host;

fn enclave() -> Host {
    let host = Host::with("kiosk");
    host.start(&["--runtime", &host.tarball]);
    host
}

#[track_caller]
fn eval(host: &Host, code: &str) -> Value {
    host.call("kiosk:eval", json!([code]))
}

#[needs(linux, root, releases)]
#[test]
fn hooks_run_and_secrets_stay_out_of_the_arguments() {
    let host = enclave();
    let variables = "KIOSK_NODE=secret_name\nKIOSK_COOKIE=secret_cookie\nKIOSK_PIN=secret_pin\n\
        ERL_FLAGS=-kiosk flag secret_flag\n";
    host.machine.file("variables", variables);
    host.deploy(&["--env-file", "variables"]);
    assert_eq!(eval(&host, r#"list_to_binary(os:getenv("KIOSK_HOOK"))"#), "KIOSK");
    let settings = "[application:get_env(kiosk, Key, unset) || Key <- [source, pin, flag]]";
    assert_eq!(eval(&host, settings), json!(["release", "secret_pin", "secret_flag"]));
    let identity = eval(&host, "[node(), erlang:get_cookie()]");
    assert_eq!(identity, json!(["secret_name@localhost", "secret_cookie"]));
    assert!(!host.beam_arguments().contains("secret_"), "{}", host.beam_arguments());
}

#[needs(linux, root, releases)]
#[test]
fn variables_choose_other_files_and_each_flag_has_its_effect() {
    let host = enclave();
    let flags = "-sname other\n-setcookie other\n-heart\n+sbt db\n\
        -erl_epmd_port 4370\n-start_epmd false\n";
    host.machine.file("other.args", flags);
    host.machine.file("other.config", "[{kiosk, [{source, other}]}].");
    let variables = "VMARGS_PATH=/data/other.args\nRELX_CONFIG_PATH=/data/other.config\n";
    host.machine.file("variables", variables);
    host.deploy(&["--env-file", "variables", "--file", "other.args", "--file", "other.config"]);
    for (code, expected) in [
        ("node()", json!("other@localhost")),
        ("application:get_env(kiosk, source, unset)", json!("other")),
        ("is_pid(whereis(heart))", json!(true)),
        ("erlang:system_info(scheduler_bind_type)", json!("thread_no_node_processor_spread")),
        ("element(1, gen_tcp:connect({127, 0, 0, 1}, 4370, []))", json!("ok")),
        ("gen_tcp:connect({127, 0, 0, 1}, 4369, [])", json!(["error", "econnrefused"])),
    ] {
        assert_eq!(eval(&host, code), expected, "{code}");
    }
}

/// The name is in that of Mnesia's default folder.
#[needs(linux, root, releases)]
#[test]
fn a_long_node_name_is_as_it_was_in_the_first_release() {
    let host = enclave();
    host.deploy(&["--env", "KIOSK_NAME_TYPE=name"]);
    assert_eq!(eval(&host, "node()"), "kiosk@localhost.localdomain");
    let folder = eval(&host, "list_to_binary(mnesia:system_info(directory))");
    assert_eq!(folder, "/data/Mnesia.kiosk@localhost.localdomain");
}

#[needs(linux, root, releases)]
#[test]
fn the_script_reaches_its_own_node_through_epmd() {
    let host = enclave();
    host.deploy(&[]);
    let code = r#"list_to_binary(os:cmd("$RELEASE_PROG rpc erlang node"))"#;
    assert_eq!(eval(&host, code).as_str().unwrap().trim(), "kiosk@localhost");
}
