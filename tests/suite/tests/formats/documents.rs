//! The keys of owner and host, bundles, and what enclaves have signed.

use std::fs::File;

use donjon_host::bundle::{self, Trees};
use donjon_local_files::Home;
use donjon_tests::Outcome;
use serde_json::json;

use crate::kept::Kept;

#[test]
fn owner_and_host_are_who_they_were() {
    for kept in Kept::each() {
        assert_eq!((kept.whoami(), kept.host_key()), (kept.text("users"), kept.text("host")));
        let mut locked = kept.command_in("locked", "whoami");
        locked.env("DONJON_PASSPHRASE_FILE", "passphrase");
        assert_eq!(Outcome::of(&mut locked, b"").ok(), kept.text("users"));
    }
}

#[test]
fn a_stranger_still_verifies_each_document() {
    for kept in Kept::each() {
        let try_to =
            |line| kept.run_in("stranger", &format!("verify --policy policy.toml --json {line}"));
        let verify = |line| {
            let report = try_to(line).json();
            assert_eq!(report["owner"], kept.text("users"));
            report
        };
        let run = verify("run.json --code shout.lua --arg say --input run.in --output run.out");
        assert_eq!(run["matches"], json!(["code", "arguments", "input", "output"]));
        assert_eq!((&run["pinned"], &run["status"]), (&json!(true), &json!(0)));
        try_to("run.json --output run.in").fails(3, "output");
        let call = verify("call.json --code keeper.so --function stored --output call.out");
        assert_eq!(call["matches"], json!(["code", "arguments", "output"]));

        let measurement = kept.record("keys").packed.unwrap().measurement;
        assert_eq!(verify("evidence.json")["measurement"], hex::encode(&*measurement));
        assert_eq!(verify("statement.json")["statement"], hex::encode("hello"));
        assert_eq!(verify("key.json")["public_key"], kept.text("p384.pub") + "\n");
        let audit = verify("audit.json");
        let has = |operation, target| {
            let mut entries = audit["entries"].as_array().unwrap().iter();
            entries.any(|it| it["operation"] == operation && it["target"] == target)
        };
        assert!(has("generate", "p384") && has("delete", "deleted") && has("revoke", "revoked"));
    }
}

#[test]
fn bundles_measure_as_they_did() {
    for kept in Kept::each() {
        assert_eq!(kept.run("measure simulated.bundle").ok(), kept.text("simulated.measurement"));

        let trees = Trees::new(&Home::at(&kept.home()).unwrap());
        let file = File::open(kept.path("hardware.bundle")).unwrap();
        let (label, tree) = bundle::read(&trees, file).unwrap();
        assert_eq!(label.identity, kept.record("hardware").packed.unwrap().identity);
        assert!(tree.files().unwrap().keys().eq([donjon_host::platforms::sgx::MANIFEST_TEMPLATE]));
        let signed = label.signed.unwrap();
        assert_eq!(hex::encode(signed.mrenclave().unwrap()), kept.text("hardware.measurement"));
        assert!(String::from_utf8_lossy(&signed.manifest).contains(&label.identity.to_hex()));
    }
}
