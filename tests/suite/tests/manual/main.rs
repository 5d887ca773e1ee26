//! The manual is followed as a reader would follow it: each page from its top, in one shell, by an
//! ordinary user of a private system on which Donjon is installed.

mod reader;
mod references;
mod released;
mod steps;

use donjon_test_needs::needs;
use donjon_tests::checkout;
use donjon_tests::manual::Page;

use crate::reader::Reader;
use crate::steps::steps;

/// A test for each page that has commands.
macro_rules! followed {
    ($($test:ident: $path:literal,)*) => {
        const FOLLOWED: &[&str] = &[$($path),*];
        $(
            #[needs(root, package)]
            #[test]
            fn $test() {
                let mut reader = Reader::new();
                reader.follow(&Page::read($path)).unwrap_or_else(|failure| panic!("{failure}"));
            }
        )*
    };
}

followed! {
    readme: "README.md",
    access: "docs/access.md",
    attestation: "docs/attestation.md",
    backups: "docs/backups.md",
    calling_from_erlang: "docs/calling-from-erlang.md",
    clients: "docs/clients.md",
    clusters: "docs/clusters.md",
    containers: "docs/containers.md",
    coordinator: "docs/coordinator.md",
    erlang: "docs/erlang.md",
    hosting: "docs/hosting.md",
    keys: "docs/keys.md",
    lua: "docs/lua.md",
    lua_module: "docs/lua-module.md",
    native: "docs/native.md",
    network: "docs/network.md",
    operating: "docs/operating.md",
    pkcs11: "docs/pkcs11.md",
    platforms: "docs/platforms.md",
    servers: "docs/servers.md",
    state: "docs/state.md",
    tls: "docs/tls.md",
}

fn pages() -> Vec<Page> {
    let docs = std::fs::read_dir(checkout().join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let paths = docs.chain(["README.md".into(), "SECURITY.md".into()]);
    paths.filter(|path| path.ends_with(".md")).map(|path| Page::read(&path)).collect()
}

#[test]
fn every_block_is_run_or_says_why_it_is_not() {
    let faults = pages().into_iter().filter_map(|page| match steps(&page) {
        Ok(steps) if steps.is_empty() || FOLLOWED.contains(&&*page.path) => None,
        Ok(_) => Some(format!("{} has commands, but no test follows it", page.path)),
        Err(fault) => Some(fault),
    });
    assert_eq!(faults.collect::<Vec<_>>(), [""; 0]);
}

#[needs(root, package)]
#[test]
fn a_page_that_is_wrong_fails() {
    for (text, fault) in [
        ("```\necho\n```", "page:1: nothing runs this block"),
        ("```bash\necho\n```", "page:1: nothing runs this block"),
        ("<!-- not run: -->\n```sh\necho\n```", "page:2: nothing runs this block"),
        ("<!-- run by: no/such/test.rs -->\n```sh\necho\n```", "there is no no/such/test.rs"),
        ("```sh\nfalse | true\ntrue\n```", "page:1: status 1, not 0"),
        ("<!-- status: 3 -->\n```sh\ntrue\n```", "page:2: status 0, not 3"),
        (
            "```sh\necho one two\n```\n<!-- output -->\n```text\none\n```",
            "page:5: the output differs",
        ),
        (
            "```sh\necho one\n```\n<!-- output -->\n```text\none…two\n```",
            "page:5: the output differs",
        ),
    ] {
        let mut reader = Reader::new();
        let failure = reader.follow(&Page::parse("page", text)).unwrap_err();
        assert!(failure.contains(fault), "{text}\n{failure}");
    }
}
