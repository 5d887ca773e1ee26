//! A confidential VM's evidence, under a test root. No register may go unjudged.

use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::evidence::{
    Attestation, Binding, Evidence, Measurement, ReportData, report_data,
};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_test_authority::{Amd, Intel};
use donjon_verifier::{Attested, Collateral, Expectation, Policy, Refusal, verify_enclave};

const BINDING: Binding = Binding([7; 32]);
const KEY: PublicKey = PublicKey([8; 32]);
const MRTD: [u8; 48] = [9; 48];
const RTMR: [[u8; 48]; 4] = [[10; 48], [11; 48], [12; 48], [0; 48]];
const ON_TDX: Measurement = Measurement::Tdx { rtmr1: RTMR[1], rtmr2: RTMR[2] };
const SNP_MINIMUM: &str = "snp_min_tcb = { snp = 1 }";
const ON_SNP: Measurement = Measurement::Snp { launch_digest: [13; 48] };

type Outcome = Result<Attested, Refusal>;

fn attest(
    quote: impl Fn(ReportData) -> Vec<u8>,
    collateral: Collateral,
    policy: [&str; 2],
    own: Expectation,
) -> Outcome {
    let identity = Identity {
        kind: Kind::Keys,
        platform: Platform::Vm,
        owner: KEY,
        name: None,
        tree: Digest::default(),
        runtime: String::new(),
        limits: Limits::default(),
        pin: None,
        unlock: Unlock::Platform,
        coordinator: None,
    };
    let evidence = Evidence::Quote(quote(report_data(&BINDING, &KEY, &identity, None)).into());
    let attestation = Attestation { evidence, identity, key: KEY, lowest_cpusvn: None };
    let expected = Expectation { policy: Policy::parse(&policy.join("\n")).unwrap(), ..own };
    verify_enclave(&attestation, &BINDING, Some(&collateral), &expected, jiff::Timestamp::now())
}

fn expecting(measurement: Measurement, mrtd: Option<[u8; 48]>) -> Expectation {
    Expectation { measurement: Some(measurement), mrtd, ..Expectation::default() }
}

fn tdx(intel: &Intel, policy: &str, own: Expectation) -> Outcome {
    let policy = [&intel.policy_line(), policy];
    attest(|data| intel.td_quote(MRTD, data), intel.td_collateral(), policy, own)
}

fn snp(amd: &Amd, policy: &str, own: Measurement) -> Outcome {
    let policy = [&amd.policy_line(), policy];
    attest(|data| amd.report([13; 48], data), amd.collateral(), policy, expecting(own, None))
}

fn line(key: &str, value: [u8; 48]) -> String {
    format!("{key} = [\"{}\"]\n", hex::encode(value))
}

#[track_caller]
fn refused(outcome: Outcome, words: &str) -> String {
    let refusal = outcome.unwrap_err().to_string();
    assert!(refusal.contains(words), "{refusal}");
    refusal
}

#[test]
fn a_change_to_any_register_of_a_trust_domain_is_refused() {
    let (intel, policy) = (Intel::new().rtmr(RTMR), line("rtmr0", RTMR[0]));
    assert!(!tdx(&intel, &policy, expecting(ON_TDX, Some(MRTD))).unwrap().has_sealing_key);
    refused(tdx(&intel, &policy, expecting(ON_TDX, Some([1; 48]))), "MRTD");
    // A host's ACPI table shows in the first, and its command line in the third.
    for (index, words) in ["RTMR0", "measurement", "measurement", "RTMR3"].into_iter().enumerate() {
        let mut changed = RTMR;
        changed[index][47] ^= 1;
        refused(tdx(&intel.clone().rtmr(changed), &policy, expecting(ON_TDX, Some(MRTD))), words);
    }
}

#[test]
fn without_a_value_for_rtmr0_the_refusal_shows_it_and_says_where_to_get_one() {
    let outcome = tdx(&Intel::new().rtmr(RTMR), "", expecting(ON_TDX, Some(MRTD)));
    let refusal = refused(outcome, "a machine that you trust");
    assert!(refusal.contains(&hex::encode(RTMR[0])) && !refusal.contains("rtmr0 = "), "{refusal}");
}

#[test]
fn firmware_is_accepted_only_as_the_owner_names_it() {
    let (intel, rtmr0) = (Intel::new().rtmr(RTMR), line("rtmr0", RTMR[0]));
    let listing = |mrtd| rtmr0.clone() + &line("measurements", mrtd);
    tdx(&intel, &listing(MRTD), expecting(ON_TDX, None)).unwrap();
    for (policy, own) in
        [(rtmr0.clone(), None), (listing([1; 48]), None), (listing([1; 48]), Some(MRTD))]
    {
        let refusal = refused(tdx(&intel, &policy, expecting(ON_TDX, own)), "MRTD");
        assert!(!refusal.contains("measurements = "), "{refusal}");
    }
}

#[test]
fn a_debug_guest_and_any_other_guest_policy_are_refused() {
    let (amd, intel) = (Amd::new(), Intel::new().rtmr(RTMR).debug());
    assert!(snp(&amd, SNP_MINIMUM, ON_SNP).unwrap().has_sealing_key);
    refused(tdx(&intel, &line("rtmr0", RTMR[0]), expecting(ON_TDX, Some(MRTD))), "debug");
    refused(snp(&amd.clone().debug(), "", ON_SNP), "debug");
    refused(snp(&amd.clone().guest_policy(0x3_0000 | 1 << 21), "", ON_SNP), "another guest policy");
    refused(snp(&amd, "", Measurement::Snp { launch_digest: [1; 48] }), "measurement");
}

#[test]
fn evidence_of_sgx_or_of_the_other_vendor_is_refused() {
    let (amd, intel) = (Amd::new(), Intel::new().rtmr(RTMR));
    refused(snp(&amd, "", ON_TDX), "another kind");
    refused(tdx(&intel, "", expecting(ON_SNP, None)), "another kind");
    let (quote, policy) = (|data| intel.quote([1; 32], data), [&intel.policy_line(), ""]);
    refused(attest(quote, intel.collateral(), policy, expecting(ON_TDX, None)), "a quote of sgx");
    // A policy that names a register of TDX is not met by evidence that has none.
    refused(snp(&amd, &line("rtmr0", RTMR[0]), ON_SNP), "rtmr0");
}

#[test]
fn sev_snp_is_refused_until_the_policy_names_the_lowest_patch_levels() {
    let refusal = refused(snp(&Amd::new(), "", ON_SNP), "no patch level is expected");
    assert!(refusal.contains("microcode = ") && refusal.contains("`snp_min_tcb`"), "{refusal}");
}

#[test]
fn a_guest_that_was_launched_under_older_firmware_is_judged_by_that() {
    let amd = Amd::new();
    let tcb =
        snp(&amd, SNP_MINIMUM, ON_SNP).unwrap().proof.claims().unwrap().snp.as_ref().unwrap().tcb;
    let policy = format!("snp_min_tcb = {tcb}");
    snp(&amd, &policy, ON_SNP).unwrap();
    refused(snp(&amd.updated_since_launch(), &policy, ON_SNP), "snp_min_tcb");
}
