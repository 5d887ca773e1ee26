//! The attribute that has a test ignored where it cannot run.
//!
//! Rust's test runner cannot skip a test once it has begun, so the choice is made at compile time.

#[path = "../../src/table.rs"]
mod table;

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// The crate through which tests use this attribute.
const LIBRARY: &str = "donjon_test_needs";

/// Lists what a test needs, as in `#[needs(process, root)]`. It stands above `#[test]`.
///
/// The test is ignored if a need is not met. With `CI=true` it fails instead, unless it is a test
/// for another platform.
#[proc_macro_attribute]
pub fn needs(names: TokenStream, test: TokenStream) -> TokenStream {
    let names = names.to_string();
    let names: Vec<_> = names.split(',').map(str::trim).collect();
    let mut test = Vec::from_iter(test);
    assert!(has_attribute(&test, "test"), "#[needs] belongs above a #[test]");

    let Some(TokenTree::Group(body)) = test.pop() else { panic!("a test ends with its body") };
    let mut steps = code(&format!("::{LIBRARY}::require(&{names:?});"));
    steps.extend(body.stream());
    let mut checked_body = Group::new(Delimiter::Brace, steps);
    checked_body.set_span(body.span());

    // Cargo compiles a crate again when a variable that it has read with `option_env!` changes.
    let mut output = TokenStream::new();
    for variable in deciding_variables(&names) {
        output.extend(code(&format!("const _: Option<&str> = option_env!({variable:?});")));
    }
    if let Some(reason) = reason_to_ignore(&names).filter(|_| !has_attribute(&test, "ignore")) {
        output.extend(code(&format!("#[ignore = {reason:?}]")));
    }
    output.extend(test.into_iter().chain([checked_body.into()]));
    output
}

fn reason_to_ignore(names: &[&str]) -> Option<String> {
    let is_ci = std::env::var("CI").as_deref() == Ok("true");
    let excuses = names.iter().filter(|name| !is_ci || table::PLATFORM_NEEDS.contains(name));
    let unmet = excuses.map(|name| table::need(name)).find(|need| !need.is_met)?;
    Some(format!("it needs {}", unmet.what))
}

/// Cargo cannot see that a missing file has come, or that the user is another. So a test that lacks
/// something also depends on `DONJON_TEST_RUN`, which `make` changes for each run.
fn deciding_variables(names: &[&str]) -> Vec<&'static str> {
    let (of_platform, of_machine): (Vec<&str>, Vec<&str>) =
        names.iter().partition(|name| table::PLATFORM_NEEDS.contains(name));
    let mut variables = Vec::new();
    if !of_platform.is_empty() {
        variables.push("DONJON_TEST_PLATFORM");
    }
    if of_machine.iter().any(|name| !table::need(name).is_met) {
        variables.extend(["CI", "DONJON_TEST_RUN"]);
    }
    variables
}

fn has_attribute(item: &[TokenTree], name: &str) -> bool {
    item.iter().any(|token| match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Bracket => {
            group.stream().into_iter().next().is_some_and(|first| first.to_string() == name)
        }
        _ => false,
    })
}

fn code(text: &str) -> TokenStream {
    text.parse().unwrap()
}
