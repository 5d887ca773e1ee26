//! The whole SGX path: the enclave asks for a quote, the owner verifies it, and a secret is sent.

use donjon_session::record::Location;
use donjon_test_authority::Intel;
use donjon_tests::Machine;

use crate::rig::{NAME, Rig, SECRET};
use crate::stand_in::{MRENCLAVE, PROCESSOR, Processor};

#[test]
fn a_secret_is_sent_after_a_quote_and_a_third_party_checks_the_receipt() {
    let rig = Rig::new();
    rig.connect(&rig.intel.policy_line()).fails(0, "NOT THE VENDOR'S ROOT");
    rig.deploy().ok();
    let result = rig.donjon(&["call", "--receipt", "receipt", NAME, "keeper:secret"]).ok();
    assert_eq!(result, format!("\"{SECRET}\""));
    rig.donjon(&["attest", NAME, "--out", "evidence"]).ok();

    // It has no PCCS: the collateral comes with the evidence.
    let auditor = Machine::default();
    let verify = |document: &str, policy: &str, claims: &[&str]| {
        let (document, policy) = (rig.owner.path(document), auditor.file("policy.toml", policy));
        auditor.donjon(&[&["verify", &document, "--json", "--policy", &policy], claims].concat())
    };
    let expecting =
        |it: [u8; 32]| format!("{}measurements = ['{}']", rig.intel.policy_line(), hex::encode(it));
    let report = verify("evidence", &expecting(MRENCLAVE), &[]).json();
    assert_eq!(report["platform"], "sgx");
    assert_eq!(report["evidence"], "test-root");
    assert_eq!(report["measurement"], hex::encode(MRENCLAVE));
    assert_eq!(report["tcb_status"], "UpToDate");
    assert_eq!(report["debug"], false);
    assert_eq!(report["owner"], rig.owner.whoami());

    let output = auditor.file("output", result);
    let claims = ["--function", "keeper:secret", "--output", &output];
    verify("receipt", &expecting(MRENCLAVE), &claims).ok();
    verify("receipt", &expecting([9; 32]), &claims).fails(3, "measurement");
    verify("receipt", "version = 1", &claims).fails(3, "Intel's root");
    auditor.file("output", "\"another\"");
    verify("receipt", &expecting(MRENCLAVE), &claims).fails(3, "other output");
}

#[test]
fn a_bad_quote_is_refused_before_anything_is_sent() {
    let mut rig = Rig::new();
    let (good, trusting) = (rig.intel.clone(), rig.intel.policy_line());
    let expect_under = |rig: &Rig, policy: &str| {
        rig.edit_record(|record| {
            record.place = Location::Connected(rig.tap.address.clone());
            record.trust.policy = Some(policy.as_bytes().to_vec().into());
        })
    };
    expect_under(&rig, &trusting);
    let handshake = rig.tap.sent_by(|| rig.donjon(&["attest", NAME, "--out", "e"]).ok());

    let another_root = Intel::new().policy_line();
    let stale = good.clone().tcb_status("OutOfDate");
    for (intel, mrenclave, policy, words) in [
        (good.clone(), MRENCLAVE, "version = 1", "Intel's root"),
        (good.clone(), MRENCLAVE, &another_root, "Intel's root"),
        (good.clone(), [0x66; 32], &trusting, &*"66".repeat(32)),
        (good.clone().debug(), MRENCLAVE, &trusting, "debug"),
        (good.clone().revoked(), MRENCLAVE, &trusting, "revoked"),
        (good.clone().foreign_quoting_enclave(), MRENCLAVE, &trusting, "quoting enclave"),
        (stale.clone(), MRENCLAVE, &trusting, "OutOfDate"),
    ] {
        rig.become_platform(&intel, mrenclave);
        expect_under(&rig, policy);
        assert_eq!(rig.tap.sent_by(|| rig.connect(policy).fails(3, words)), handshake);
        assert_eq!(rig.tap.sent_by(|| rig.deploy().fails(3, words)), handshake);
    }

    rig.become_platform(&stale, MRENCLAVE);
    rig.connect(&(trusting + "tcb_statuses = ['OutOfDate']")).ok();
    assert!(rig.tap.sent_by(|| rig.deploy().ok()) > handshake);
    assert_eq!(rig.secret().json(), SECRET);
}

#[test]
fn state_follows_the_sealing_key_and_the_owner_unlocks_it_when_that_changes() {
    let rig = Rig::new();
    rig.connect(&rig.intel.policy_line()).ok();
    rig.deploy().ok();
    rig.host.boot(PROCESSOR);
    assert_eq!(rig.secret().json(), SECRET);

    let newer_microcode = Processor { cpusvn: [6; 16], ..PROCESSOR };
    for processor in [newer_microcode, Processor { secret: [2; 16], ..newer_microcode }] {
        rig.host.boot(processor);
        rig.secret().fails(1, "sealing key has changed").fails(1, "donjon unlock safe");
        rig.donjon(&["unlock", NAME]).ok();
        assert_eq!(rig.secret().json(), SECRET);

        rig.host.boot(processor);
        assert_eq!(rig.secret().json(), SECRET);
    }
}
