//! What the pages point to is there: files, headings, and the tests behind each claim.

use std::fs;
use std::path::Path;
use std::process::Command;

use donjon_tests::manual::Page;
use donjon_tests::{Outcome, checkout};

use crate::pages;

/// The text and the target of each link within the checkout.
fn links(page: &Page) -> impl Iterator<Item = (&str, &str)> {
    let links = page.prose.match_indices("](").filter_map(|(at, _)| {
        let (before, after) = (&page.prose[..at], &page.prose[at + 2..]);
        Some((before.rsplit_once('[')?.1, after.split_once(')')?.0))
    });
    links.filter(|(_, target)| !target.contains("://"))
}

fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    kept.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
}

/// A link to a Rust file whose text is one word in code style names a test in that file.
fn fault(page: &Page, text: &str, target: &str) -> Option<&'static str> {
    let (file, heading) = target.split_once('#').unwrap_or((target, ""));
    let own = checkout().join(&page.path);
    let path = if file.is_empty() { own } else { own.with_file_name(file) };
    if !path.exists() {
        return Some("no such file");
    }
    let contents = fs::read_to_string(&path).unwrap_or_default();
    let mut headings = contents.lines().filter(|line| line.starts_with('#'));
    if !heading.is_empty() && !headings.any(|it| anchor(it) == heading) {
        return Some("no such heading");
    }
    let word = text.strip_prefix('`')?.strip_suffix('`')?;
    let is_name = word.chars().all(|it| it.is_alphanumeric() || it == '_');
    let is_test = contents.contains(&format!("#[test]\nfn {word}("))
        || contents.contains(&format!("#[test]\n    fn {word}("));
    (is_name && Path::new(file).extension()? == "rs" && !is_test).then_some("no such test")
}

#[test]
fn every_link_leads_to_its_file_heading_or_test() {
    let mut faults = Vec::new();
    for page in pages() {
        for (text, target) in links(&page) {
            let fault = fault(&page, text, target);
            faults.extend(fault.map(|it| format!("{}: [{text}]({target}): {it}", page.path)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    let wrong =
        "[a](gone.md) [b](README.md#gone) [`anchor`](tests/suite/tests/manual/references.rs)";
    let page = Page::parse("README.md", wrong);
    let faults: Vec<_> = links(&page).flat_map(|(text, to)| fault(&page, text, to)).collect();
    assert_eq!(faults, ["no such file", "no such heading", "no such test"]);
}

#[test]
fn every_claim_of_the_threat_model_names_a_test() {
    let page = Page::read("SECURITY.md");
    let (claims, _) = page.prose.split_once("\n## What Donjon does not protect").unwrap();
    let claims: Vec<_> = claims.split("\n\n").filter(|it| it.starts_with("**")).collect();
    assert!(!claims.is_empty());
    for claim in claims {
        assert!(claim.contains("\n- [`") && claim.contains(".rs)"), "no test for: {claim}");
    }
}

/// What the `#[needs]` of a test lists.
fn needs_of<'a>(source: &'a str, test: &str) -> Vec<&'a str> {
    let (before, _) = source.split_once(&format!("fn {test}(")).expect(test);
    let mut attributes = before.trim_end().lines().rev().take_while(|it| it.contains("#["));
    let list = attributes.find_map(|it| it.trim().strip_prefix("#[needs(")?.strip_suffix(")]"));
    list.into_iter().flat_map(|it| it.split(", ")).collect()
}

#[test]
fn the_threat_model_marks_just_the_tests_that_make_test_leaves_out() {
    let (page, mut marked) = (Page::read("SECURITY.md"), 0);
    for line in page.prose.lines().filter_map(|line| line.strip_prefix("- [`")) {
        let Some((test, rest)) = line.split_once("`](") else { continue };
        let (file, mark) = rest.split_once(')').unwrap();
        let source = fs::read_to_string(checkout().join(file)).expect(file);
        let expected = needs_of(&source, test).into_iter().find_map(|need| match need {
            "sgx" | "gramine" => Some(" (Gramine only)"),
            "vm" => Some(" (test-vm only)"),
            _ => None,
        });
        assert_eq!(mark, expected.unwrap_or(""), "the mark of {test}");
        marked += usize::from(expected.is_some());
    }
    assert!(marked > 0);
}

/// `make soak` runs the ignored tests that have `soak_` in their names, and `make test-upgrade`
/// those in modules named `released`.
#[test]
fn the_long_tests_and_no_others_are_named_as_such() {
    let grep = |arguments: &[&str]| {
        let mut grep = Command::new("grep");
        grep.args(["-rh", "--include=*.rs", "--exclude-dir=target", "--exclude-dir=.git"]);
        let found = Outcome::of(grep.args(arguments).arg(checkout()), b"").ok();
        Vec::from_iter(found.lines().filter(|it| it.contains("fn ")).map(String::from))
    };
    let named = grep(&[r"^ *fn \w*soak_"]);
    assert_eq!(grep(&["-A1", r"^ *#\[ignore", "--exclude=released.rs"]), named);
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md");
    for page in pages().iter().filter(|page| page.path != readme.path) {
        assert!(links(&readme).any(|(_, target)| target == page.path), "{}", page.path);
    }
}
