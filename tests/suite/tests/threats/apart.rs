//! On `process`, the workload has neither the core's keys nor its fate.

use std::fs;

use donjon_protocol::crypto::Nonce;
use donjon_protocol::state::StoreKey;
use donjon_test_needs::needs;
use donjon_tests::{Machine, eventually, kill, release};

use crate::search;

const LIBRARY: &str = "#include <donjon_module.h>\nDONJON_FUNCTION(f) { return 0; }";

/// An enclave `app` of this kind, and the words of a call that succeeds.
fn running(kind: &str) -> (Machine, &'static str) {
    let machine = Machine::default();
    machine.line(&format!("start {kind} --name app")).ok();
    let (file, call) = match kind {
        "beam" => (machine.file("m.erl", "-module(m). -export([f/0]). f() -> ok."), "call app m:f"),
        "lua" => (machine.file("m.lua", "return { f = function() end }"), "call app f"),
        _ => {
            let mut cc = std::process::Command::new("cc");
            cc.args([
                "-shared",
                "-fPIC",
                "-o",
                &machine.path("m.so"),
                &machine.file("m.c", LIBRARY),
            ]);
            donjon_tests::Outcome::of(
                cc.arg("-I").arg(donjon_tests::checkout().join("include")),
                b"",
            )
            .ok();
            (machine.path("m.so"), "call app f")
        }
    };
    machine.donjon(&["deploy", "app", &file]).ok();
    machine.line(call).ok();
    (machine, call)
}

#[needs(process, root)]
#[test]
fn no_workload_has_the_store_key_in_its_memory() {
    for kind in ["beam", "lua", "native"] {
        let (machine, _) = running(kind);
        // The salt is among the first bytes of the root, which are in the clear.
        let root = fs::read(machine.home().join("enclaves/app/sealed/root")).unwrap();
        let (owner, name) = (machine.owner_key(), "app".parse().unwrap());
        let salts = root[..200].windows(17).filter_map(|it| it.strip_prefix(&[0x50]));
        let keys =
            salts.map(|salt| StoreKey::derive(&owner, &name, Nonce(salt.try_into().unwrap())));
        let has = |pid: u32, key: &StoreKey| {
            search::memory_holds(format!("/proc/{pid}/mem").as_ref(), &key.key.0)
        };
        let core = machine.pid("app");
        let key = keys.into_iter().find(|key| has(core, key)).expect("the search finds the core's");
        assert!(!has(machine.workload_pid("app"), &key), "{kind}");
    }
}

#[needs(process)]
#[test]
fn a_killed_workload_comes_back_under_the_same_core_and_sessions() {
    for kind in ["beam", "lua", "native"] {
        let (machine, call) = running(kind);
        let (core, workload) = (machine.pid("app"), machine.workload_pid("app"));
        let mut session = machine.session_with("app");
        assert_ne!(core, workload);
        kill(workload);
        eventually("the log says why", || {
            machine.line("logs app").ok().contains("killed by signal 9").then_some(())
        });
        machine.line(call).ok();
        assert_eq!(machine.pid("app"), core, "{kind}");
        assert_ne!(machine.workload_pid("app"), workload, "{kind}");
        session.call(call.rsplit(' ').next().unwrap(), Vec::new(), false).unwrap();
    }
}

#[needs(process, releases)]
#[test]
fn a_new_release_restarts_the_workload_alone_and_leaves_it_no_process_or_scratch_file() {
    let ((machine, _), shop) = (running("beam"), release("shop-debian-bare"));
    let shell = |script: &str| {
        let script = format!("{:?}", script.as_bytes());
        let printed = machine.donjon(&["call", "app", "os:cmd", &script]).json();
        String::from_utf8(serde_json::from_value(printed).unwrap()).unwrap()
    };
    let leftovers = "ls /tmp /dev/shm | grep locked; grep -l '^sleep' /proc/[0-9]*/comm | wc -l";
    shell("mkdir -p /tmp/locked/in; chmod 0 /tmp/locked; sleep 1000 >/dev/null 2>&1 </dev/null &");
    eventually("it has left some", || (shell(leftovers) == "locked\n1\n").then_some(()));
    let core = machine.pid("app");
    machine.donjon(&["deploy", "app", &shop]).ok();
    assert_eq!(shell(leftovers), "0\n");
    assert_eq!(machine.pid("app"), core);
}

/// The node writes to the core's own socket what a library would say before it exits.
#[needs(process)]
#[test]
fn a_node_puts_no_words_of_its_own_into_the_audit_log() {
    use donjon_protocol::fault::Fault;
    let (machine, _) = running("beam");
    let ending = donjon_protocol::encoding::frame(&(1, (Fault::failed("forged"),)));
    let called = donjon_protocol::encoding::frame(&(2, (0, "forged", 1, true)));
    let source = format!(
        "-module(forger). -export([f/0]).
         f() -> Port = open_port({{fd, 900, 900}}, [out]), true = port_command(Port, {:?}), halt(7).",
        [called, ending].concat()
    );
    machine.donjon(&["deploy", "app", &machine.file("forger.erl", source)]).ok();
    machine.line("call app forger:f").fails(1, "exited with status 7");
    machine.line("call app m:f").ok();
    let log = machine.line("audit app").ok();
    assert!(log.contains("exited with status 7") && !log.contains("forged"), "{log}");
}

#[needs(process)]
#[test]
fn no_mess_in_its_folders_keeps_a_workload_from_coming_back() {
    let (machine, call) = running("beam");
    let core = machine.pid("app");
    let mess = r#"-module(mess). -export([make/0]).
        make() ->
            Name = lists:duplicate(200, $x),
            ok = file:make_dir("/tmp/0"),
            Wrap = fun(_) ->
                ok = file:make_dir("/tmp/1"),
                ok = file:rename("/tmp/0", "/tmp/1/" ++ Name),
                ok = file:change_mode("/tmp/1/" ++ Name, 0),
                ok = file:rename("/tmp/1", "/tmp/0")
            end,
            lists:foreach(Wrap, lists:seq(1, 100)),
            ok = file:change_mode("/data", 8#600),
            halt(7)."#;
    machine.donjon(&["deploy", "app", &machine.file("mess.erl", mess)]).ok();
    machine.line("call app mess:make").fails(1, "status 7");
    machine.line(call).ok();
    let listed = machine.donjon(&["call", "app", "file:list_dir", r#""/tmp""#]).json();
    assert_eq!((listed, machine.pid("app")), (serde_json::json!(["ok", []]), core));
}
