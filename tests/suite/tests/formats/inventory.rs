//! No stored format, and no version of one, is without a kept file.

use std::fs;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use donjon_tests::checkout;

use crate::kept::{files_under, folder, releases};

const PRODUCT: [&str; 9] = [
    "cli",
    "client",
    "host",
    "launcher",
    "local-files",
    "owner",
    "protocol",
    "trusted",
    "verifier",
];
/// Kept inside sealed state, where `sealed.rs` finds them and no search can.
const SEALED: [(&str, u8); 7] = [
    ("key", 1),
    ("key", 2),
    ("member's ledger", 1),
    ("Lua 5.4 snapshot", 1),
    ("tls configuration", 1),
    ("container", 1),
    ("coordinator entry", 1),
];
/// A real backup holds the C library, so this small one is kept, beside the test that opens it.
const BACKUP: &str = "owner/admin/tests/parsers/backup-1";
/// Versions that no release has written yet. `tests/formats/keep` must keep them with the next one.
const UNRELEASED: [(&str, u8); 0] = [];
/// Made again when they cannot be read.
const CACHES: [&str; 3] = ["seen release", "signed manifest", "tree index"];

/// How a stored file begins, up to its version.
pub fn envelope(format: &str) -> Vec<u8> {
    [&[0x83], &donjon_protocol::encoding::encode(&format)[..]].concat()
}

/// The name and version of each `impl Stored`.
fn formats() -> Vec<(String, u8)> {
    let files = PRODUCT.iter().flat_map(|folder| files_under(&checkout().join(folder)));
    let is_test = |path: &std::path::Path| {
        path.strip_prefix(checkout()).unwrap().iter().any(|step| step == "tests")
    };
    let sources = files.filter(|it| it.extension().is_some_and(|it| it == "rs") && !is_test(it));
    let mut formats = Vec::new();
    for source in sources.map(|path| fs::read_to_string(path).unwrap()) {
        for rest in source.split("Stored for ").skip(1) {
            let body = rest.split("\n}").next().unwrap();
            let constant = |name| Some(body.split_once(name)?.1.split(['=', ';']).nth(1)?.trim());
            let name = constant("const FORMAT").expect(body).trim_matches('"');
            let newest: u8 = constant("const VERSION").unwrap_or("1").parse().unwrap();
            formats.extend((1..=newest).map(|version| (name.into(), version)));
        }
    }
    formats
}

#[test]
fn each_stored_format_is_kept() {
    let files = releases().into_iter().flat_map(|release| files_under(&release));
    let files = files.chain([checkout().join(BACKUP)]);
    let contents = files.map(|path| fs::read(path).unwrap()).map(|bytes| {
        let token = bytes.trim_ascii().strip_prefix(b"donjon-token:");
        token.map(|token| BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap_or(bytes)
    });
    // An identity is stored in hex, in a manifest.
    let kept =
        contents.map(|it| hex::encode(&it) + &String::from_utf8_lossy(&it)).collect::<String>();

    let formats = formats();
    for (name, version) in &formats {
        let is_kept = kept.contains(&hex::encode([envelope(name), vec![*version]].concat()));
        if UNRELEASED.contains(&(name, *version)) {
            let is_released = folder().join(env!("CARGO_PKG_VERSION")).exists();
            assert!(!is_kept && !is_released, "`{name}` of version {version} is released now");
            continue;
        }
        assert!(
            is_kept || SEALED.contains(&(name, *version)) || CACHES.contains(&name.as_str()),
            "no `{name}` of version {version} is kept; see tests/formats/README.md"
        );
    }
    for name in SEALED.iter().map(|it| it.0).chain(CACHES) {
        assert!(formats.iter().any(|it| it.0 == name), "`{name}` is no format any more");
    }
}
