//! No write that is accepted keeps the enclave from starting, and history does not pile up.

use donjon_tests::{eventually, platform};
use serde_json::json;

use crate::rig::App;

#[test]
fn a_byte_far_out_is_kept_or_refused() {
    let app = App::native("ways", "", "");
    let mut lengths = Vec::new();
    for (name, offset) in [("a", 1u64 << 62), ("b", 1 << 62), ("c", 1 << 32)] {
        let is_taken = app.call("write_far_out", json!([name, offset])).json() == true;
        // Gramine has no holes.
        assert!(is_taken || offset > 1 << 32 || platform().is_sgx());
        lengths.push((name, if is_taken { offset + 1 } else { 0 }));
    }
    app.crash();
    for (name, length) in lengths {
        assert_eq!(app.call("length", json!([name])).json(), length);
    }
}

#[test]
fn more_than_the_memory_is_kept_or_refused() {
    let app = App::native("ways", "", "--memory 128M");
    let pid = app.pid("app");
    let fill = |number: usize| app.call("fill", json!([number.to_string(), 16, b'a']));
    let refusal = (0..9).map(|number| (number, fill(number))).find(|(_, it)| it.status != 0);
    let kept = refusal.map_or(9, |(number, outcome)| {
        outcome.fails(1, "No space left");
        number
    });
    assert!(kept > 0 && app.pid("app") == pid);
    app.crash();
    assert_eq!(app.call("length", json!([(kept - 1).to_string()])).json(), 16 << 20);
    (0..2).for_each(|number| _ = app.call("remove", json!([number.to_string()])).ok());
    fill(0).ok();
}

#[test]
fn overwritten_data_gives_its_space_back() {
    let app = App::native("ways", "", "");
    app.call("make_odd_things", json!([])).ok();
    let before = app.call("describe_odd_things", json!([])).json();
    (b'a'..=b'z').for_each(|byte| _ = app.call("fill", json!(["churn", 4, byte])).ok());
    eventually("space is reclaimed", || (app.disk_use() < 52 << 20).then_some(()));
    app.crash();
    assert!(app.call("get", json!(["churn"])).ok().starts_with("\"zzz"));
    assert_eq!(app.call("describe_odd_things", json!([])).json(), before);
}
