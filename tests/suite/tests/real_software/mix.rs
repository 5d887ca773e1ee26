//! `depot`: a Mix release with os_mon, `runtime.exs`, `env.sh`, a NIF and a port program.

use std::io::{Read, Write};
use std::net::TcpStream;

use donjon_test_needs::needs;
use donjon_tests::eventually;
use serde_json::{Value, json};

use crate::host::Host;

/// `None` if the connection ends without an answer.
fn try_ask(line: &str) -> Option<String> {
    let (mut socket, mut answer) = (TcpStream::connect("127.0.0.1:4040").ok()?, String::new());
    socket.write_all(format!("{line}\n").as_bytes()).ok()?;
    socket.read_to_string(&mut answer).ok()?;
    (!answer.is_empty()).then(|| answer.trim().into())
}

/// A published port may accept before the server does, so this first waits until the server is up.
#[track_caller]
fn ask(line: &str) -> String {
    eventually("the depot is up", || try_ask("region"));
    try_ask(line).expect("an answer")
}

#[track_caller]
fn eval(host: &Host, code: &str) -> Value {
    host.call("Elixir.Code:eval_string", json!([code]))[0].take()
}

fn serves_and_keeps_its_messages(release: &str) {
    let host = Host::with(release);
    host.start(&["--runtime", &host.tarball, "--allow-listen", "4040"]);
    host.deploy(&[]);
    assert_eq!(ask("region"), "NORTH-1.0.0");
    assert_eq!(ask("nif four"), "4");
    let heard = ask("port hello");
    assert!(heard.starts_with("libpng 1.") && heard.ends_with(" heard hello"), "{heard}");
    assert!((1..=1 << 30).contains(&ask("memory").parse::<u64>().unwrap()));
    assert!(ask("processes").parse::<u32>().unwrap() > 0);
    assert!(ask("disks").split(' ').any(|mount| mount == "/data"), "{}", ask("disks"));
    // It names Mnesia's default folder, so it stays as Donjon 0.1.0 had it.
    assert_eq!(eval(&host, "node()"), "depot@localhost");

    assert_eq!(ask("keep one"), "ok");
    host.stop_and_start();
    assert_eq!(ask("keep two"), "ok");
    host.kill_beam();
    assert_eq!(ask("messages"), "one\ntwo");
}

#[needs(linux, root, releases, newest_otp)]
#[test]
fn a_release_with_its_own_erts_serves_and_keeps_its_messages() {
    serves_and_keeps_its_messages("depot-newest-erts");
}

#[needs(linux, root, releases)]
#[test]
fn a_release_without_erts_serves_and_keeps_its_messages() {
    serves_and_keeps_its_messages("depot-debian-bare");
}

#[needs(linux, root, releases, newest_otp)]
#[test]
fn eval_runs_its_command_and_does_not_boot_the_application() {
    let host = Host::with("depot-newest-erts");
    let run = |code| {
        host.machine.donjon(&["run", "--env", "DEPOT_ZONE=west", &host.tarball, "eval", code])
    };
    assert_eq!(run("Depot.Release.migrate").ok(), "depot: migrated WEST-1.0.0");
    run("System.halt(7)").fails(7, "");
    run(r#"raise "no such table""#).fails(1, "no such table");
}

#[needs(linux, root, releases, newest_otp)]
#[test]
fn the_release_variables_are_honoured_and_stay_out_of_the_arguments() {
    let host = Host::with("depot-newest-erts");
    host.machine.file("other.args", "+P 65536\n-depot pin secret_pin\n");
    host.machine.file("other.config", "[{depot, [{source, other}]}].");
    let variables = "RELEASE_DISTRIBUTION=name\nRELEASE_NODE=secret_name@127.0.0.1\n\
        RELEASE_COOKIE=secret_cookie\nRELEASE_MODE=interactive\nRELEASE_BOOT_SCRIPT=start_clean\n\
        RELEASE_VM_ARGS=/data/other.args\nRELEASE_SYS_CONFIG=/data/other\n";
    host.machine.file("variables", variables);
    host.start(&["--runtime", &host.tarball]);
    host.deploy(&["--env-file", "variables", "--file", "other.args", "--file", "other.config"]);

    let (depot, atom) = (json!({"$atom": "depot"}), |name| json!({"$atom": name}));
    host.call("application:load", json!([depot]));
    for (function, arguments, expected) in [
        ("erlang:node", json!([]), json!("secret_name@127.0.0.1")),
        ("erlang:get_cookie", json!([]), json!("secret_cookie")),
        ("code:get_mode", json!([]), json!("interactive")),
        ("erlang:system_info", json!([atom("process_limit")]), json!(65536)),
        ("application:get_env", json!([depot, atom("pin")]), json!(["ok", "secret_pin"])),
        ("application:get_env", json!([depot, atom("source")]), json!(["ok", "other"])),
    ] {
        assert_eq!(host.call(function, arguments), expected, "{function}");
    }
    let running = host.call("application:which_applications", json!([])).to_string();
    assert!(running.contains("kernel") && !running.contains("depot"), "{running}");
    assert!(!host.beam_arguments().contains("secret_"), "{}", host.beam_arguments());
}
