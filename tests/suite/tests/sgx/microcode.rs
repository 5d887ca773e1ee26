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
use crate::rig::Rig;
use crate::stand_in::{PROCESSOR, Processor};

const NEWER: Processor = Processor { cpusvn: [6; 16], ..PROCESSOR };
const NEWEST: Processor = Processor { cpusvn: [7; 16], ..PROCESSOR };

fn pinned() -> Rig {
    let rig = Rig::of(Machine::default(), "--pin keeper.erl");
    rig.connect(&rig.intel.policy_line()).ok();
    rig.line("deploy safe keeper.erl").ok();
    rig.line(r#"call safe keeper:write "stock" "apples""#).ok();
    rig
}

fn line_for(processor: Processor) -> String {
    format!("sgx_min_state_cpusvn = \"{}\"", hex::encode(processor.cpusvn))
}

fn accepting(rig: &Rig, processor: Processor) -> String {
    rig.intel.policy_line() + &line_for(processor)
}

fn stock(rig: &Rig) -> Outcome {
    rig.line(r#"call --receipt receipt safe keeper:read "stock""#)
}

/// As one who has broken the first microcode, and so has its sealing key.
fn forge(rig: &Rig, change: impl FnOnce(Store)) {
    rig.host.stop();
    disk::with_store(&rig.host.sealed(), &rig.host.identity, |sealed| {
        change(sealed.open(sealed.unwrap_key(&PROCESSOR.sealing_key().key).unwrap()).unwrap());
    });
    rig.host.boot(NEWER);
}

#[test]
fn pinned_state_outlives_new_microcode_under_a_new_key() {
    let rig = pinned();
    let key_under = |processor: Processor| {
        rig.host.stop();
        let unwrap = |it: donjon_store::Sealed| it.unwrap_key(&processor.sealing_key().key);
        disk::with_store(&rig.host.sealed(), &rig.host.identity, unwrap).map(|key| key.0)
    };
    let first_key = key_under(PROCESSOR).unwrap();
    rig.host.boot(NEWER);
    rig.connect(&accepting(&rig, PROCESSOR)).fails(0, "older microcode");
    assert_eq!(stock(&rig).json(), "apples");
    assert_eq!(key_under(PROCESSOR), None);
    assert_ne!(key_under(NEWER).unwrap(), first_key);

    // A host that goes back to the broken microcode gets nothing, and destroys nothing.
    rig.host.boot(PROCESSOR);
    stock(&rig).fails(1, "sealing key has changed");
    rig.host.boot(NEWER);
    assert_eq!(stock(&rig).json(), "apples");
}

#[test]
fn evidence_and_receipts_carry_the_lowest_microcode_and_it_cannot_be_left_out() {
    let rig = pinned();
    let verify = |policy: &str| {
        rig.owner.file("judge.toml", policy);
        rig.line("verify receipt --policy judge.toml --json")
    };
    stock(&rig).ok();
    assert!(verify(&rig.intel.policy_line()).json()["lowest_cpusvn"].is_null());

    rig.host.boot(NEWER);
    stock(&rig).fails(3, &line_for(PROCESSOR));
    rig.connect(&accepting(&rig, PROCESSOR)).ok();
    for processor in [NEWEST, NEWEST] {
        rig.host.boot(processor);
        stock(&rig).ok();
        let report = verify(&accepting(&rig, PROCESSOR)).json();
        assert_eq!(report["lowest_cpusvn"], hex::encode(PROCESSOR.cpusvn));
    }
    verify(&rig.intel.policy_line()).fails(3, "older microcode");
    verify(&accepting(&rig, NEWER)).fails(3, &line_for(PROCESSOR));

    let receipt = std::fs::read(rig.owner.path("receipt")).unwrap();
    for claimed in [None, Some(CpuSvn(NEWER.cpusvn))] {
        let mut document = Document::from_json(&receipt).unwrap().unwrap();
        document.evidence.attestation.lowest_cpusvn = claimed;
        rig.owner.file("receipt", document.to_json());
        verify(&accepting(&rig, NEWER)).fails(3, "made for another");
    }
}

#[test]
fn a_forger_cannot_claim_newer_microcode_than_they_broke() {
    let rig = pinned();
    forge(&rig, |store| {
        let earlier_cpusvn = Some(CpuSvn(NEWER.cpusvn));
        let wrapping = Wrapping { sealing_key: PROCESSOR.sealing_key(), earlier_cpusvn };
        let key = StoreKey { salt: Nonce::random(), key: Secret::random() };
        store.rekey(&rig.host.identity, &key, Some(&wrapping)).unwrap();
    });
    rig.connect(&accepting(&rig, NEWER)).fails(3, &line_for(PROCESSOR));
}

/// Such code could make evidence that leaves the version out.
#[test]
fn forged_state_brings_no_code_into_a_pinned_enclave() {
    let rig = pinned();
    forge(&rig, |store| {
        let mut draft = store.draft().unwrap();
        for record in store.read("workload-1") {
            let mut parts: Vec<Part> = decode(&record.unwrap()).unwrap();
            parts.push(Part::Data(b"\n% Other code.\n".to_vec().into()));
            draft.push(Encoded(parts)).unwrap();
        }
        store.commit(|change| change.install("workload-1", draft)).unwrap();
    });
    rig.connect(&accepting(&rig, PROCESSOR));
    stock(&rig).fails(3, "pinned to other code");

    let rig = pinned();
    rig.line(r#"call safe keeper:write "rand.beam" "code""#).ok();
    rig.host.boot(NEWER);
    rig.connect(&accepting(&rig, PROCESSOR));
    stock(&rig).fails(3, "rand.beam");
}
