//! JSON at the command line, terms inside.

use donjon_tests::Outcome;
use serde_json::json;

use crate::node::{NAME, Node};
use crate::otp::Otp;

on_both_otps!(values_cross_a_call);

fn values_cross_a_call(otp: &Otp) {
    let node = Node::start(&otp.folder, &[]);
    node.add_probe();
    each_value_is_the_term_it_should_be_and_comes_back(&node);
    results_are_plain_unless_exact(&node);
    other_terms_travel_opaquely(&node);
    nesting_is_limited(&node);
    a_large_argument_comes_from_standard_input(&node);
}

fn exact(node: &Node, function: &str, argument: &str) -> String {
    node.machine.donjon(&["call", "--exact", NAME, function, argument]).ok()
}

fn each_value_is_the_term_it_should_be_and_comes_back(node: &Node) {
    // Either side of each width that CBOR or the external term format changes at.
    let integers = "[0,23,24,255,256,-1,-24,-25,2147483647,2147483648,-2147483648,-2147483649,\
        4294967296,9223372036854775808,18446744073709551615,18446744073709551616,\
        -18446744073709551616,-18446744073709551617]";
    let huge = format!("[{0},-{0}]", "1234567890".repeat(100));
    for (value, term) in [
        (integers, integers),
        (&huge, &huge),
        ("-7", "-7"),
        (
            "[1.0,-0.0,0.1,5e-324,1.7976931348623157e308]",
            "[1.0,-0.0,0.1,5.0e-324,1.7976931348623157e308]",
        ),
        ("[null,true,false,[],{}]", "[null,true,false,[],#{}]"),
        (r#"["","é\n\u0000"]"#, "[<<>>,<<195,169,10,0>>]"),
        (r#"{"$bytes":"AP+A"}"#, "<<0,255,128>>"),
        (r#"{"a":{"b":[1]}}"#, "#{<<97>> => #{<<98>> => [1]}}"),
        (r#"{"$map":[[1,2]]}"#, "#{1 => 2}"),
        (r#"{"$tuple":[{"$atom":"ok"},{"$tuple":[]}]}"#, "{ok,{}}"),
    ] {
        assert_eq!(node.call("probe:show", &[value]).json(), term);
        assert_eq!(exact(node, "probe:echo", value), value);
    }
}

fn results_are_plain_unless_exact(node: &Node) {
    let term = "{ok, #{key => nil}}";
    assert_eq!(node.eval(term), json!(["ok", {"key": null}]));
    assert_eq!(
        exact(node, "probe:eval", &json!(term).to_string()),
        r#"{"$tuple":[{"$atom":"ok"},{"$map":[[{"$atom":"key"},{"$atom":"nil"}]]}]}"#
    );
}

fn other_terms_travel_opaquely(node: &Node) {
    let opaque = node.eval("[whereis(init), [1 | 2], <<1:3>>]");
    assert!(opaque.as_array().unwrap().iter().all(|it| it["$term"].is_string()), "{opaque}");
    let shown = node.call("probe:show", &[&opaque.to_string()]).json();
    assert_eq!(shown, "[<0.0.0>,[1|2],<<1:3>>]");
}

fn nesting_is_limited(node: &Node) {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(node.call("probe:echo", &[&nested(100)]).ok(), nested(100));
    for depth in [101, 50_000] {
        node.call("probe:echo", &[&nested(depth)]).fails(2, "nested more than 100 deep");
    }
    // A deeper result is not lost: the rest of it is one opaque term.
    let deep = r#""lists:foldl(fun(_, Inner) -> [Inner] end, [], lists:seq(1, 500))""#;
    let result = node.call("probe:eval", &[deep]).ok();
    assert!(result.starts_with(&("[".repeat(100) + r#"{"$term":"#)), "{result}");
}

fn a_large_argument_comes_from_standard_input(node: &Node) {
    let text = json!("0123456789".repeat(300_000));
    let mut call = node.machine.command(&["call", NAME, "probe:echo", "-"]);
    assert!(Outcome::of(&mut call, text.to_string().as_bytes()).json() == text);
}
