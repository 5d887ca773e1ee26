//! An enclave's evidence must be of the kind that its platform gives, and that its owner expects.

use donjon_protocol::crypto::{Digest, Secret};
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::evidence::{
    Attestation, Binding, Evidence, EvidenceKind, Measurement, ReportData, Tee, report_data,
};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_test_authority::{Amd, Intel};
use donjon_verifier::{Attested, Expectation, Policy, Refusal, verify_enclave};
use jiff::Timestamp;

const BINDING: Binding = Binding([7; 32]);
const MRENCLAVE: [u8; 32] = [1; 32];

/// Genuine hardware of this kind vouches for an enclave that says it is on `platform`.
fn attest(tee: Tee, platform: Platform, own: Option<Measurement>) -> Result<Attested, Refusal> {
    let key = Secret::random().public_key();
    let identity = Identity {
        kind: Kind::Keys,
        platform,
        owner: key,
        name: None,
        tree: Digest::default(),
        runtime: String::new(),
        limits: Limits::default(),
        pin: None,
        unlock: Unlock::Platform,
        coordinator: None,
    };
    let data: ReportData = report_data(&BINDING, &key, &identity, None);
    let (intel, amd) = (Intel::new().rtmr([[0; 48]; 4]), Amd::new());
    let (quote, collateral, policy) = match tee {
        Tee::Sgx => (intel.quote(MRENCLAVE, data), intel.collateral(), intel.policy_line()),
        Tee::Tdx => (intel.td_quote([1; 48], data), intel.td_collateral(), intel.policy_line()),
        Tee::Snp => {
            let policy = amd.policy_line() + "\nsnp_min_tcb = { snp = 1 }";
            (amd.report([1; 48], data), amd.collateral(), policy)
        }
    };
    let evidence = Evidence::Quote(quote.into());
    let attestation = Attestation { evidence, identity, key, lowest_cpusvn: None };
    let policy = Policy::parse(&policy).unwrap();
    let expected = Expectation { policy, measurement: own, ..Expectation::default() };
    verify_enclave(&attestation, &BINDING, Some(&collateral), &expected, Timestamp::now())
}

#[test]
fn a_quote_from_another_platform_than_the_enclave_names_is_refused() {
    for (tee, platform) in Tee::ALL.into_iter().flat_map(|tee| Platform::ALL.map(|it| (tee, it))) {
        let is_right = platform == if tee == Tee::Sgx { Platform::Sgx } else { Platform::Vm };
        match attest(tee, platform, None) {
            Ok(_) => assert!(is_right, "{tee} on {platform}"),
            Err(refusal) => {
                assert!(!is_right, "{refusal}");
                assert!(refusal.to_string().contains(&format!("a quote of {tee}")), "{refusal}");
            }
        }
    }
}

#[test]
fn the_same_bytes_in_another_kind_of_evidence_are_another_measurement() {
    let attest = |own| attest(Tee::Sgx, Platform::Sgx, Some(own));
    assert_eq!(attest(Measurement::Sgx { mrenclave: MRENCLAVE }).unwrap().measurement, MRENCLAVE);
    let refusal = attest(Measurement::Simulated(Digest(MRENCLAVE))).unwrap_err();
    assert!(refusal.to_string().contains("its evidence is of another kind"), "{refusal}");
}

#[test]
fn a_measurement_is_read_only_from_exactly_its_registers() {
    let hardware = [(Tee::Sgx, 32), (Tee::Tdx, 96), (Tee::Snp, 48)];
    let hardware = hardware.map(|(tee, size)| (EvidenceKind::Hardware(tee), size));
    for (kind, size) in hardware.into_iter().chain([(EvidenceKind::Simulated, 32)]) {
        assert_eq!(decode::<EvidenceKind>(&encode(&kind)).unwrap(), kind);
        for length in 0..=300 {
            let bytes = Vec::from_iter((0..length).map(|at| at as u8));
            let read = Measurement::from_bytes(kind, &bytes).map(|it| (it.kind(), it.to_bytes()));
            assert_eq!(read, (length == size).then_some((kind, bytes)));
        }
    }
}
