//! Each image's sealed state, opened as after an update of Donjon.

use std::fs;
use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use donjon_protocol::identity::Unlock;
use donjon_test_needs::needs;
use donjon_tests::{Daemon, Outcome};
use serde_json::json;

use crate::kept::{self, Kept};

fn openssl(kept: &Kept, line: &str, input: &[u8]) -> Outcome {
    Outcome::of(Command::new("openssl").args(line.split(' ')).current_dir(kept.path("")), input)
}

fn assert_signs(kept: &Kept, home: &str, store: &str, label: &str) {
    kept.run_in(home, &format!("key sign {label} users --in {store} --out signature")).ok();
    let digest = if label == "ed25519" { "" } else { " -digest sha256" };
    let files = format!("-pubin -inkey {label}.pub -in users -sigfile signature");
    openssl(kept, &format!("pkeyutl -verify -rawin {files}{digest}"), b"").ok();
}

#[test]
fn a_beam_enclave_keeps_its_code_files_table_variables_and_logs() {
    for kept in Kept::each() {
        kept.upgrade("beam");
        let contents = json!({
            "files": { "folder/notes": "one TWO", "given.txt": "given" },
            "stored": [["ok", ["apples", 12]], ["error", "not_found"]],
            "variable": "blue",
        });
        assert_eq!(kept.run("call beam keeper:contents").json(), contents);
        assert!(kept.run("logs beam").ok().contains("a line for the log"));
        assert!(kept.run("logs beam --crash").ok().contains("Slogan: kept"));

        let record = kept.record("beam");
        let limits = record.packed.unwrap().identity.limits;
        assert_eq!(limits.timeout, Some(Duration::from_secs(600)));
        assert_eq!(limits.connect, [5432].into());
        assert_eq!(**record.trust.policy.unwrap(), fs::read(kept.path("policy.toml")).unwrap());
    }
}

#[test]
fn a_lua_enclave_keeps_its_snapshot_and_files() {
    for kept in Kept::each() {
        kept.upgrade("lua");
        let contents = json!([12, 0.5, true, "no pears", "A", 42, 7, "from lua"]);
        assert_eq!(kept.run("call lua contents").json(), contents);
        assert_eq!(kept.record("lua").packed.unwrap().identity.unlock, Unlock::Owner);
    }
}

#[test]
fn the_owners_mark_still_tells_an_older_copy() {
    for kept in Kept::each() {
        let sealed = kept.path("home/enclaves/lua/sealed");
        fs::remove_dir_all(&sealed).unwrap();
        fs::rename(kept.path("older-sealed"), sealed).unwrap();
        kept.run("upgrade lua --memory 900M").fails(3, "older copy");
        kept.run("unlock lua --restore").ok();
        kept.run("call lua contents").fails(1, "global 'stock'");
    }
}

#[test]
fn a_native_enclave_keeps_its_library_storage_and_files() {
    for kept in Kept::each() {
        kept.upgrade("native");
        assert_eq!(kept.run("call native stored").json(), 42);
        assert_eq!(kept.run("call native written").json(), 17);
    }
}

#[test]
fn key_stores_keep_their_keys_grants_audit_log_and_cluster() {
    for kept in Kept::each() {
        let stores = ["keys", "replica"];
        stores.iter().for_each(|store| kept.upgrade(store));
        for store in stores {
            let keys = kept.run(&format!("key list --json --in {store}")).json();
            let facts = ["label", "type", "origin", "certificates", "pkcs1_decrypt"];
            let keys = keys.as_array().unwrap().iter().map(|key| json!(facts.map(|it| &key[it])));
            let expected = [
                json!(["ed25519", "ed25519", "generated", 0, false]),
                json!(["p384", "p384", "generated", 0, false]),
                json!(["rsa2048", "rsa2048", "generated", 0, true]),
                json!(["web", "p256", "imported", 1, false]),
            ];
            assert_eq!(keys.collect::<Vec<_>>(), expected);
            for label in ["ed25519", "p384", "rsa2048", "web"] {
                assert_signs(&kept, "home", store, label);
            }
            assert_eq!(
                kept.run(&format!("key cert web --in {store}")).ok(),
                kept.text("chain.pem")
            );
        }

        let socket = kept.path("home/enclaves/keys/callers/socket");
        let connect = |home, token| kept.run_in(home, &format!("connect keys {socket}{token}"));
        connect("caller", "").ok();
        connect("bearer", " --token signer.token").ok();
        connect("local", " --token home/enclaves/keys/local.token").ok();
        for home in ["caller", "bearer", "local"] {
            assert_signs(&kept, home, "keys", "web");
        }
        kept.run_in("caller", "key sign p384 users --out signature").fails(3, "p384");
        connect("revoked", " --token revoked.token").ok();
        kept.run_in("revoked", "key sign web users --out signature").fails(3, "revoked");

        let saved = kept.run("verify audit.json --json").json();
        let (saved, now) =
            (saved["entries"].as_array().unwrap(), kept.run("audit keys --json").json());
        assert_eq!(now.as_array().unwrap()[..saved.len()], *saved);

        kept.run("key gen later --type p256").ok();
        assert_eq!(kept.run("key pub later --in replica").ok(), kept.run("key pub later").ok());
    }
}

#[test]
fn a_bundle_that_was_packed_to_join_still_joins() {
    for kept in Kept::each() {
        for store in ["keys", "replica"] {
            kept.upgrade(store);
        }
        kept.run("upgrade pending --out pending.bundle").ok();
        let address = format!("127.0.0.1:{}", donjon_tests::free_port());
        let launch =
            kept.command_in("server", &format!("launch pending.bundle --listen {address}"));
        let _host = Daemon::start(launch, kept.path("launch.log"));
        let host = kept.text("server-host");
        kept.run(&format!("connect pending {address} --trust-simulated {host}")).ok();
        assert_signs(&kept, "home", "pending", "web");
    }
}

#[test]
fn a_tls_enclave_serves_its_site_with_its_key() {
    let backend = kept::backend();
    for kept in Kept::each() {
        kept.upgrade("tls");
        let backend = backend.try_clone().unwrap();
        std::thread::spawn(move || {
            let (mut visitor, mut word) = (backend.accept().unwrap().0, [0; 4]);
            visitor.read_exact(&mut word).unwrap();
            visitor.write_all(&word.to_ascii_uppercase()).unwrap();
        });
        let visit = "s_client -connect 127.0.0.1:30443 -servername example.org -alpn kept/1 -ign_eof \
                     -CAfile chain.pem -verify_return_error -no_check_time";
        let seen = openssl(&kept, visit, b"ping").ok();
        assert!(seen.contains("ALPN protocol: kept/1") && seen.contains("PING"), "{seen}");
        kept.run("deploy tls sites.toml").ok();
    }
}

#[test]
fn a_server_keeps_its_users_enclaves() {
    let _ports = kept::backend();
    for kept in Kept::each() {
        let serve = kept.command_in("server", "serve --listen 127.0.0.1:30445 --users users");
        let server = Daemon::start(serve, kept.path("serve.log"));
        kept.upgrade("served");
        assert_signs(&kept, "home", "served", "web");
        assert_eq!(server.terminate(), Some(0));
    }
}

#[test]
fn a_restore_that_was_killed_is_taken_back() {
    let _ports = kept::backend();
    for kept in Kept::each_with("interrupted") {
        let note = kept.home().join("enclaves/interrupted/unfinished");
        assert!(note.exists());
        let serve = kept.command_in("server", "serve --listen 127.0.0.1:30445 --users users");
        let server = Daemon::start(serve, kept.path("serve.log"));
        kept.upgrade("interrupted");
        assert!(!note.exists());
        assert_signs(&kept, "home", "interrupted", "web");
        assert_eq!(server.terminate(), Some(0));
    }
}

#[test]
fn a_data_folder_keeps_each_kind_of_file() {
    for kept in Kept::each_with("tree") {
        kept.upgrade("tree");
        let contents = json!({
            "link": "notes", "symlink": "notes", "script": [0o750, 1_000_000_000],
            "names": 400 * 401 / 2, "blocks": true, "sparse": true,
        });
        assert_eq!(kept.run("call tree tree:contents").json(), contents);
    }
}

#[needs(root)]
#[test]
fn a_container_keeps_its_image_its_volume_and_the_data_to_roll_back_to() {
    for kept in Kept::each_with("container") {
        kept.upgrade("container");
        assert_eq!(kept.run("status container --json").json()["state"], "running");
        kept.run("cp container:/volume/kept copied").ok();
        assert_eq!(kept.text("copied"), kept.text("users"));
        kept.run("rollback container --with-data --force").ok();
        kept.run("cp container:/volume/kept copied").ok();
        assert_eq!(kept.text("copied"), "given");
    }
}

fn start_coordinator(kept: &Kept) -> Daemon {
    let line = "coordinator --listen 127.0.0.1:30446 --users users";
    Daemon::start(kept.command_in("coordinator", line), kept.path("coordinator.log"))
}

#[test]
fn an_enrolled_store_keeps_its_coordinator_its_caller_and_a_keys_restriction() {
    let _ports = kept::backend();
    for kept in Kept::each_with("enrolled") {
        let _coordinator = start_coordinator(&kept);
        let key = kept.run_in("coordinator", "whoami --coordinator").ok();
        assert_eq!(key, kept.text("coordinator-key"));
        kept.upgrade("enrolled");
        let socket = kept.path("home/enclaves/enrolled/callers/socket");
        kept.run_in("caller", &format!("connect enrolled {socket}")).ok();
        assert_signs(&kept, "caller", "enrolled", "web");
        kept.run("key sign decrypting users --in enrolled --out signature").fails(3, "template");
    }
}

#[test]
fn a_coordinators_entry_still_tells_an_older_copy() {
    let _ports = kept::backend();
    for kept in Kept::each_with("enrolled") {
        let _coordinator = start_coordinator(&kept);
        let folder = kept.home().join("enclaves/enrolled");
        fs::remove_dir_all(folder.join("sealed")).unwrap();
        fs::rename(kept.path("older-enrolled"), folder.join("sealed")).unwrap();
        // Otherwise the owner would notice by itself.
        fs::remove_file(folder.join("mark")).unwrap();
        kept.run("upgrade enrolled --memory 900M").fails(3, "older");
    }
}
