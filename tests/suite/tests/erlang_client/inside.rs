//! What a workload gets from its beam enclave: identity, evidence and sealed storage.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_session::document::Document;
use donjon_test_needs::needs;
use donjon_tests::{DEBIAN_OTP, newest_otp};
use donjon_verifier::{Expectation, verify_enclave};
use serde_json::{Value, json};

use crate::rig::{Rig, libraries, run};

const KEEPER: &str = r#"
-module(keeper).
-export([main/1, put/1, get/0, forget/0, keys/0, state/1, identity/0]).
main(_) -> {error, {failed, Why}} = donjon_enclave:store(k, v), io:put_chars(Why).
put(Text) -> donjon_enclave:store(note, {Text, [1 bsl 80 | tail]}).
get() ->
    case donjon_enclave:fetch(<<"note">>) of {ok, {Text, [_ | tail]}} -> Text; {error, E} -> E end.
forget() -> donjon_enclave:delete(note).
keys() -> element(2, donjon_enclave:keys()).
state(Data) -> element(2, donjon_enclave:evidence(Data)).
identity() -> element(2, donjon_enclave:identity()).
"#;

fn keeper(runtime: &str) -> Rig {
    let rig = Rig::new();
    rig.machine.file("keeper.erl", KEEPER);
    rig.donjon(&["start", "beam", "--name", "keep", "--runtime", runtime]);
    rig.donjon(&["deploy", "keep", "keeper.erl"]);
    rig
}

fn call(rig: &Rig, arguments: &[&str]) -> Value {
    rig.machine.donjon(&[&["call", "keep"], arguments].concat()).json()
}

#[needs(newest_otp)]
#[test]
fn storage_is_sealed_and_outlives_a_restart_on_both_otps() {
    for runtime in [DEBIAN_OTP.into(), newest_otp()] {
        let rig = keeper(&runtime);
        assert_eq!(call(&rig, &["keeper:get"]), "not_found");
        assert_eq!(call(&rig, &["keeper:put", "\"a-needle-to-find\""]), "ok");
        rig.donjon(&["stop", "keep"]);
        let search = |text| rig.program("grep").args(["-rq", text, "home/enclaves"]).status();
        assert_eq!(
            [search("keep"), search("a-needle")].map(|it| it.unwrap().success()),
            [true, false]
        );

        rig.donjon(&["start", "beam", "--name", "keep"]);
        assert_eq!(call(&rig, &["keeper:get"]), "a-needle-to-find");
        assert_eq!(call(&rig, &["keeper:keys"]), json!(["note"]));
        assert_eq!(call(&rig, &["keeper:forget"]), "ok");
        assert_eq!(call(&rig, &["keeper:keys"]), json!([]));
    }
}

#[test]
fn a_run_is_told_that_it_has_no_storage() {
    let rig = Rig::new();
    rig.machine.file("keeper.erl", KEEPER);
    assert!(rig.donjon(&["run", "keeper.erl"]).contains("a run keeps no state"));
}

#[test]
fn evidence_binds_its_statement_and_cannot_pose_as_a_sessions() {
    let rig = keeper(DEBIAN_OTP);
    let identity = call(&rig, &["keeper:identity"]);
    assert_eq!([&identity["name"], &identity["owner"]], ["keep", &rig.machine.whoami()]);

    let text = call(&rig, &["keeper:state", "\"nonce\""]).as_str().unwrap().to_owned();
    let report =
        rig.machine.donjon(&["verify", &rig.machine.file("s.json", &text), "--json"]).json();
    assert_eq!([&report["statement"], &report["name"]], [&hex::encode("nonce"), "keep"]);
    let long = format!("\"{}\"", "x".repeat((64 << 10) + 1));
    assert!(call(&rig, &["keeper:state", &long]).to_string().contains("may have 64K"));
    let [said, forged] = ["nonce", "other"].map(|it| format!("\"{}\"", BASE64_STANDARD.encode(it)));
    let forged = rig.machine.file("forged.json", text.replace(&said, &forged));
    rig.machine.donjon(&["verify", &forged]).fails(3, "not for this statement");

    // The workload states the very binding of a session.
    rig.donjon(&["attest", "keep", "--out", "session.json"]);
    let read = |bytes: &[u8]| Document::from_json(bytes).unwrap().unwrap().evidence;
    let session = read(&fs::read(rig.machine.path("session.json")).unwrap());
    let binding = json!({ "$bytes": BASE64_STANDARD.encode(session.binding.0) }).to_string();
    let posing = read(call(&rig, &["keeper:state", &binding]).as_str().unwrap().as_bytes());
    if donjon_tests::platform() != donjon_tests::Platform::Hardware {
        let simulated_hosts = vec![rig.machine.host_key().parse().unwrap()];
        let expected = Expectation { simulated_hosts, ..Default::default() };
        let judge = |it| verify_enclave(it, &session.binding, None, &expected, Default::default());
        judge(&session.attestation).unwrap();
        let refusal = judge(&posing.attestation).unwrap_err().to_string();
        assert!(refusal.contains("made for another connection"), "{refusal}");
    }
}

#[test]
fn a_release_uses_the_application_while_it_boots() {
    let rig = Rig::new();
    fs::create_dir(rig.machine.path("src")).unwrap();
    rig.machine.file(
        "src/boots.erl",
        "-module(boots). -export([start/2, count/0]).
         start(_, _) ->
             ok = donjon:store(boots, count() + 1), {ok, spawn(timer, sleep, [infinity])}.
         count() -> case donjon:fetch(boots) of {ok, N} -> N; {error, not_found} -> 0 end.",
    );
    rig.machine.file(
        "src/boots.app.src",
        r#"{application, boots, [{description, "Counts"}, {vsn, "1"}, {mod, {boots, []}},
                                 {applications, [kernel, stdlib, donjon]}]}."#,
    );
    rig.machine.file(
        "rebar.config",
        r#"{relx, [{release, {boots, "1"}, [boots]},
                   {include_erts, false}, {system_libs, false}]}."#,
    );
    run(rig.program("rebar3").arg("tar").env("ERL_LIBS", libraries()));
    rig.donjon(&["start", "beam", "--name", "keep"]);
    rig.donjon(&["deploy", "keep", "_build/default/rel/boots/boots-1.tar.gz"]);
    assert_eq!(call(&rig, &["boots:count"]), 1);
    rig.donjon(&["stop", "keep"]);
    rig.donjon(&["start", "beam", "--name", "keep"]);
    assert_eq!(call(&rig, &["boots:count"]), 2);
}
