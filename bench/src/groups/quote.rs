//! Parsing and verifying a quote, beside dcap-qvl alone, which does both in one call.

use std::hint::black_box;

use dcap_qvl::verify::QuoteVerifier;
use donjon_test_authority::{Intel, samples};
use donjon_verifier::{Collateral, Policy, Quote, verify};
use jiff::Timestamp;

use super::Group;
use crate::figure::{Target, Unit};
use crate::rig::Rig;
use crate::samples::{in_turns, seconds};

const POLICY: &str = r#"tcb_statuses = ["SWHardeningNeeded", "ConfigurationAndSWHardeningNeeded"]"#;
const SAMPLES: [&str; 4] = ["sgx-phala", "sgx-automata", "tdx-phala", "tdx-google-v5"];

pub const GROUP: Group = Group {
    name: "quote",
    title: "Verifying a quote",
    about: "Donjon parses the quote, has dcap-qvl verify it, and applies a policy. No enclave takes \
            part. All but the first are quotes that real machines made.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("with collateral at hand");
    let compare =
        |what, quote: &[u8], collateral, policy: &str, peer: QuoteVerifier, at: Timestamp| {
            let policy = Policy::parse(policy).unwrap();
            let Collateral::Intel(documents) = &collateral else { unreachable!() };
            let ours = || verify(&Quote::parse(quote).unwrap(), &collateral, &policy, at).unwrap();
            let theirs = || peer.verify(quote, documents, at.as_second().unsigned_abs()).unwrap();
            let times = in_turns(
                rig.rounds(301),
                || seconds(|| drop(black_box(ours()))),
                || seconds(|| drop(black_box(theirs()))),
            );
            rig.record(what, "dcap-qvl alone", &times, Unit::Seconds, Target::Ratio(1.2));
        };

    let intel = Intel::new();
    let collateral = intel.collateral();
    let Collateral::Intel(documents) = &collateral else { unreachable!() };
    let chain = pem::parse_many(&documents.tcb_info_issuer_chain).unwrap();
    let peer = QuoteVerifier::new(chain.last().unwrap().contents().to_vec());
    let (quote, policy) = (intel.quote([1; 32], [2; 64]), intel.policy_line());
    compare("SGX, under a test root", &quote, collateral, &policy, peer, Timestamp::now());

    for (name, sample) in SAMPLES.iter().map_while(|name| Some((name, samples::named(name)?))) {
        let (collateral, peer) = (sample.collateral().unwrap(), QuoteVerifier::new_prod());
        compare(name, &sample.bytes(), collateral, POLICY, peer, sample.time("verify_at"));
    }
}
