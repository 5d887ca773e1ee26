//! What `donjon_module.h` offers.

use donjon_session::{Value, json};
use donjon_tests::eventually;

use crate::{Rig, assert_fails};

pub const EVERY_TYPE: &str = r#"[null, true, false, 0, -9223372036854775808, 9223372036854775807,
    9223372036854775808, -9223372036854775809, 18446744073709551615, -18446744073709551616,
    18446744073709551616, -340282366920938463463374607431768211457, -0.5, "", "é\u0000x",
    {"$bytes": ""}, {"$bytes": "AP8="}, [], [[1], [2, [3]]], {}, {"a": {"b": []}},
    {"$map": [[1, 2], [[3], null]]}, {"$atom": "ok"}, {"$tuple": [1, "x"]}, {"$term": "g2o="}]"#;

fn value(text: &str) -> Value {
    json::parse(text).unwrap()
}

#[test]
fn every_type_of_value_goes_in_and_out_and_what_cannot_be_sent_fails_the_call() {
    let rig = Rig::probing();
    let mut client = rig.client();
    assert_eq!(rig.line("call app add 2 3").ok(), "5");
    rig.line("call app add 2 3.5").fails(1, "add takes two integers");
    rig.line("call app add 2").fails(1, "add takes two integers");
    rig.line("call app add 2 9223372036854775808").fails(1, "add takes two integers");
    assert_eq!(client.call("nothing", []).unwrap(), Value::Null);
    assert_eq!(client.call("echo", [value(EVERY_TYPE)]).unwrap(), value(EVERY_TYPE));

    let mut mix = |word| {
        client.call("mix", ["true", "3", word, r#""abc""#, r#"{"inner": [7, 8]}"#].map(value))
    };
    let mixed = value(r#"[null, false, 1.5, {"$bytes": "YmM="}, {"key": 8}, -5]"#);
    assert_eq!(mix(r#""key""#).unwrap(), mixed);
    assert_fails(mix(r#""k\u0000ey""#), "wrong arguments");

    for (how, why) in [
        ("cycle", "nested more than 100 deep"),
        ("nan", "not finite"),
        ("latin1", "not UTF-8"),
        ("null", "points to NULL"),
        ("long", "64M at most"),
        ("type", "99 is not a donjon_type"),
        ("status", "failed with 7"),
    ] {
        assert_fails(client.call("unfit", [how.into()]), why);
    }
    assert_eq!(client.call("fill", [3.into()]).unwrap(), Value::Bytes(vec![0, 0, 9]));
    assert_fails(client.call("fill", [((64 << 20) + 1).into()]), "64M at most");
    let largest = Value::Bytes([1, 2, 3, 4].repeat(16 << 20));
    assert!(client.call("echo", [largest.clone()]).unwrap() == largest);
}

#[test]
fn storage_files_and_the_log_outlive_a_restart() {
    let rig = Rig::probing();
    let mut client = rig.client();
    client.call("put", ["kept".into(), value(EVERY_TYPE)]).unwrap();
    client.call("put", ["gone".into(), 1.into()]).unwrap();
    client.call("delete", ["gone".into()]).unwrap();
    assert_fails(client.call("put", [Value::Text("k".repeat(1025)), 1.into()]), "1024 bytes");
    client.call("save", ["/data/note".into(), "sealed".into()]).unwrap();
    client.call("save", ["/tmp/note".into(), "fleeting".into()]).unwrap();
    client.call("say", ["by the header".into(), "by printf".into()]).unwrap();
    let has_both = || {
        let log = rig.line("logs app").ok();
        log.contains("by the header") && log.contains("by printf")
    };
    eventually("both lines are in the log", || has_both().then_some(()));

    rig.line("stop app").ok();
    assert_fails(client.call("nothing", []), "cannot reach");
    rig.line("start native --name app").ok();
    assert_eq!(client.call("get", ["kept".into()]).unwrap(), value(EVERY_TYPE));
    assert_eq!(client.call("get", ["gone".into()]).unwrap(), Value::Null);
    assert_eq!(client.call("load", ["note".into()]).unwrap(), "sealed".into());
    assert_fails(client.call("load", ["/tmp/note".into()]), "failed with 1");
    assert!(has_both());
}

#[test]
fn variables_and_files_are_given_with_a_library_or_after_it() {
    let rig = Rig::probing();
    rig.file("model.txt", "weights");
    assert_eq!(rig.line(r#"call app variable "UNIT""#).ok(), "null");
    rig.line("deploy app --env UNIT=kg").ok();
    rig.line("deploy app --file model.txt").ok();
    assert_eq!(rig.line(r#"call app variable "UNIT""#).json(), "kg");
    assert_eq!(rig.line(r#"call app load "model.txt""#).json(), "weights");
}

#[test]
fn calls_run_at_once_unless_the_library_asks_for_one_at_a_time() {
    let rig = Rig::probing();
    rig.shell("cc $MODULE $TOP/examples/counter/counter.c -o counter.so").ok();
    rig.line("deploy app counter.so").ok();
    let visit = || {
        let mut client = rig.client();
        client.call("meet", []).unwrap();
        (0..25).for_each(|_| _ = client.call("increment", []).unwrap());
    };
    std::thread::scope(|scope| _ = [(); 4].map(|()| scope.spawn(visit)));
    assert_eq!(rig.line("call app return").ok(), "100");
}

#[test]
fn what_was_given_with_a_rejected_first_library_does_not_stay() {
    let rig = Rig::default();
    rig.file("note", "given");
    rig.shell(
        "cc $MODULE $CODE/probe.c -o probe.so
         echo 'int absent(void); int main(void) { return absent(); }' | cc $MODULE -x c - -o bad.so",
    )
    .ok();
    rig.line("start native --name app").ok();
    rig.line("deploy app --env UNIT=kg --file note bad.so").fails(1, "undefined symbol: absent");
    rig.line("deploy app probe.so").ok();
    assert_eq!(rig.line(r#"call app variable "UNIT""#).ok(), "null");

    // A file of that name is the library's own again, and is sealed.
    rig.line(r#"call app save "note" "own""#).ok();
    rig.line("stop app").ok();
    rig.line("start native --name app").ok();
    assert_eq!(rig.line(r#"call app load "note""#).json(), "own");
}
