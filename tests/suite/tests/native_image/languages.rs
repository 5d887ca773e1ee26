//! Modules in C++ and in Rust.

use donjon_session::{Value, json};
use donjon_tests::{Outcome, eventually, kill};

use crate::modules::EVERY_TYPE;
use crate::{Rig, assert_fails};

#[test]
fn cxx_has_constructors_streams_and_exceptions() {
    let rig = Rig::default();
    rig.shell("c++ $MODULE $CODE/words.cpp -o words.so").ok();
    let run = Outcome::of(&mut rig.command(&["run", "words.so"]), b"a b");
    assert_eq!(run.ok(), "hello, a\nhello, b");

    rig.line("start native --name app").ok();
    rig.line("call app greet").fails(1, "no library yet");
    rig.line("deploy app words.so").ok();
    assert_eq!(rig.line(r#"call app greet "ann""#).json(), "hello, ann");
    rig.line("call app greet 1").fails(1, "greet takes a name");
    rig.line("stop app").ok();
    rig.line("start native --name app").ok();
    assert_eq!(rig.line(r#"call app greet "+bo""#).json(), "hello, ann+bo");
}

#[test]
fn rust_has_every_value_storage_errors_and_panics() {
    let rig = Rig::default();
    rig.shell(
        "rustc --edition 2024 --crate-type rlib --crate-name donjon_module \
             $TOP/module/src/lib.rs
         rustc --edition 2024 --crate-type cdylib -C strip=debuginfo \
             --extern donjon_module=libdonjon_module.rlib $CODE/rusty.rs",
    )
    .ok();
    rig.line("start native --name app").ok();
    rig.line("deploy app librusty.so").ok();
    let (mut client, pid) = (rig.client(), rig.pid("app"));
    let every_type = json::parse(EVERY_TYPE).unwrap();
    assert_eq!(client.call("swap", [every_type.clone()]).unwrap(), Value::Null);
    assert_eq!(client.call("swap", [1.into()]).unwrap(), every_type);
    assert_eq!(client.call("forget", []).unwrap(), Value::Bool(true));
    assert_eq!(client.call("swap", [2.into()]).unwrap(), Value::Null);

    assert_fails(client.call("swap", []), "swap takes one value");
    assert_fails(client.call("overreach", []), "1024 bytes");
    assert_fails(client.call("first", []), "panicked");
    assert_eq!(client.call("first", [3.into()]).unwrap(), 3.into());
    assert_eq!(rig.pid("app"), pid);
    eventually("the log shows where", || {
        let log = rig.line("logs app").ok();
        (log.contains("forgetting") && log.contains("panicked at")).then_some(())
    });
}

#[test]
fn files_are_sealed_however_c_and_cxx_change_them() {
    let rig = Rig::default();
    rig.shell("c++ $MODULE $CODE/paths.cpp -o paths.so").ok();
    rig.line("start native --name app").ok();
    rig.line("deploy app paths.so").ok();
    rig.line("call app change").ok();
    let before = rig.line("call app list").json();
    assert_eq!(before, "a=replaced b=created f=at g=created h=copied i=redirected j= ");
    rig.line("call app unseen").ok();
    let kept = rig.line("call app list").json();
    kill(rig.pid("app"));
    assert_eq!(rig.line("call app list").json(), kept);
}
