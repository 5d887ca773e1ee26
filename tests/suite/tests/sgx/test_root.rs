//! `donjon verify` on a report that no public sample shows, with collateral from a key service.

use donjon_test_authority::table::{self, ARK, ASK, CRL, VCEK};
use donjon_test_authority::{Amd, Reply};
use donjon_tests::{Machine, Outcome};

#[test]
fn a_turin_report_is_accepted_only_under_a_policy_that_names_its_root() {
    let (machine, amd) = (Machine::default(), Amd::new());
    let service = amd.server();
    let verify = |chip: &Amd, policy: &str| {
        let report = machine.file("report.bin", chip.report([0xab; 48], [0xcd; 64]));
        let policy = machine.file("policy.toml", policy);
        let mut command = machine.command(&["verify", &report, "--policy", &policy, "--json"]);
        Outcome::of(command.env("DONJON_AMD_KDS_URL", service.url()), b"")
    };

    let report = verify(&amd, &amd.policy_line()).json();
    assert_eq!(report["platform"], "sev-snp");
    assert_eq!(report["evidence"], "test-root");
    assert_eq!(report["measurement"], "ab".repeat(48));
    assert_eq!(report["report_data"], "cd".repeat(64));
    assert!(service.requests().iter().any(|it| it.contains("/Turin/") && it.contains("fmcSPL")));

    verify(&amd, "version = 1").fails(3, "AMD's root");
    verify(&amd.clone().debug(), &amd.policy_line()).fails(3, "debug");
    let other_code = format!("{}measurements = ['{}']", amd.policy_line(), "ee".repeat(48));
    verify(&amd, &other_code).fails(3, &"ee".repeat(48)).fails(3, &"ab".repeat(48));
    let misspelt = amd.policy_line() + "alow_debug = true";
    assert!(verify(&amd, &misspelt).stderr.contains("unknown key `alow_debug`"));
}

#[test]
fn a_host_cannot_hide_its_revocation_by_leaving_the_list_out() {
    let (good, revoked) = (Amd::new(), Amd::new().revoked());
    // Each has a machine of its own, so that nothing is cached.
    let verify_with = |chip: &Amd, has_list: bool, service, policy: &str, options: &[&str]| {
        let (machine, chain) = (Machine::default(), chip.chain());
        let mut entries = vec![(VCEK, &chain.leaf), (ASK, &chain.intermediate), (ARK, &chain.root)];
        entries.extend(has_list.then_some((CRL, &chain.crl)));
        let report = [chip.report([1; 48], [2; 64]), table::of(&entries)].concat();
        let report = machine.file("report.bin", report);
        let policy = machine.file("policy.toml", chip.policy_line() + policy);
        let mut command = machine.command(&["verify", &report, "--policy", &policy, "--json"]);
        Outcome::of(command.args(options).env("DONJON_AMD_KDS_URL", service), b"")
    };
    let verify =
        |chip, has_list, service: String, policy| verify_with(chip, has_list, service, policy, &[]);
    let is_unchecked =
        |it: Outcome| it.json()["notes"].to_string().contains("revocation was not checked");

    for policy in ["", "snp_require_crl = true"] {
        let refusal = verify(&revoked, false, revoked.serve(), policy).fails(3, "revoked");
        assert!(!refusal.stderr.contains("snp_require_crl"), "{refusal:?}");
        assert!(!is_unchecked(verify(&good, false, good.serve(), policy)));
    }

    let service = good.server();
    assert!(!is_unchecked(verify(&good, true, service.url(), "")));
    assert!(is_unchecked(verify(&good, false, service.url(), "snp_require_crl = false")));
    assert_eq!(service.requests(), Vec::<String>::new());

    service.reply_next([Reply::status(403)]);
    verify(&good, false, service.url(), "").fails(1, "snp_require_crl = false");
    let past = ["--at", "2020-01-01T00:00:00Z"];
    verify_with(&good, false, service.url(), "", &past).fails(3, "snp_require_crl = false");
}
