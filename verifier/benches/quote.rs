//! Times parsing and verifying a quote beside dcap-qvl alone, which does both in one call.

use std::hint::black_box;
use std::time::{Duration, Instant};

use dcap_qvl::verify::QuoteVerifier;
use donjon_test_authority::{Intel, samples};
use donjon_verifier::{Collateral, Policy, Quote, verify};
use jiff::Timestamp;

const ROUNDS: usize = 301;
const POLICY: &str = r#"tcb_statuses = ["SWHardeningNeeded", "ConfigurationAndSWHardeningNeeded"]"#;

fn main() {
    println!("{:<16} {:>10} {:>10} {:>6}", "quote", "donjon", "dcap-qvl", "ratio");

    let intel = Intel::new();
    let collateral = intel.collateral();
    let Collateral::Intel(documents) = &collateral else { unreachable!() };
    let chain = pem::parse_many(&documents.tcb_info_issuer_chain).expect("a chain");
    let peer = QuoteVerifier::new(chain.last().expect("a root").contents().to_vec());
    let quote = intel.quote([1; 32], [2; 64]);
    compare("sgx, test root", &quote, &collateral, &intel.policy_line(), &peer, Timestamp::now());

    for name in ["sgx-phala", "sgx-automata", "tdx-phala", "tdx-google-v5"] {
        let Some(sample) = samples::named(name) else { return };
        let collateral = sample.collateral().expect("collateral");
        let peer = QuoteVerifier::new_prod();
        compare(name, &sample.bytes(), &collateral, POLICY, &peer, sample.time("verify_at"));
    }
}

fn compare(
    name: &str,
    quote: &[u8],
    collateral: &Collateral,
    policy: &str,
    peer: &QuoteVerifier,
    at: Timestamp,
) {
    let policy = Policy::parse(policy).expect("a policy");
    let Collateral::Intel(documents) = collateral else { unreachable!() };
    let seconds = at.as_second().unsigned_abs();

    // Taking turns spreads the machine's noise over both.
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(time(|| {
            verify(&Quote::parse(quote).expect("a quote"), collateral, &policy, at)
                .expect("accepted")
        }));
        theirs.push(time(|| peer.verify(quote, documents, seconds).expect("accepted")));
    }
    let (ours, theirs) = (median(ours), median(theirs));
    println!("{name:<16} {ours:>10.2?} {theirs:>10.2?} {:>5.2}x", ours.div_duration_f64(theirs));
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    black_box(work());
    start.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
