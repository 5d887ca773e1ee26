//! Deploys that tell the truth, and rollbacks.

use std::net::TcpListener;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use donjon_test_needs::needs;
use donjon_tests::{Machine, Platform, Process, eventually, kill, platform, release};
use serde_json::json;

use crate::book::{Guestbook, after_boot, ask};

const MIGRATE: &str = "bin/guestbook eval Guestbook.Release.migrate";

#[needs(releases)]
#[test]
fn variables_and_files_carry_over_until_they_are_unset() {
    let book = Guestbook::open("");
    let read =
        |name: &str| book.donjon(&["call", "book", "file:read_file", &format!("{name:?}")]).json();
    let variable = || book.line(r#"call book Elixir.System:get_env "SECRET""#).json();
    std::fs::create_dir(book.path("keys")).unwrap();
    book.file("keys/one", "1");
    book.deploy(&["--file", "keys", "--file", &book.file("note", "old")]).ok();
    book.deploy(&["--env", "SECRET=s3", "--file", &book.file("note", "new")]).ok();
    book.deploy(&[&book.second]).ok();
    book.deploy(&["--env", "TITLE=Visitors", &book.first]).ok();
    assert_eq!((book.page(), variable()), ("Visitors 1.0.0: Ada".into(), json!("s3")));
    assert_eq!([read("note"), read("keys/one")], [json!(["ok", "new"]), json!(["ok", "1"])]);
    assert_eq!(book.status()["variables"], json!(["PORT", "SECRET", "TITLE"]));
    assert!(!book.line("status book").ok().contains("s3"));

    book.deploy(&["--env", "A = b"]).fails(2, "has a space");
    book.deploy(&["--unset", "SECRT"]).fails(1, "no variable or file `SECRT`");
    book.deploy(&["--unset", "SECRET", "--env", "SECRET=1"]).fails(2, "both set and unset");
    book.deploy(&["--unset", "SECRET", "--unset", "keys"]).ok();
    book.deploy(&[&book.second]).ok();
    assert_eq!([variable(), read("keys/one")], [json!(null), json!(["error", "enoent"])]);
    assert_eq!(read("note"), json!(["ok", "new"]));
}

#[needs(releases)]
#[test]
fn a_variable_restarts_the_release_into_it_and_goes_back_if_that_fails() {
    let book = Guestbook::open("");
    book.deploy(&["--env", "TITLE=Friends"]).ok();
    assert_eq!(book.page(), "Friends 1.0.0: Ada");
    book.deploy(&["--env", "PORT=oops"]).fails(1, "what ran before is back").fails(1, "oops");
    book.deploy(&["--unset", "TITLE"]).fails(1, "what ran before is back").fails(1, "TITLE");
    let broken = book.file("broken.erl", "-module(broken). nonsense");
    book.deploy(&["--env", "TITLE=Lost", &broken]).fails(1, "broken.erl");
    book.line("restart book").ok();
    assert_eq!(book.page(), "Friends 1.0.0: Ada");
    assert_eq!(
        [&book.status()["state"], &book.status()["restarts"]],
        [&json!("running"), &json!(0)]
    );
}

#[needs(releases)]
#[test]
fn a_release_that_dies_just_after_its_boot_has_not_been_deployed() {
    let book = Guestbook::open("");
    for code in
        ["timer:sleep(3000),error(boom)", "timer:apply_after(500,erlang,halt,[0])", "init:stop()"]
    {
        book.deploy(&["--env", &after_boot(code), &book.second])
            .fails(1, "what ran before is back");
        assert_eq!(book.page(), "Guests 1.0.0: Ada", "{code}");
    }
    assert_eq!([&book.status()["version"], &book.ps_entry("book")["version"]], ["1.0.0", "1.0.0"]);
}

#[needs(linux, releases)]
#[test]
fn a_check_must_be_answered_by_the_release_itself() {
    let book = Guestbook::open("");
    for bad in
        ["localhost:80", "ftp://localhost/", "http://a:b@localhost/", "http://localhost:99999/"]
    {
        book.deploy(&["--check", bad, &book.second]).fails(2, "--check");
    }
    let url = format!("HTTP://shop.example:{}/health?deep=1", book.port);
    // A visitor never meets a release that fails its check, however long that takes.
    let failing = ["--before", MIGRATE, "--check", "http://localhost:1/", &book.second];
    std::thread::scope(|scope| {
        let deploy = scope.spawn(|| {
            book.deploy(&failing).fails(1, "port 1: econnrefused; the data is as it was")
        });
        while !deploy.is_finished() {
            assert_eq!(ask(book.port, "GET / HTTP/1.0\r\n\r\n").unwrap(), "Guests 1.0.0: Ada");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    });
    book.deploy(&["--check", &url, &book.second]).ok();
    assert_eq!(book.page(), "Guests 2.0.0: Ada");
}

#[needs(linux, releases)]
#[test]
fn a_failed_deploy_costs_nothing_and_its_data_is_set_aside_until_the_next() {
    let book = Guestbook::open("");
    let before = format!("{MIGRATE} && echo evidence >made && echo said && exit 7");
    let failed = book.deploy(&["--before", &before, &book.second]);
    failed.fails(1, "--before exited with status 7; the data is as it was").fails(1, "said");
    assert_eq!(book.page(), "Guests 1.0.0: Ada");
    book.line("restart book").ok();
    assert_eq!(book.sh("ls -A; cat .donjon-set-aside/made").ok(), "book\nevidence");

    book.deploy(&["--before", MIGRATE, "--env", "PORT=oops", &book.second])
        .fails(1, "the data is as it was");
    assert_eq!(book.page(), "Guests 1.0.0: Ada");
    book.deploy(&["--before", MIGRATE, &book.second]).ok();
    assert_eq!(book.page(), "Guests 2.0.0: ADA");
    book.exec(&["ls", ".donjon-set-aside"]).fails(2, "No such file");
}

#[needs(linux, releases)]
#[test]
fn data_stays_once_a_visitor_or_a_connection_has_been_let_through() {
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = outside.local_addr().unwrap().port();
    let book = Guestbook::open(&format!("--allow-connect 127.0.0.1:{port}"));
    // To be allowed out is not enough.
    book.deploy(&["--before", "touch unseen; false"]).fails(1, "the data is as it was");
    let dial = format!(
        "touch seen; guestbook eval '{{:ok, _}} = :gen_tcp.connect({{127,0,0,1}}, {port}, [])'; false"
    );
    book.deploy(&["--before", &dial]).fails(1, "had dealt with the outside");
    assert_eq!(
        [".", ".donjon-set-aside"].map(|it| book.exec(&["ls", it]).ok()),
        ["book\nseen", "book"]
    );

    // Its start-up code waits for a visitor, who has signed by the time that it fails.
    let doomed = "(fun(F)->F(F)end)(fun(F)->timer:sleep(50),mnesia:table_info(guests,size)<2andalso(F(F))end),mnesia:sync_log(),halt(1)";
    let arguments = ["deploy", "book", "--env", &after_boot(doomed), &book.second];
    let mut deploy = spawn(&book, &arguments);
    eventually("the new one listens", || book.log().contains("2.0.0 listens").then_some(()));
    let _ = ask(book.port, "POST / HTTP/1.0\r\nContent-Length: 3\r\n\r\nJoe");
    assert_eq!(deploy.0.wait().unwrap().code(), Some(1));
    assert_eq!(book.page(), "Guests 1.0.0: Ada, Joe");
}

#[needs(releases)]
#[test]
fn a_rollback_returns_to_the_release_and_its_variables_and_touches_no_grant() {
    let book = Guestbook::open("");
    book.line("rollback book").fails(1, "no previous release");
    book.line("grant book gone --allow logs:* --out token").ok();
    book.deploy(&["--env", "TITLE=Friends", &book.second]).ok();
    book.deploy(&["--env", "TITLE=Pals"]).ok();
    book.deploy(&["--env", "PORT=oops", &book.second]).fails(1, "did not boot");
    book.line("revoke book gone").ok();
    assert_eq!(book.sign("Joe"), "Pals 2.0.0: Ada, Joe");
    book.line("rollback book").ok();
    assert_eq!(book.page(), "Guests 1.0.0: Ada, Joe");
    book.line("rollback book").ok();
    assert_eq!(book.sign("Sue"), "Pals 2.0.0: Ada, Joe, Sue");

    let rolled = book.line("rollback book --with-data");
    if platform().is_sgx() {
        rolled.fails(1, "keeps no earlier data");
        return;
    }
    rolled.fails(0, "this discards all that `book` has written since");
    assert_eq!(book.page(), "Guests 1.0.0: Ada, Joe");
    book.line("rollback book --with-data").ok();
    assert_eq!(book.page(), "Pals 2.0.0: Ada, Joe, Sue");
    assert!(!book.line("grants book").ok().contains("gone"));
    let audit = book.line("audit book").ok();
    assert!(audit.contains("revoke") && audit.contains("rollback"), "{audit}");
}

#[needs(linux, releases)]
#[test]
fn a_rollback_with_data_that_dies_after_it_was_seen_can_still_be_undone() {
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = outside.local_addr().unwrap().port();
    let book = Guestbook::open(&format!("--allow-connect 127.0.0.1:{port}"));
    let dies_once = format!(
        "filelib:is_file(poison)andalso(begin(gen_tcp:connect(localhost,{port},[])),file:delete(poison),halt(1)end)"
    );
    book.deploy(&["--env", &after_boot(&dies_once)]).ok();
    book.exec(&["touch", "poison"]).ok();
    book.deploy(&["--unset", "ERL_FLAGS", &book.second]).ok();
    assert_eq!(book.sign("Joe"), "Guests 2.0.0: Ada, Joe");
    book.line("rollback book --with-data").fails(1, "exited with status 1; the rollback stands");
    assert_eq!(book.page(), "Guests 1.0.0: Ada");
    book.line("rollback book --with-data").ok();
    assert_eq!(book.page(), "Guests 2.0.0: Ada, Joe");
}

#[needs(linux, releases)]
#[test]
fn a_stop_or_another_deploy_ends_a_command_that_hangs() {
    let book = Guestbook::open("");
    let hang = |word: &str| {
        let before = format!("touch half; echo {word}; sleep 200");
        let deploy = spawn(&book, &["deploy", "book", "--before", &before]);
        eventually("it hangs", || book.log().contains(word).then_some(()));
        deploy
    };
    let mut hanging = hang("hanging");
    book.deploy(&[&book.file("late.erl", "-module(late).")]).fails(1, "a deploy is under way");
    book.deploy(&[&book.second]).ok();
    assert_eq!(hanging.0.wait().unwrap().code(), Some(1));
    assert_eq!([book.page(), book.exec(&["ls"]).ok()], ["Guests 2.0.0: Ada", "book"]);

    let mut hanging = hang("stuck");
    book.line("stop book").ok();
    assert_eq!(hanging.0.wait().unwrap().code(), Some(1));
    book.line("start beam --name book").ok();
    assert_eq!([book.page(), book.exec(&["ls"]).ok()], ["Guests 2.0.0: Ada", "book"]);
}

/// Its release waits in its start-up code for as long as the file `wait` exists.
const WAITS: &str =
    "(fun(F)->F(F)end)(fun(F)->timer:sleep(50),filelib:is_file(wait)andalso(F(F))end)";

fn spawn(book: &Guestbook, arguments: &[&str]) -> Process {
    Process::spawn(book.command(arguments).stdin(Stdio::null()).stderr(Stdio::null()))
}

#[needs(linux, releases)]
#[test]
fn a_deploy_that_ends_a_trial_with_visitors_keeps_the_earlier_data() {
    let book = Guestbook::open("");
    book.exec(&["touch", "keep"]).ok();
    let (waits, before) = (after_boot(WAITS), "rm keep; touch wait");
    let mut first =
        spawn(&book, &["deploy", "book", "--env", &waits, "--before", before, &book.second]);
    eventually("a visitor is let in", || book.page().contains("2.0.0").then_some(()));
    book.deploy(&["--env", "TITLE=Friends"]).fails(0, ".donjon-set-aside");
    assert_eq!(first.0.wait().unwrap().code(), Some(1));
    assert_eq!(book.exec(&["ls", ".donjon-set-aside"]).ok(), "book\nkeep");
    book.deploy(&["--env", "TITLE=Pals"]).ok();
    book.exec(&["ls", ".donjon-set-aside"]).fails(2, "No such file");
}

#[needs(linux, releases)]
#[test]
fn no_deploy_puts_the_newer_release_on_the_data_of_a_rollback() {
    let book = Guestbook::open("");
    book.deploy(&["--env", &after_boot(WAITS)]).ok();
    book.exec(&["touch", "wait"]).ok();
    book.deploy(&["--unset", "ERL_FLAGS", "--before", MIGRATE, &book.second]).ok();
    let _rollback = spawn(&book, &["rollback", "book", "--with-data"]);
    eventually("a visitor is let in", || (book.page() == "Guests 1.0.0: Ada").then_some(()));
    book.deploy(&["--env", "TITLE=Friends"]).fails(1, "a rollback with data is under way");
}

#[needs(linux, releases)]
#[test]
fn a_deploy_that_a_kill_has_ended_before_its_trial_is_not_tried_later() {
    let book = Guestbook::open("");
    book.deploy(&[&book.file("slow.erl", include_str!("slow.erl"))]).ok();
    book.line("call book slow:begin_with 1000").ok();
    let mut deploy = spawn(&book, &["deploy", "book", "--before", "touch ran", &book.second]);
    eventually("it is sealed", || {
        book.line("status book").stdout.contains("under way").then_some(())
    });
    kill(book.pid("book"));
    assert_eq!(deploy.0.wait().unwrap().code(), Some(1));
    assert_eq!([book.page(), book.exec(&["ls"]).ok()], ["Guests 1.0.0: Ada", "book"]);
}

#[needs(releases)]
#[test]
fn a_file_restarts_the_release_into_it_and_goes_back_if_that_fails() {
    let book = Guestbook::open("");
    let reads_it = after_boot("{ok,[_]}=file:consult(settings)");
    book.deploy(&["--env", &reads_it, "--file", &book.file("settings", "good.")]).ok();
    book.deploy(&["--file", &book.file("settings", "{bad")]).fails(1, "what ran before is back");
    book.line("restart book").ok();
    assert_eq!(book.line(r#"call book file:read_file "settings""#).json(), json!(["ok", "good."]));
}

#[test]
fn a_folder_that_is_given_again_loses_the_files_that_it_no_longer_has() {
    let machine = Machine::default();
    std::fs::create_dir_all(machine.path("www/old")).unwrap();
    let script = "return { has = function(name) return io.open(name) ~= nil end }";
    for name in ["www/kept", "www/old/gone", "www/next", "www2", "app.lua"] {
        machine.file(name, script);
    }
    machine.line("start lua --name app").ok();
    machine.line("deploy app --file www --file www2 app.lua").ok();
    let has = |name: &str| machine.line(&format!("call app has {name:?}")).json() == true;
    std::fs::remove_dir_all(machine.path("www/old")).unwrap();
    assert!(has("www/old/gone"));
    machine.line("deploy app --file www").ok();
    assert_eq!(["www/kept", "www/old/gone", "www2"].map(has), [true, false, true]);
    std::fs::remove_file(machine.path("www/next")).unwrap();
    machine.line("deploy app --unset www --file www").ok();
    assert_eq!(["www/kept", "www/next"].map(has), [true, false]);
}

#[needs(linux, releases)]
#[test]
fn sealed_storage_goes_back_with_the_data() {
    let book = Guestbook::open("");
    let source = "-module(kept). -export([put/1, get/0]).
        put(Value) -> donjon_enclave:store(key, Value).
        get() -> donjon_enclave:fetch(key).";
    book.deploy(&[&book.file("kept.erl", source)]).ok();
    book.line(r#"call book kept:put "old""#).ok();
    let old = book.line("call book kept:get").ok();
    book.deploy(&[&book.second, "kept.erl"]).ok();
    book.line(r#"call book kept:put "new""#).ok();
    book.line("rollback book --with-data").ok();
    assert!(old.contains("old") && book.line("call book kept:get").ok() == old);
}

#[needs(linux, releases)]
#[test]
fn writes_to_the_releases_folder_last_and_a_new_release_replaces_only_its_own_files() {
    let book = Guestbook::open("");
    book.sh("cd $RELEASE_ROOT; echo mine >lib/guestbook-1.0.0/made; echo changed >releases/COOKIE")
        .ok();
    let look = || {
        book.sh("cd $RELEASE_ROOT; cat lib/guestbook-1.0.0/made; grep -c changed releases/COOKIE; ls -d lib/guestbook*/ebin").ok()
    };
    book.line("stop book").ok();
    book.line("start beam --name book").ok();
    book.deploy(&["--env", "TITLE=Friends"]).ok();
    assert_eq!(look(), "mine\n1\nlib/guestbook-1.0.0/ebin");
    book.deploy(&[&book.second]).ok();
    assert_eq!(look(), "mine\n0\nlib/guestbook-2.0.0/ebin");
    book.line("rollback book").ok();
    assert_eq!(look(), "mine\n1\nlib/guestbook-1.0.0/ebin");
    // As after a hot upgrade, the workload has a file that the next release ships too.
    let (folder, file) = ("$RELEASE_ROOT/releases/2.0.0", "$RELEASE_ROOT/releases/2.0.0/vm.args");
    book.sh(&format!("mkdir -p {folder}; echo own >{file}")).ok();
    // Nor does what it plants for coming deployments count.
    let plant = "cd $RELEASE_ROOT/..; for id in 1 2 3 4 5 6 7 8 9; do mkdir -p changed/$id/bin; done; rmdir changed/1/bin; \
        for folder in changed/*/bin; do echo 'exit 1' >$folder/guestbook; done";
    book.sh(plant).ok();
    book.deploy(&[&book.second]).ok();
    book.line("rollback book").ok();
    assert_eq!(book.sh(&format!("cat {file}")).ok(), "own");
    // The workload cannot come upon its own code among its data.
    assert_eq!(book.sh("rm -rf /data/* /data/.[a-z]*; ls -A").ok(), "");
    book.line("restart book").ok();
    assert_eq!(book.page(), "Friends 1.0.0:");
}

#[needs(linux, releases)]
#[test]
fn a_hot_upgrade_that_is_made_permanent_outlasts_a_restart() {
    let shop = release("shop-debian-erts");
    let machine = Machine::default();
    machine.line("start beam --name app").ok();
    machine
        .donjon(&["deploy", "app", "--env", "SHOP_SECRET=a", "--env", "SHOP_ZONE=b", &shop])
        .ok();
    machine.donjon(&["deploy", "app", &machine.file("hot.erl", include_str!("hot.erl"))]).ok();
    assert_eq!(machine.line("call app hot:upgrade").ok(), r#""ok""#);
    assert_eq!(machine.line("status app --json").json()["version"], "9.9.9");
    machine.line("stop app").ok();
    machine.line("start beam --name app").ok();
    assert_eq!(machine.line("call app hot:booted").json(), "9.9.9");
    machine
        .donjon(&["deploy", "app", "--env", "SHOP_SECRET=a", "--env", "SHOP_ZONE=b", &shop])
        .ok();
    assert_ne!(machine.line("status app --json").json()["version"], "9.9.9");
}

#[needs(linux, releases)]
#[test]
fn under_load_twenty_deploys_turn_no_visitor_away() {
    let book = Guestbook::open("");
    let is_over = AtomicBool::new(false);
    let visit = || {
        let (mut pages, mut failures) = (0, Vec::new());
        while !is_over.load(Relaxed) {
            match ask(book.port, "GET / HTTP/1.0\r\n\r\n") {
                Ok(_) => pages += 1,
                Err(error) => failures.push(error.kind()),
            }
            // Other tests run meanwhile, and need processors and ports too.
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        (pages, failures)
    };
    std::thread::scope(|scope| {
        let visitors = [0; 4].map(|_| scope.spawn(visit));
        // A VM has time for only a few plain deploys.
        let chosen = |round: &usize| platform() != Platform::Vm || [0, 2, 4, 9, 14].contains(round);
        let rounds = Vec::from_iter((0..20).filter(chosen));
        let outcomes = Vec::from_iter(rounds.iter().map(|&round| match round {
            4 => book.line("restart book").status,
            9 => book.line("rollback book").status,
            14 => book.deploy(&["--env", "PORT=oops"]).status - 1,
            _ => book.deploy(&[[&book.first, &book.second][round % 2]]).status,
        }));
        is_over.store(true, Relaxed);
        assert_eq!(outcomes, vec![0; rounds.len()]);
        for (pages, failures) in visitors.map(|it| it.join().unwrap()) {
            assert!(pages >= 20 && failures.is_empty(), "{pages} pages, {failures:?}");
        }
    });
}

#[test]
fn a_pinned_enclave_refuses_all_that_would_open_it() {
    let machine = Machine::default();
    machine.file("vault.erl", "-module(vault). -export([ping/0]). ping() -> pong.");
    machine.line("start beam --name app --pin vault.erl").ok();
    machine.file("note", "text");
    for line in [
        "exec app -- ls",
        "cp app:/data out",
        "cp note app:/data",
        "deploy app --before true",
        "deploy app --env A=1",
        "deploy app --unset A",
        "deploy app --file note",
        "deploy app --check http://localhost/ vault.erl",
        "rollback app",
        "rollback app --with-data",
        "shell app",
    ] {
        machine.line(line).fails(3, "pinned");
    }
    machine.line("restart app").ok();
    assert_eq!(machine.line("call app vault:ping").json(), "pong");
    assert!(!std::path::Path::new(&machine.path("out")).exists());
}

#[test]
fn what_one_process_cannot_give_is_refused_by_name() {
    let machine = Machine::default();
    machine.line("start keys --name keys").ok();
    machine.line("exec keys -- ls").fails(1, "not available in a keys enclave");
    if platform().is_sgx() {
        machine.line("start beam --name app").ok();
        for line in ["exec app -- ls", "cp app:x .", "deploy app --before true"] {
            machine.line(line).fails(1, "not available on sgx");
        }
    }
}
