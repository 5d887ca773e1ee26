//! `donjon.wrap` and `donjon.batch`.

use donjon_tests::{Machine, free_port};

use crate::{INTERPRETERS, lua, run, start, with_fixtures};

fn in_both(script: &str, last_words: &str) {
    let machine = with_fixtures();
    start(&machine, "probe", &["probe.lua"]);
    for interpreter in INTERPRETERS {
        assert_eq!(run(&machine, interpreter, &[script]).ok(), last_words);
    }
}

#[test]
fn values_results_and_errors_cross_intact() {
    in_both("values.lua", "all crossed");
}

#[test]
fn a_batch_runs_in_order_whatever_its_size() {
    in_both("batches.lua", "all batched");
}

#[test]
fn wrap_starts_an_enclave_and_deploys_the_source_as_it_is_now() {
    let machine = with_fixtures();
    std::fs::create_dir(machine.path("shop")).unwrap();
    let prices = r#"
        local prices = donjon.wrap("shop.prices", { start = launch, deploy = { "--env", "NOTE=it's $HOME" } })
        print(prices.of("apples"))"#;
    machine.file(
        "shop/prices.lua",
        r#"local list = require("shop.list")
        return { of = function(name) return list[name], os.getenv("NOTE") end }"#,
    );
    for (price, interpreter) in INTERPRETERS.iter().enumerate() {
        machine.file("shop/list.lua", format!("return {{ apples = {price} }}"));
        assert_eq!(lua(&machine, interpreter, prices).ok(), format!("{price}\tit's $HOME"));
    }
    assert_eq!(machine.ps_entry("shop.prices")["kind"], "lua");

    let places = r#"local inside = donjon.wrap("probe", { enclave = "other", start = launch })
        print(inside.is_inside(), require("probe").is_inside())"#;
    assert_eq!(lua(&machine, "lua5.4", places).ok(), "true\tfalse");
}

#[test]
fn a_module_may_be_a_folder() {
    let machine = Machine::default();
    std::fs::create_dir(machine.path("sums")).unwrap();
    machine.file("sums/init.lua", "return { add = function(a, b) return a + b end }");
    let chunk = r#"print(donjon.wrap("sums", { start = launch }).add(2, 3))"#;
    assert_eq!(lua(&machine, "lua5.4", chunk).ok(), "5");
}

#[test]
fn a_module_requires_what_it_would_outside() {
    let machine = Machine::default();
    std::fs::create_dir(machine.path("shop")).unwrap();
    machine.file("util.lua", "return 'top'");
    machine.file("shop/util.lua", "return 'beside'");
    machine.file("shop/which.lua", "return { util = function() return (require 'util') end }");
    let chunk = r#"print(require("shop/which").util(), donjon.wrap("shop/which", { start = launch }).util())"#;
    assert_eq!(lua(&machine, "lua5.4", chunk).ok(), "top\ttop");
}

#[test]
fn mistakes_are_named() {
    let machine = with_fixtures();
    machine.file("broken.lua", "return {\n  = }");
    for (chunk, complaint) in [
        (r#"donjon.wrap("absent")"#, "absent is not on package.path, and no token for `absent`"),
        (r#"donjon.wrap("broken", { start = launch })"#, "broken.lua:2:"),
        (r#"donjon.wrap("probe", { enclav = "x" })"#, "wrap has no option enclav"),
        (r#"donjon.wrap("probe", { enclave = "a b" })"#, "a b"),
        (r#"donjon.wrap("probe", { start = "--memory 1G" })"#, "start must be a list of words"),
        (r#"donjon.wrap({})"#, "wrap takes the name of a module"),
    ] {
        lua(&machine, "lua5.4", chunk).fails(1, complaint);
    }
}

#[test]
fn calls_go_on_after_a_limit_and_after_a_restart() {
    let machine = with_fixtures();
    let chunk = r#"
        local check, command = require("check"), require("donjon.command")
        local probe = donjon.wrap("probe", { start = { "--timeout", "9s", table.unpack(launch) } })
        check.fails("time", probe.spin)
        print(probe.echo("served"))
        assert(not command.run({ "stop", "probe" }))
        check.fails("donjon: ", probe.echo)
        check.fails("stopped", probe.echo)
        assert(not command.run({ "start", "lua", "--name", "probe" }))
        print(probe.echo("again"))"#;
    assert_eq!(lua(&machine, "lua5.4", chunk).ok(), "served\nagain");
}

#[test]
fn the_enclave_may_be_remote_and_a_caller_is_held_to_its_grant() {
    let (host, owner, caller) = (Machine::default(), with_fixtures(), Machine::default());
    let (address, key) = (format!("127.0.0.1:{}", free_port()), host.host_key());
    host.file("users", owner.whoami());
    let _server = host.daemon(&["serve", "--listen", &address, "--users", "users"]);

    let wrap = |trust: &str| {
        let options = format!(r#""--on", "{address}", {trust} table.unpack(launch)"#);
        let chunk =
            format!(r#"print(donjon.wrap("probe", {{ start = {{ {options} }} }}).count())"#);
        lua(&owner, "lua5.4", &chunk)
    };
    if donjon_tests::platform() != donjon_tests::Platform::Hardware {
        wrap("").fails(1, "simulated");
    }
    assert_eq!(wrap(&format!(r#""--trust-simulated", "{key}","#)).ok(), "1");

    let token = caller.path("token");
    owner.donjon(&["grant", "probe", "thin", "--allow", "call:probe:count", "--out", &token]).ok();
    caller
        .donjon(&["connect", "probe", &address, "--token", &token, "--trust-simulated", &key])
        .ok();
    let chunk = r#"local probe = donjon.wrap("probe")
        print(donjon.batch(probe.count, { {}, {} })[2][2])
        probe.echo()"#;
    assert_eq!(lua(&caller, "luajit", chunk).fails(1, "probe:echo").stdout, "3\n");
}

#[test]
fn a_forked_child_and_its_parent_both_go_on_calling() {
    let machine = with_fixtures();
    start(&machine, "probe", &["probe.lua"]);
    let chunk = r#"
        local ffi, probe = require("ffi"), donjon.wrap("probe", { deploy = false })
        ffi.cdef("int fork(void); int wait(int *);")
        local child, status = ffi.C.fork(), ffi.new("int[1]")
        for i = 1, 200 do assert(probe.echo(child + i) == child + i) end
        if child > 0 then print(ffi.C.wait(status) == child, status[0], probe.echo("after")) end"#;
    assert_eq!(lua(&machine, "luajit", chunk).ok(), "true\t0\tafter");
}

#[test]
fn a_finalizer_may_call_while_results_are_being_built() {
    let machine = with_fixtures();
    start(&machine, "probe", &["probe.lua"]);
    let chunk = r#"
        local probe, rows, calls = donjon.wrap("probe", { deploy = false }), {}, 0
        for i = 1, 20000 do rows[i] = { i } end
        collectgarbage("generational")
        setmetatable({}, { __gc = function() calls = calls + probe.echo(1) end })
        local back = probe.echo(rows)
        print(calls, #back, back[20000][1])"#;
    assert_eq!(lua(&machine, "lua5.4", chunk).ok(), "1\t20000\t20000");
}
