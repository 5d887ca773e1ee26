//! The first release's manual, followed with this release.

use std::process::Command;

use donjon_test_needs::needs;
use donjon_tests::manual::Page;
use donjon_tests::{Outcome, checkout};

use crate::reader::Reader;

fn released(path: &str) -> String {
    let mut git = Command::new("git");
    Outcome::of(git.args(["show", &format!("f830f36:{path}")]).current_dir(checkout()), b"").ok()
}

fn follow(path: &str) {
    // The tests that ran such blocks have been renamed since.
    let text = released(path).replace("<!-- run by: ", "<!-- not run: ");
    let mut reader = Reader::new();
    reader.run(0, &released("tests/suite/tests/guides/shell.sh"), 0).unwrap();
    reader.follow(&Page::parse(path, &text)).unwrap_or_else(|failure| panic!("{failure}"));
}

macro_rules! followed {
    ($($test:ident: $path:literal,)*) => {$(
        #[needs(root, package)]
        #[test]
        #[ignore = "it needs the repository's history: run make test-upgrade"]
        fn $test() {
            follow($path);
        }
    )*};
}

followed! {
    readme: "README.md",
    access: "docs/access.md",
    attestation: "docs/attestation.md",
    calling_from_erlang: "docs/calling-from-erlang.md",
    clients: "docs/clients.md",
    clusters: "docs/clusters.md",
    erlang: "docs/erlang.md",
    hosting: "docs/hosting.md",
    keys: "docs/keys.md",
    lua: "docs/lua.md",
    lua_module: "docs/lua-module.md",
    native: "docs/native.md",
    pkcs11: "docs/pkcs11.md",
    platforms: "docs/platforms.md",
    servers: "docs/servers.md",
    state: "docs/state.md",
    tls: "docs/tls.md",
}
