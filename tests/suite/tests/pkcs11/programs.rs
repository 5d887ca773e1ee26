//! C programs that call the module themselves. OpenSSL judges what they get.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use donjon_protocol::session::Request;
use donjon_test_needs::needs;
use donjon_tests::{checkout, signal};

use crate::store::Store;

const KEYS: [(&str, &str); 4] =
    [("rsa", "rsa2048"), ("p256", "p256"), ("p384", "p384"), ("edwards", "ed25519")];

/// A store, with the program compiled beside it as `./program`.
fn compiled(source: &str, keys: &[(&str, &str)]) -> Store {
    let store = Store::with(keys);
    let source = checkout().join("tests/suite/tests/pkcs11/c").join(source);
    let flags = "-Wall -Werror -pthread -I/usr/include/p11-kit-1 -o program";
    store.sh(&format!("cc {flags} '{}' -lcrypto -ldl", source.display())).ok();
    store
}

/// Changes what the store's one grant allows, and keeps its key, as `system install` does.
fn allow(store: &Store, permit: &str) {
    let mut session = store.session_with("keys");
    let mut grant = session.grants().unwrap().remove(0);
    grant.permits = vec![permit.parse().unwrap()];
    session.command(Request::Grant(grant)).unwrap();
}

#[test]
fn the_corners_of_the_specification_hold() {
    let store = compiled("specification.c", &KEYS);
    assert_eq!(store.sh("./program").ok(), "passed");
}

#[test]
fn objects_are_made_found_and_destroyed_under_a_pin() {
    let store = compiled("objects.c", &KEYS[1..3]);
    store.grant("signer", "sign:p256");
    let permits = ["generate", "import", "manage", "sign", "decrypt"];
    let permits = permits.map(|operation| format!("--allow '{operation}:new*'")).join(" ");
    store.sh(&format!("donjon grant keys maker {permits} --out maker.token")).ok();
    store.grant("revoked", "sign:*");
    store.donjon(&["revoke", "keys", "revoked"]).ok();
    let pins = r#""$(cat signer.token)" "$(cat maker.token)" "$(cat revoked.token)""#;
    assert_eq!(store.sh(&format!("./program {pins}")).ok(), "passed");
}

#[test]
fn threads_with_small_stacks_sign_at_once_and_children_forked_among_them_sign_too() {
    let store = compiled("processes.c", &KEYS[1..2]);
    for transport in ["ring", "socket"] {
        assert_eq!(
            store.sh(&format!("DONJON_TRANSPORT={transport} ./program forks")).ok(),
            "passed"
        );
    }
}

#[test]
fn signals_do_not_disturb_it() {
    let store = compiled("processes.c", &KEYS[1..2]);
    for transport in ["ring", "socket"] {
        assert_eq!(
            store.sh(&format!("DONJON_TRANSPORT={transport} ./program signals")).ok(),
            "passed"
        );
    }
}

#[test]
fn a_child_keeps_its_store_if_it_closes_all_descriptors_or_sees_another_of_that_name() {
    let (store, other) = (compiled("processes.c", &KEYS[1..2]), Store::with(&KEYS[1..2]));
    assert_eq!(store.sh("./program daemon").ok(), "passed");
    let line = format!("OTHER_HOME='{}' ./program elsewhere", other.home().display());
    assert_eq!(store.sh(&line).ok(), "passed");
}

#[test]
fn one_key_among_many_is_found_without_listing_them() {
    let store = compiled("crowd.c", &[]);
    store.grant("maker", "generate:*");
    assert_eq!(store.sh(r#"./program "$(cat maker.token)""#).ok(), "passed");
    let audit = store.donjon(&["audit", "keys", "--json"]).json();
    let pages_read_by = |caller: &str| -> u64 {
        let entries = audit.as_array().unwrap().iter();
        let pages = entries.filter(|it| it["caller"] == caller && it["operation"] == "list");
        pages.map(|it| it["count"].as_u64().unwrap()).sum()
    };
    // All the keys take two pages. The label takes none, and the id one.
    assert_eq!([pages_read_by("maker"), pages_read_by("local")], [2, 1]);
}

#[needs(root)]
#[test]
fn a_child_signs_without_its_parents_privileges_or_environment() {
    let store = compiled("processes.c", &KEYS[1..2]);
    assert_eq!(store.sh("./program worker").ok(), "passed");
}

#[test]
fn handles_outlive_restarts_and_new_grants_and_a_stopped_store_raises_no_signal() {
    let store = compiled("processes.c", &KEYS[1..2]);
    for transport in ["ring", "socket"] {
        let mut shell = store.shell(&format!("DONJON_TRANSPORT={transport} exec ./program obey"));
        let piped = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut program = piped.spawn().unwrap();
        // The module's explanations go to a pipe that nobody reads.
        drop(program.stderr.take());
        let mut orders = program.stdin.take().unwrap();
        let mut answers = BufReader::new(program.stdout.take().unwrap()).lines();
        let mut sign = || {
            orders.write_all(b"\n").unwrap();
            answers.next().expect("the program lives").unwrap()
        };

        assert_eq!(sign(), "signed");
        let first = store.pid("keys");
        signal(first, "KILL");
        donjon_tests::eventually("the store is back", || {
            (store.pid("keys") != first).then_some(())
        });
        assert_eq!(sign(), "signed");
        store.donjon(&["stop", "keys"]).ok();
        assert_eq!([sign(), sign()], ["device error"; 2]);
        store.start();
        assert_eq!(sign(), "signed");
        store.donjon(&["upgrade", "keys"]).ok();
        assert_eq!(sign(), "signed");

        allow(&store, "sign:p2*");
        assert_eq!(sign(), "signed");
        allow(&store, "sign:other");
        assert_eq!(sign(), "not permitted");
        allow(&store, "sign:*");
        assert_eq!(sign(), "signed");

        store.sh("donjon key delete p256; donjon key gen p256 --type p256").ok();
        assert_eq!(sign(), "key handle invalid");
        drop(orders);
        assert!(program.wait().unwrap().success());
    }
}

#[test]
fn the_enclave_holds_a_key_to_its_template_even_for_the_owner() {
    let store = compiled("restrictions.c", &[]);
    store
        .sh("donjon grant keys maker --allow generate:* import:* sign:* decrypt:* --out token")
        .ok();
    assert_eq!(store.sh(r#"./program "$(cat token)""#).ok(), "passed");
    store.line("start keys --name replica --join keys").ok();
    store.line("stop keys").ok();
    store.start();

    for label in ["signs", "decrypts", "sha256"] {
        store
            .sh(&format!(
                "donjon key pub {label} --out {label}.pub
             openssl pkeyutl -encrypt -pubin -inkey {label}.pub -in message -out {label}.enc \
                -pkeyopt rsa_padding_mode:oaep -pkeyopt rsa_oaep_md:sha256"
            ))
            .ok();
    }
    for name in ["keys", "replica"] {
        let key = |line: &str| store.line(&format!("key {line} --in {name} --out result"));
        for allowed in
            ["sign signs message", "decrypt decrypts decrypts.enc", "sign sha256 message"]
        {
            key(allowed).ok();
        }
        for refused in [
            "decrypt signs signs.enc",
            "sign decrypts message",
            "sign imported message",
            "sign sha256 message --hash sha384",
            "sign sha256 message --pss",
            "decrypt sha256 sha256.enc",
        ] {
            key(refused).fails(3, "does not let it");
        }
    }
}
