//! A pinned enclave's state outlives new microcode, and says so to whoever relies on it.

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::encoding::decode;
use donjon_protocol::evidence::CpuSvn;
use donjon_protocol::state::StoreKey;
use donjon_protocol::workload::Part;
use donjon_session::document::Document;
use donjon_store::{Encoded, Store, Wrapping};
use donjon_tests::{Machine, Outcome};

use crate::disk;
use crate::scene::Scene;
use crate::stand_in::{PROCESSOR, Processor};

const NEWER: Processor = Processor { cpusvn: [6; 16], ..PROCESSOR };
const NEWEST: Processor = Processor { cpusvn: [7; 16], ..PROCESSOR };

fn pinned() -> Scene {
    let scene = Scene::of(Machine::default(), "--pin keeper.erl");
    scene.connect(&scene.intel.policy_line()).ok();
    scene.line("deploy safe keeper.erl").ok();
    scene.line(r#"call safe keeper:write "stock" "apples""#).ok();
    scene
}

fn line_for(processor: Processor) -> String {
    format!("sgx_min_state_cpusvn = \"{}\"", hex::encode(processor.cpusvn))
}

fn accepting(scene: &Scene, processor: Processor) -> String {
    scene.intel.policy_line() + &line_for(processor)
}

fn stock(scene: &Scene) -> Outcome {
    scene.line(r#"call --receipt receipt safe keeper:read "stock""#)
}

/// As one who has broken the first microcode, and so has its sealing key.
fn forge(scene: &Scene, change: impl FnOnce(Store)) {
    scene.host.stop();
    disk::with_store(&scene.host.sealed(), &scene.host.identity, |sealed| {
        change(sealed.open(sealed.unwrap_key(&PROCESSOR.sealing_key().key).unwrap()).unwrap());
    });
    scene.host.boot(NEWER);
}

#[test]
fn pinned_state_outlives_new_microcode_under_a_new_key() {
    let scene = pinned();
    let key_under = |processor: Processor| {
        scene.host.stop();
        let unwrap = |it: donjon_store::Sealed| it.unwrap_key(&processor.sealing_key().key);
        disk::with_store(&scene.host.sealed(), &scene.host.identity, unwrap).map(|key| key.0)
    };
    let first_key = key_under(PROCESSOR).unwrap();
    scene.host.boot(NEWER);
    scene.connect(&accepting(&scene, PROCESSOR)).fails(0, "older microcode");
    assert_eq!(stock(&scene).json(), "apples");
    assert_eq!(key_under(PROCESSOR), None);
    assert_ne!(key_under(NEWER).unwrap(), first_key);

    // A host that goes back to the broken microcode gets nothing, and destroys nothing.
    scene.host.boot(PROCESSOR);
    stock(&scene).fails(1, "sealing key has changed");
    scene.host.boot(NEWER);
    assert_eq!(stock(&scene).json(), "apples");
}

#[test]
fn evidence_and_receipts_carry_the_lowest_microcode_and_it_cannot_be_left_out() {
    let scene = pinned();
    let verify = |policy: &str| {
        scene.owner.file("judge.toml", policy);
        scene.line("verify receipt --policy judge.toml --json")
    };
    stock(&scene).ok();
    assert!(verify(&scene.intel.policy_line()).json()["lowest_cpusvn"].is_null());

    scene.host.boot(NEWER);
    stock(&scene).fails(3, &line_for(PROCESSOR));
    scene.connect(&accepting(&scene, PROCESSOR)).ok();
    for processor in [NEWEST, NEWEST] {
        scene.host.boot(processor);
        stock(&scene).ok();
        let report = verify(&accepting(&scene, PROCESSOR)).json();
        assert_eq!(report["lowest_cpusvn"], hex::encode(PROCESSOR.cpusvn));
    }
    verify(&scene.intel.policy_line()).fails(3, "older microcode");
    verify(&accepting(&scene, NEWER)).fails(3, &line_for(PROCESSOR));

    let receipt = std::fs::read(scene.owner.path("receipt")).unwrap();
    for claimed in [None, Some(CpuSvn(NEWER.cpusvn))] {
        let mut document = Document::from_json(&receipt).unwrap().unwrap();
        document.evidence.attestation.lowest_cpusvn = claimed;
        scene.owner.file("receipt", document.to_json());
        verify(&accepting(&scene, NEWER)).fails(3, "made for another");
    }
}

#[test]
fn a_forger_cannot_claim_newer_microcode_than_they_broke() {
    let scene = pinned();
    forge(&scene, |store| {
        let earlier_cpusvn = Some(CpuSvn(NEWER.cpusvn));
        let wrapping = Wrapping { sealing_key: PROCESSOR.sealing_key(), earlier_cpusvn };
        let key = StoreKey { salt: Nonce::random(), key: Secret::random() };
        store.rekey(&scene.host.identity, &key, Some(&wrapping)).unwrap();
    });
    scene.connect(&accepting(&scene, NEWER)).fails(3, &line_for(PROCESSOR));
}

/// Such code could make evidence that leaves the version out.
#[test]
fn forged_state_brings_no_code_into_a_pinned_enclave() {
    let scene = pinned();
    forge(&scene, |store| {
        let mut draft = store.draft().unwrap();
        for record in store.read("workload-1") {
            let mut parts: Vec<Part> = decode(&record.unwrap()).unwrap();
            parts.push(Part::Data(b"\n% Other code.\n".to_vec().into()));
            draft.push(Encoded(parts)).unwrap();
        }
        store.commit(|change| change.install("workload-1", draft)).unwrap();
    });
    scene.connect(&accepting(&scene, PROCESSOR));
    stock(&scene).fails(3, "pinned to other code");

    let scene = pinned();
    scene.line(r#"call safe keeper:write "rand.beam" "code""#).ok();
    scene.host.boot(NEWER);
    scene.connect(&accepting(&scene, PROCESSOR));
    stock(&scene).fails(3, "rand.beam");
}
