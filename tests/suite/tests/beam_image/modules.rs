//! A running node: the modules deployed into it, and the system that they find.

use donjon_tests::Machine;
use serde_json::json;

use crate::node::Node;
use crate::otp::Otp;

on_both_otps!(
    a_module_is_loaded_into_the_running_node needs(releases),
    programs_start_where_the_platform_can_and_the_node_lives,
    tmp_is_writable_and_not_the_hosts,
);

fn a_module_is_loaded_into_the_running_node(otp: &Otp) {
    let node = Node::start(&otp.folder, &[]);
    let source = |version: u32| {
        let text = format!("-module(app).\n-export([version/0]).\nversion() -> {version}.\n");
        node.machine.file("app.erl", text)
    };
    node.mark();
    // The emulator holds two versions of a module, so the third must purge the first.
    for version in 1..=3 {
        node.deploy(&[&source(version)]).ok();
        assert_eq!(node.call("app:version", &[]).json(), version);
    }
    otp.tool(&node.machine, "erlc", &[&source(4)]);
    node.deploy(&["app.beam"]).ok();
    assert_eq!(node.call("app:version", &[]).json(), 4);
    assert!(node.is_marked());

    let shop = otp.release("shop", "bare");
    node.deploy(&[&shop]).ok();
    assert!(!node.is_marked(), "a release must restart the node");
    node.call("app:version", &[]).fails(1, "no module app");

    // The release holds no compiler, but its runtime does.
    node.mark();
    node.deploy(&[&source(5)]).ok();
    assert_eq!(node.call("app:version", &[]).json(), 5);
    assert!(node.is_marked());
}

fn programs_start_where_the_platform_can_and_the_node_lives(otp: &Otp) {
    let attempts = [
        r#"os:cmd("echo started")"#,
        r#"Port = open_port({spawn, "echo started"}, []), receive {Port, {data, _}} -> ok end"#,
        r#"Port = open_port({spawn_executable, "/bin/echo"}, []), receive {Port, _} -> ok end"#,
    ];
    // A port that fails takes its owner with it, so each attempt has a process of its own.
    let attempts = attempts.map(|attempt| {
        format!(
            "fun() -> {{_, Monitor}} = spawn_monitor(fun() -> {attempt} end),
                receive {{'DOWN', Monitor, _, _, Reason}} -> Reason =:= normal end end()"
        )
    });
    let succeeded = format!("[{}]", attempts.join(", "));
    let outside = format!("io:write({succeeded}), halt().");
    let outside = otp.tool(&Machine::default(), "erl", &["-noshell", "-eval", &outside]);
    assert_eq!(outside, "[true,true,true]");

    let node = Node::start(&otp.folder, &[]);
    node.add_probe();
    node.mark();
    // Often enough to fill any buffer that the attempts were left in.
    let inside = node.eval(&format!("lists:usort([{succeeded} || _ <- lists:seq(1, 300)])"));
    let can = !donjon_tests::platform().is_sgx();
    assert_eq!(inside, json!([[can, can, can]]));
    assert_eq!(node.call("os:cmd", &[r#"{"$atom": "true"}"#]).status, i32::from(!can));
    assert!(node.is_marked());
}

fn tmp_is_writable_and_not_the_hosts(otp: &Otp) {
    let node = Node::start(&otp.folder, &[]);
    node.add_probe();
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let path = folder.path().display();
    let read_back = node.eval(&format!(
        r#"ok = file:make_dir("{path}"),
        ok = file:write_file("{path}/draft", <<"scratch">>),
        ok = file:rename("{path}/draft", "{path}/final"),
        {{ok, ["final"]}} = file:list_dir("{path}"),
        file:read_file("{path}/final")"#
    ));
    assert_eq!(read_back, json!(["ok", "scratch"]));
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
