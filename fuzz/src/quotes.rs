//! SGX and TDX quotes, SEV-SNP reports, and their collateral.
//!
//! An input has a policy that names a test root, a time, a quote and collateral. So it stays valid
//! after the run that made it, whose keys are gone.

use std::sync::LazyLock;

use donjon_test_authority::table::{self, ARK, ASK, CRL, VCEK};
use donjon_test_authority::{Amd, Intel};
use donjon_verifier::{AmdCollateral, Collateral, Policy, Quote, verify};
use jiff::Timestamp;

use crate::accepted;

const SEPARATOR: &[u8] = b"\n--------\n";
const REPORT_DATA: [u8; 64] = [2; 64];
/// What fills the measurement of a sound platform, and of one that no policy can accept.
const SOUND: u8 = 1;
const UNSOUND: u8 = 6;

/// The part that is signed, of each quote that may be accepted. No key is in it.
static GENUINE: LazyLock<[Vec<u8>; 5]> = LazyLock::new(|| {
    let (intel, amd) = (Intel::new(), Amd::new());
    let report = |amd: Amd| amd.report([SOUND; 48], REPORT_DATA)[..0x2a0].to_vec();
    [
        intel.quote([SOUND; 32], REPORT_DATA)[..48 + 384].to_vec(),
        intel.td_quote([SOUND; 48], REPORT_DATA)[..48 + 584].to_vec(),
        report(amd.clone()),
        report(amd.clone().vlek()),
        report(amd.early_genoa()),
    ]
});

pub fn check(mut input: &[u8]) -> Option<()> {
    let mut section = || {
        let length = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR)?;
        Some(&input.split_off(..length + SEPARATOR.len())?[..length])
    };
    let (policy, time, quote) = (section()?, section()?, section()?);
    let quote = accepted(Quote::parse(quote))?;
    assert_eq!(Quote::parse(quote.as_bytes()).unwrap().origin(), quote.origin());
    let collateral = match accepted(donjon_collateral::attached(&quote))? {
        Some(attached) => attached,
        None => accepted(Collateral::from_bytes(input))?,
    };
    assert_eq!(Collateral::from_bytes(&collateral.to_bytes()).unwrap(), collateral);
    accepted(collateral.expires());

    let (policy, time) = (Policy::from_bytes(policy).ok()?, str::from_utf8(time).ok()?);
    let Some(verdict) = accepted(verify(&quote, &collateral, &policy, time.parse().ok()?)) else {
        return (quote.unverified_claims().measurement[0] == UNSOUND).then_some(());
    };
    assert!(GENUINE.iter().any(|signed| quote.as_bytes().starts_with(signed)), "{verdict:?}");
    let claims = verdict.claims();
    assert!(verdict.is_under_test_root() && claims.report_data == REPORT_DATA && !claims.debug);
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |policy: String, quote: &[u8], collateral: &[u8]| {
        let now = format!("{:.0}", Timestamp::now());
        [policy.as_bytes(), now.as_bytes(), quote, collateral].join(SEPARATOR)
    };
    let mut seeds = Vec::new();
    for (intel, fill) in [
        (Intel::new(), SOUND),
        (Intel::new().revoked(), UNSOUND),
        (Intel::new().tcb_status("Revoked").advisories(&["INTEL-SA-00615"]), UNSOUND),
        (Intel::new().foreign_quoting_enclave(), UNSOUND),
    ] {
        let sgx = (intel.quote([fill; 32], REPORT_DATA), intel.collateral());
        let tdx = (intel.td_quote([fill; 48], REPORT_DATA), intel.td_collateral());
        seeds.extend([sgx, tdx].map(|(it, with)| seed(intel.policy_line(), &it, &with.to_bytes())));
    }
    let amd = Amd::new();
    for (amd, fill) in [
        (amd.clone(), SOUND),
        (amd.clone().vlek(), SOUND),
        (amd.clone().early_genoa(), SOUND),
        (amd.clone().overstating_tcb(), UNSOUND),
    ] {
        let report = hex::encode(amd.report([fill; 48], REPORT_DATA));
        seeds.push(seed(amd.policy_line(), report.as_bytes(), &amd.collateral().to_bytes()));
    }
    let AmdCollateral { leaf, intermediate, root, crl } = &amd.chain();
    let table = table::of(&[(VCEK, leaf), (ASK, intermediate), (ARK, root), (CRL, crl)]);
    let extended = [amd.report([SOUND; 48], REPORT_DATA), table].concat();
    seeds.push(seed(amd.policy_line(), &extended, &[]));
    seeds
}
