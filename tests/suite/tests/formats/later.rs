//! Each format with its version raised, as a later release would leave it.

use std::fs;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use donjon_protocol::crypto::Digest;
use donjon_tests::Outcome;

use crate::inventory::envelope;
use crate::kept::{Kept, files_under};

const LATER: u8 = 23;
const REFUSAL: &str = "version 23; a newer Donjon is needed";

fn raise(bytes: &mut [u8], format: &str) {
    let start = envelope(format);
    let at = bytes.windows(start.len()).position(|it| it == start).expect(format);
    bytes[at + start.len()] = LATER;
}

/// The file is refused, and left as it is.
fn assert_refused(path: &str, change: impl FnOnce(&mut Vec<u8>), read: impl FnOnce() -> Outcome) {
    let before = fs::read(path).unwrap();
    let mut later = before.clone();
    change(&mut later);
    fs::write(path, &later).unwrap();
    let outcome = read();
    assert!(outcome.status != 0 && outcome.stderr.contains(REFUSAL), "{path}: {outcome:#?}");
    assert_eq!(fs::read(path).unwrap(), later, "{path}");
    fs::write(path, before).unwrap();
}

#[test]
fn a_later_file_is_refused_by_name_and_left_alone() {
    let kept = Kept::each().next().unwrap();
    kept.upgrade("keys");
    let ledger = files_under(&kept.home().join("clusters")).into_iter();
    let ledger = ledger.filter(|path| path.extension().is_none()).min().unwrap();
    for (file, format, command) in [
        ("home/host.key", "host key", "whoami --host"),
        ("home/enclaves/keys/record", "enclave record", "start keys --name keys"),
        ("home/enclaves/keys/mark", "state mark", "grants keys"),
        ("home/enclaves/keys/audit-mark", "audit mark", "audit keys"),
        ("home/enclaves/keys/roster", "roster", "cluster keys"),
        (ledger.to_str().unwrap(), "cluster", "cluster keys"),
        ("simulated.bundle", "bundle", "measure simulated.bundle"),
    ] {
        assert_refused(&kept.path(file), |bytes| raise(bytes, format), || kept.run(command));
    }

    let root = |bytes: &mut Vec<u8>| {
        raise(bytes, "sealed root");
        bytes.truncate(bytes.len() - 32);
        bytes.extend(Digest::of(bytes).0);
    };
    let path = kept.path("home/enclaves/native/sealed/root");
    assert_refused(&path, root, || kept.run("upgrade native --memory 900M"));

    let token = |text: &mut Vec<u8>| {
        let body = text.split_off("donjon-token:".len());
        let mut stored = BASE64_URL_SAFE_NO_PAD.decode(body.trim_ascii()).unwrap();
        raise(&mut stored, "token");
        text.extend(BASE64_URL_SAFE_NO_PAD.encode(stored).bytes());
    };
    let path = kept.path("home/enclaves/keys/local.token");
    let connect = format!("connect keys {} --token {path}", kept.path("nowhere"));
    assert_refused(&path, token, || kept.run_in("stranger", &connect));
    assert_refused(&path, token, || kept.run("node keys --sname later --cookie later"));
}

#[test]
fn a_later_record_hides_no_other_enclave() {
    let kept = Kept::each().next().unwrap();
    let path = kept.path("home/enclaves/keys/record");
    let mut record = fs::read(&path).unwrap();
    raise(&mut record, "enclave record");
    fs::write(path, record).unwrap();

    let listing = kept.run("ps --json");
    assert!(listing.stderr.contains(REFUSAL), "{listing:#?}");
    let list = listing.json();
    let state =
        |name| &list.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["state"];
    assert_eq!([state("keys"), state("native")], ["unknown", "stopped"]);
}

#[test]
fn a_later_text_is_refused_by_name_whatever_else_it_holds() {
    let kept = Kept::each().next().unwrap();
    let toml = "novelty = true\nlisten = 1\nversion = 23\n";
    for (file, text, command) in [
        ("run.json", r#"{"evidence": [], "version": 23}"#, "verify run.json"),
        ("sites.toml", toml, "pack tls --name site --pin sites.toml --out site.bundle"),
    ] {
        assert_refused(&kept.path(file), |bytes| *bytes = text.into(), || kept.run(command));
    }
    kept.file("policy.toml", toml);
    kept.run("verify key.json --policy policy.toml").fails(1, "reads version 1, not 23");
}
