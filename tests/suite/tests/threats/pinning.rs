//! A pinned enclave runs its code and nothing else, whatever its owner asks.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_tests::{Machine, Outcome, Platform, free_port, platform};

const TALLY: &str = include_str!("tally.erl");
/// `fun erlang:halt/0`, in the external term format.
const FUN: &[u8] = b"\x83\x71\x77\x06erlang\x77\x04halt\x61\x00";

fn owner() -> Machine {
    let owner = Machine::default();
    owner.file("tally.erl", TALLY);
    owner.file("extra.erl", "-module(extra).");
    fs::create_dir(owner.path("changed")).unwrap();
    owner.file("changed/tally.erl", TALLY.replace("A + B", "A - B"));
    owner
}

#[test]
fn a_pinned_enclave_takes_its_own_code_once_and_nothing_with_it() {
    let (owner, address) = (owner(), format!("127.0.0.1:{}", free_port()));
    let donjon = |line: &str| owner.line(line);
    donjon("pack beam --name fixed --pin tally.erl --out bundle").ok();
    let _launcher = owner.daemon(&["launch", "bundle", "--listen", &address]);
    donjon(&format!("connect fixed {address} --trust-simulated {}", owner.host_key())).ok();

    donjon("deploy fixed changed/tally.erl").fails(3, "pinned to other code");
    donjon("deploy fixed tally.erl extra.erl").fails(3, "pinned to other code");
    donjon("deploy fixed --env ERL_FLAGS=-noshell tally.erl").fails(3, "no --env");
    donjon("deploy fixed --file extra.erl tally.erl").fails(3, "no --file");
    donjon("deploy fixed tally.erl").ok();
    for more in ["tally.erl", "changed/tally.erl", "--env UNIT=kg", "--file extra.erl"] {
        donjon(&format!("deploy fixed {more}")).fails(3, "takes no more");
    }
    assert_eq!(donjon("call --receipt receipt fixed tally:add 2 3").ok(), "5");
    let report = donjon("verify receipt --code tally.erl --json").json();
    assert_eq!(report["pinned"], true);
    assert!(!report["notes"].to_string().contains("not pinned"));
}

#[test]
fn only_exposed_functions_are_called_with_data_only_and_there_is_no_upgrade() {
    let owner = owner();
    let donjon = |line: &str| owner.line(line);
    donjon("start beam --name fixed --pin tally.erl --expose tally:echo").ok();
    donjon("start beam --name loose").ok();
    donjon("deploy loose tally.erl").ok();
    assert_eq!(donjon("call fixed tally:echo 1").ok(), "1");

    for call in ["tally:add 2 3", "erlang:abs 1", "tally:module_info"] {
        donjon(&format!("call loose {call}")).ok();
        donjon(&format!("call fixed {call}")).fails(3, "not among the pinned functions");
    }
    let fun = format!(r#"{{"$term":"{}"}}"#, BASE64_STANDARD.encode(FUN));
    for argument in [fun.clone(), format!(r#"[1,{{"deep":{{"$tuple":[{fun}]}}}}]"#)] {
        donjon(&format!("call loose tally:echo {argument}")).ok();
        donjon(&format!("call fixed tally:echo {argument}")).fails(1, "holds a fun");
    }

    donjon("upgrade fixed --memory 2G").fails(1, "pinned");
    donjon("upgrade loose --pin tally.erl").fails(1, "pinned");
    donjon("upgrade loose --memory 2G").ok();
    assert_eq!(donjon("call fixed tally:echo 1").ok(), "1");
}

#[test]
fn a_pinned_enclave_does_not_open_state_that_its_owner_prepared() {
    let (owner, address) = (owner(), format!("127.0.0.1:{}", free_port()));
    let donjon = |line: &str| owner.line(line);
    let launch = |options: &str| {
        donjon(&format!("pack beam --name fixed --out bundle{options}")).ok();
        owner.daemon(&["launch", "bundle", "--listen", &address])
    };
    let loose = launch("");
    donjon(&format!("connect fixed {address} --trust-simulated {}", owner.host_key())).ok();
    donjon("deploy fixed tally.erl").ok();
    loose.terminate();

    let pinned = launch(" --pin tally.erl");
    donjon("unlock fixed").fails(3, "takes no state from its owner");
    pinned.terminate();

    let _other = launch(" --memory 2G");
    donjon("unlock fixed").ok();
    assert_eq!(donjon("call fixed tally:add 2 3").ok(), "5");
}

#[test]
fn a_pinned_run_takes_no_other_code_and_no_variables() {
    let owner = owner();
    let run = |rest: &str| {
        let line = format!("run --pin tally.erl {rest} pears");
        Outcome::of(&mut owner.command(&line.split(' ').collect::<Vec<_>>()), b"12\n")
    };
    assert_eq!(run("tally.erl").ok(), "pears none 12");
    assert_eq!(run("changed/tally.erl").fails(3, "pinned to other code").stdout, "");
    assert_eq!(run("--env UNIT=kg tally.erl").fails(3, "no --env").stdout, "");
}

#[test]
fn a_pinned_enclave_resumes_without_the_cache_or_what_its_bundle_was_made_from() {
    let (owner, host) = (Machine::default(), Machine::default());
    let address = format!("127.0.0.1:{}", free_port());
    host.file("users", owner.whoami());
    let serve = || host.daemon(&["serve", "--listen", &address, "--users", "users"]);
    let server = serve();
    owner.file(
        "notes.lua",
        r#"return {
        put = function(text) local file = io.open("n", "w") file:write(text) file:close() end,
        get = function() return io.open("n"):read("a") end,
    }"#,
    );
    // What `--with` named is gone after this, as an old library is after an update.
    let with = match platform() {
        Platform::Process | Platform::Vm => format!("--with {}", owner.path("tool")),
        _ => String::new(),
    };
    fs::copy("/bin/true", owner.path("tool")).unwrap();
    let remote = format!("--on {address} --trust-simulated {}", host.host_key());
    for (name, place) in [("here", ""), ("there", &remote)] {
        owner.line(&format!("start lua --name {name} --pin notes.lua {with} {place}")).ok();
        owner.line(&format!(r#"call {name} put "kept""#)).ok();
    }
    fs::remove_file(owner.path("tool")).unwrap();
    owner.line("stop here").ok();
    server.terminate();
    for machine in [&owner, &host] {
        fs::remove_dir_all(machine.home().join("cache")).unwrap();
    }

    let _server = serve();
    assert_eq!(owner.line("call there get").json(), "kept");
    owner.line("start lua --name here").ok();
    assert_eq!(owner.line("call here get").json(), "kept");

    owner.line("stop there").ok();
    fs::remove_dir_all(owner.home().join("cache")).unwrap();
    owner.line("start lua --name there").ok();
    assert_eq!(owner.line("call there get").json(), "kept");
}

#[test]
fn a_pinned_enclave_that_has_state_starts_even_if_its_bundle_cannot_be_kept() {
    let owner = Machine::default();
    owner.file("one.lua", "return { get = function() return 1 end }");
    owner.line("start lua --name one --pin one.lua").ok();
    owner.line("stop one").ok();
    fs::remove_dir_all(owner.home().join("enclaves/one/pinned")).unwrap();
    owner.file("home/enclaves/one/pinned", "in the way");
    owner.line("start lua --name one").fails(0, "cannot keep the pinned bundle");
    assert_eq!(owner.line("call one get").json(), 1);
}
