//! Each mistake gets an error that says what is wrong, and the node lives on.

use std::fs;
use std::path::Path;
use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome, release};
use tar::EntryType;

use crate::node::Node;
use crate::otp::Otp;
use crate::programs::TOOL;

on_both_otps!(bad_source_is_reported_by_file_and_line, a_failed_call_is_explained);

fn bad_source_is_reported_by_file_and_line(otp: &Otp) {
    let node = Node::start(&otp.folder, &[]);
    let module = |name: &str, rest: &str| {
        let source = format!("-module({name}).\n-export([main/1]).\n{rest}\n");
        node.machine.file(&format!("{name}.erl"), source)
    };
    node.deploy(&[&module("app", "main(_) -> first.")]).ok();
    node.mark();

    let broken = module("app", "main(_) ->\n    second second.");
    node.deploy(&[&broken]).fails(1, "app.erl:4:12: syntax error");
    otp.run(&node.machine, &[&broken]).fails(1, "app.erl:4:12: syntax error");
    node.machine.file("bad.hrl", "\n-record(oops.\n");
    let includer = module("includer", "-include(\"bad.hrl\").\nmain(_) -> ok.");
    node.deploy(&[&includer]).fails(1, "bad.hrl:2:");

    // One bad file keeps the good one beside it out as well.
    let files = [module("app", "main(_) -> third."), module("other", "main(_) -> Unbound.")];
    node.deploy(&[&files[0], &files[1]]).fails(1, "other.erl:3:12: variable 'Unbound' is unbound");
    assert_eq!(node.call("app:main", &["[]"]).json(), "first");
    assert!(node.is_marked());
}

fn a_failed_call_is_explained(otp: &Otp) {
    let node = Node::start(&otp.folder, &[]);
    node.add_probe();
    node.mark();
    assert_eq!(node.call("probe:divide", &["6", "3"]).json(), 2);
    let failed = node.call("probe:divide", &["6", "0"]).fails(1, "arithmetic");
    assert_eq!(failed.fails(1, "probe:divide/2").fails(1, "probe.erl").stdout, "");
    for (expression, message) in [
        ("throw(a_ball)", "a_ball"),
        ("exit({stage, left})", "{stage,left}"),
        ("exit(self(), kill), timer:sleep(infinity)", "killed"),
    ] {
        node.call("probe:eval", &[&format!("\"{expression}\"")]).fails(1, message);
    }
    node.call("probe:divide", &["1"]).fails(1, "probe:divide/1 is not an exported function");
    node.call("probe:divide/2", &["1", "1"]).fails(1, "leave out the arity");
    node.call("absent:function", &[]).fails(1, "no module absent");
    node.call("divide", &[]).fails(1, "MODULE:FUNCTION");
    assert!(node.is_marked());
}

#[needs(newest_otp)]
#[test]
fn a_beam_from_a_newer_otp_is_refused() {
    let (debian, newest) = (Otp::debian(), Otp::newest());
    let node = Node::start(&debian.folder, &[]);
    let source = node.machine.file("tool.erl", TOOL);
    node.mark();

    newest.tool(&node.machine, "erlc", &[&source]);
    let message = "tool.beam was compiled by a newer OTP";
    node.deploy(&["tool.beam"]).fails(1, message).fails(1, "--runtime");
    debian.run(&node.machine, &["tool.beam", "runtime"]).fails(1, message).fails(1, "--runtime");

    debian.tool(&node.machine, "erlc", &[&source]);
    node.deploy(&["tool.beam"]).ok();
    assert!(node.is_marked());
}

/// A release with one more entry, whose name is written as given, however unsafe.
fn with_entry(machine: &Machine, tarball: &str, kind: EntryType, name: &str, link: &str) -> String {
    let unpacked = Command::new("gzip").args(["-dc", tarball]).output().unwrap().stdout;
    let mut builder = tar::Builder::new(Vec::new());
    for entry in tar::Archive::new(&unpacked[..]).entries().unwrap().raw(true) {
        let entry = entry.unwrap();
        builder.append(&entry.header().clone(), entry).unwrap();
    }
    let mut header = tar::Header::new_old();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(link).unwrap();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_cksum();
    builder.append(&header, std::io::empty()).unwrap();
    let changed = machine.file("changed.tar", builder.into_inner().unwrap());
    Outcome::of(Command::new("gzip").args(["-f", &changed]), b"").ok();
    changed + ".gz"
}

#[needs(releases)]
#[test]
fn a_truncated_or_escaping_tarball_is_refused() {
    let shop = release("shop-debian-bare");
    let node = Node::start(&shop, &[]);
    let machine = &node.machine;
    // A link that stays inside is fine, so what is refused below is the escape alone.
    let (link, target) = ("lib/shop-1.0.0/priv/alias.txt", "../priv/motd.txt");
    node.deploy(&[&with_entry(machine, &shop, EntryType::Symlink, link, target)]).ok();
    node.add_probe();
    let alias = node.eval(r#"file:read_file(code:priv_dir(shop) ++ "/alias.txt")"#);
    assert_eq!(alias[1], "Welcome to the shop.\n");
    node.mark();
    let is_refused = |tarball: &str, message: &str| {
        node.deploy(&[tarball]).fails(1, message);
        machine.donjon(&["run", "--env", "SHOP_EXIT=0", tarball]).fails(1, message);
    };

    let whole = fs::read(&shop).unwrap();
    for length in [5, whole.len() / 2, whole.len() - 4] {
        is_refused(&machine.file("cut.tar.gz", &whole[..length]), "cut.tar.gz is truncated");
    }
    let elsewhere = tempfile::tempdir_in("/tmp").unwrap();
    let outside = format!("{}/escaped", elsewhere.path().display());
    let climbing = format!("lib/../../../../../..{outside}");
    for (kind, name, target) in [
        (EntryType::Regular, climbing.as_str(), ""),
        (EntryType::Regular, &outside, ""),
        (EntryType::Symlink, "lib/link", &outside),
        (EntryType::Symlink, "lib/link", "../../escaped"),
        (EntryType::Link, "lib/link", "../escaped"),
    ] {
        let message = format!("`{name}` leads out of the release");
        is_refused(&with_entry(machine, &shop, kind, name, target), &message);
    }
    assert!(!Path::new(&outside).exists());
    is_refused(&machine.file("notes.txt", "words"), "notes.txt is not a .erl");
    is_refused("absent.tar.gz", "absent.tar.gz");
    assert!(node.is_marked());
}
