//! What `require` finds, and what it must not.

use std::process::Command;

use donjon_admin::workload::lua::required_names;
use donjon_protocol::lua::module_name;
use donjon_tests::Outcome;

use crate::{machine_with, stock, write};

#[test]
fn modules_come_from_beside_the_script_and_from_lua_path() {
    let machine = machine_with(&[
        (
            "app/main.lua",
            "print(require 'near', require 'pack', require(arg[1]), (require('far')))",
        ),
        ("app/near.lua", "\u{feff}return 'near ' .. ..."),
        ("app/pack/init.lua", "return require 'pack/inner'"),
        ("app/pack/inner.lua", "return 'inner'"),
        ("app/by/name.lua", "return require('by.' .. 'other')"),
        ("app/by/other.lua", "return 'computed'"),
        ("app/broken.lua", "\nreturn return"),
        ("elsewhere/far.lua", "return 'far'"),
    ]);
    let run = |module| {
        let mut command = machine.command(&["run", "app/main.lua", module]);
        Outcome::of(command.env("LUA_PATH", "elsewhere/?.lua;;"), b"")
    };
    assert_eq!(run("by.name").ok(), "near near\tinner\tcomputed\tfar");
    run("absent").fails(1, "main.lua:1: module 'absent' not found");
    run("broken").fails(1, "./broken.lua:2:");
}

#[test]
fn a_script_gets_nothing_but_modules_from_its_owner() {
    let script = "for _, name in ipairs(arg) do print((pcall(require, name))) end";
    let machine = machine_with(&[
        ("app/main.lua", script),
        ("app/fine.lua", ""),
        ("app/notes", ""),
        ("app/.hidden.lua", ""),
        ("private/key.lua", ""),
    ]);
    let absolute = machine.path("private/key");
    let names = ["fine", "notes", ".hidden", "../private/key", "...private.key", &absolute];
    let mut command = machine.command(&[&["run", "app/main.lua"], &names[..]].concat());
    let found = Outcome::of(command.env("LUA_PATH", "app/?;app/?.lua"), b"").ok();
    assert_eq!(found, "true\nfalse\nfalse\nfalse\nfalse\nfalse");
}

#[test]
fn no_text_makes_a_name_that_leaves_its_folder() {
    let pieces =
        ["require", "(", "'", "\"", "[[", "]]", "a", ".", "..", "/", "\0", "é", " ", "?", ";"];
    let (mut seed, mut accepted) = (1u64, 0);
    for _ in 0..20_000 {
        let mut piece = || {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            pieces[(seed >> 33) as usize % pieces.len()]
        };
        let text = format!("require '{}{}{}'{}", piece(), piece(), piece(), piece());
        for name in
            required_names(text.as_bytes()).iter().filter_map(|it| module_name(it.as_bytes()))
        {
            donjon_protocol::workload::check_path(&name.replace('.', "/")).unwrap();
            accepted += 1;
        }
    }
    assert!(accepted > 100);
}

#[test]
fn cjson_and_lpeg_load_when_the_owner_allows_c() {
    let script = r#"
        local json, lpeg = require "cjson", require(arg[1])
        local number = lpeg.C(lpeg.R "09" ^ 1) / tonumber
        print(json.encode(lpeg.Ct(number * ("," * number) ^ 0):match "1,22,333"))
        print(require("cjson.safe").decode "{")
        print(pcall(json.decode, "nonsense"))
        print(require("re").match("hello world", "{%a+}"))
    "#;
    let machine = machine_with(&[("x.lua", script)]);
    let expected = stock(&machine, &["x.lua", "lpeg"], b"").ok();
    assert!(expected.starts_with("[1,22,333]"));
    assert_eq!(machine.line("run --c-modules x.lua lpeg").ok(), expected);
    assert_eq!(machine.line("run --c-modules --pin x.lua x.lua lpeg").ok(), expected);
    machine.line("run x.lua lpeg").fails(1, "--c-modules");
    machine.file("computed.lua", "print(require(arg[1]).encode {true})");
    assert_eq!(machine.line("run --c-modules computed.lua cjson").ok(), "[true]");
}

#[test]
fn a_c_module_brings_its_library_and_survives_a_restart() {
    let module = r#"
        long twice(long); void lua_pushinteger(void *, long long);
        int luaopen_answer(void *state) { lua_pushinteger(state, twice(21)); return 1; }
    "#;
    let machine =
        machine_with(&[("twice.c", "long twice(long n) { return 2 * n; }"), ("answer.c", module)]);
    for line in ["twice.c -o libtwice.so", "answer.c -o answer.so -L. -ltwice -Wl,-rpath,$ORIGIN"] {
        let mut cc = Command::new("cc");
        Outcome::of(
            cc.args(["-shared", "-fPIC"]).args(line.split(' ')).current_dir(machine.path("")),
            b"",
        )
        .ok();
    }
    write(&machine, &[("app.lua", "return { get = function() return (require 'answer') end }")]);
    machine.line("start lua --name app").ok();
    machine.line("deploy app --c-modules app.lua").ok();
    assert_eq!(machine.line("call app get").ok(), "42");
    crate::restart(&machine);
    assert_eq!(machine.line("call app get").ok(), "42");
}
