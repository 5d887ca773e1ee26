//! A deployment's files and the workload's own are kept apart.

use std::fs;

use donjon_test_needs::needs;
use donjon_tests::release;
use serde_json::json;

use crate::rig::App;

const SCRIPT: &str = r#"return {
    write = function(name, text) assert(io.open(name, "w")):write(text):close() end,
    read = function(name) local file = io.open(name); return file and file:read("a") end,
    remove = function(name) assert(os.remove(name)) end,
}"#;

fn lua() -> App {
    let app = App::of("lua", "");
    app.start();
    app.donjon(&["deploy", "app", &app.file("main.lua", SCRIPT)]).ok();
    app
}

#[test]
fn a_clash_fails_the_deploy_and_changes_nothing() {
    let app = lua();
    app.call("write", json!(["users.db", "the workload's"])).ok();
    app.file("bad.lua", "error('no')");
    app.file("good.lua", "return { read = function() return 'new code' end }");
    app.shell("echo given > users.db; echo a > first; mkdir -p in/users.db; cp first in/users.db")
        .ok();
    for rest in ["users.db bad.lua", "users.db good.lua", "in/users.db good.lua"] {
        app.line(&format!("deploy app --file first --file {rest}")).fails(1, "`/data/users.db`");
    }
    for _ in 0..2 {
        assert_eq!(app.call("read", json!(["users.db"])).json(), "the workload's");
        assert_eq!(app.call("read", json!(["first"])).json(), json!(null));
        app.crash();
    }
    app.call("remove", json!(["users.db"])).ok();
    app.line("deploy app --file users.db").ok();
    assert_eq!(app.call("read", json!(["users.db"])).json(), "given\n");
    app.call("write", json!(["users.db", "x"])).fails(1, "Read-only");
}

#[test]
fn rejected_code_takes_its_files_with_it() {
    let app = lua();
    app.file("settings", "old");
    app.line("deploy app --file settings").ok();
    app.shell("echo new | tee settings > extra; echo 'error(\"no\")' > bad.lua").ok();
    app.line("deploy app --file settings --file extra bad.lua").fails(1, "no");
    assert_eq!(app.call("read", json!(["settings"])).json(), "old");
    assert_eq!(app.call("read", json!(["extra"])).json(), json!(null));
    app.call("write", json!(["extra", "its own"])).ok();
    app.crash();
    assert_eq!(app.call("read", json!(["extra"])).json(), "its own");
}

#[test]
fn rejected_code_leaves_no_folder_but_those_that_the_workload_uses() {
    let app = lua();
    app.shell("mkdir -p conf/deep used; touch conf/deep/a conf/b used/c").ok();
    app.file("bad.lua", "io.open('used/own', 'w'):write('kept'):close(); error('no')");
    app.line("deploy app --file conf/ --file used bad.lua").fails(1, "no");
    app.call("write", json!(["conf", "a file"])).ok();
    app.crash();
    assert_eq!(app.call("read", json!(["conf"])).json(), "a file");
    assert_eq!(app.call("read", json!(["used/own"])).json(), "kept");
}

#[test]
fn a_clash_fails_a_deploy_that_would_restart_native_code() {
    let app = App::native("ways", "", "");
    app.call("put", json!(["write", "its own."])).ok();
    app.file("write", "given");
    app.line("deploy app ways.so --env A=b --file write").fails(1, "`/data/write`");
    app.crash();
    assert_eq!(app.call("get", json!(["write"])).json(), "its own.");
}

#[needs(releases)]
#[test]
fn an_overlay_that_clashes_fails_before_the_old_release_is_stopped() {
    let shop = release("shop-debian-bare");
    let app = App::of("beam", "");
    app.start();
    app.call("file:write_file", json!(["stock", "12 apples"])).ok();
    app.shell(&format!(
        "mkdir r; tar -xzf {shop} -C r; echo 0 > r/stock; tar -czf shop.tar.gz -C r ."
    ))
    .ok();
    let pid = app.workload_pid("app");
    app.line("deploy app shop.tar.gz").fails(1, "`/data/stock`");
    assert_eq!(app.call("file:read_file", json!(["stock"])).json(), json!(["ok", "12 apples"]));
    assert_eq!(app.workload_pid("app"), pid);
}

#[test]
fn a_folder_is_given_with_all_that_is_in_it() {
    let app = lua();
    app.shell("mkdir -p site/css; printf 1 > site/index; printf 2 > site/css/a; ln -s css site/b")
        .ok();
    app.file("show.lua", "print(io.open('site/css/a'):read('a'))");
    assert_eq!(app.line("run --file site show.lua").ok(), "2");
    app.line("deploy app --file site/").ok();
    app.call("write", json!(["site/own", "3"])).ok();
    app.file("site/index", "4");
    app.line("deploy app --file site").ok();
    for _ in 0..2 {
        for (name, text) in [("index", "4"), ("css/a", "2"), ("b/a", "2"), ("own", "3")] {
            assert_eq!(app.call("read", json!([format!("site/{name}")])).json(), text);
        }
        app.crash();
    }

    for (target, why) in [("../main.lua", "leads out of the folder"), (".", "folder that holds it")]
    {
        std::os::unix::fs::symlink(target, app.path("site/link")).unwrap();
        app.line("deploy app --file site").fails(1, why);
        fs::remove_file(app.path("site/link")).unwrap();
    }
    app.shell("mkdir empty other; touch other/site").ok();
    app.line("deploy app --file empty").fails(1, "without files");
    app.line("deploy app --file site --file other/site").fails(1, "a file and a folder");
}

#[test]
fn an_erlang_module_finds_its_files_while_it_is_compiled_and_loaded() {
    let app = App::of("beam", "");
    app.start();
    app.file("answer.inc", "-define(ANSWER, 42).\n");
    app.file("word", "early");
    let module = r#"-module(early).
        -export([get/0]).
        -include("answer.inc").
        -on_load(load/0).
        load() -> {ok, Word} = file:read_file("word"), persistent_term:put(word, Word).
        get() -> [?ANSWER, persistent_term:get(word)]."#;
    app.file("early.erl", module);
    app.line("deploy app --file answer.inc --file word early.erl").ok();
    assert_eq!(app.call("early:get", json!([])).json(), json!([42, "early"]));
    app.crash();
    assert_eq!(app.call("early:get", json!([])).json(), json!([42, "early"]));
}
