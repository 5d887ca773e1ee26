//! `donjon verify` on evidence from real machines, against what its index records.

use base64::prelude::{BASE64_STANDARD, Engine};
use donjon_test_authority::samples::{self, Sample};
use donjon_test_needs::needs;
use donjon_tests::{Machine, Outcome};
use serde_json::Value;

fn verify(machine: &Machine, quote: &str, collateral: &Sample, at: &str) -> (Outcome, Value) {
    let folder = collateral.folder.to_str().unwrap();
    let policy = machine.file("defaults.toml", "version = 1");
    let options = ["--policy", &policy, "--collateral", folder, "--at", at, "--json"];
    let outcome = machine.donjon(&[&["verify", quote], &options[..]].concat());
    let report = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}"));
    (outcome, report)
}

fn path(sample: &Sample) -> String {
    sample.quote_path().display().to_string()
}

fn in_window(sample: &Sample) -> &str {
    sample.index["verify_at"].as_str().unwrap()
}

fn is_accepted(sample: &Sample) -> bool {
    sample.index["default_verdict"] == "accept"
}

#[needs(evidence)]
#[test]
fn status_and_report_are_as_the_index_records() {
    let machine = Machine::default();
    for sample in samples::all() {
        let (name, index) = (&sample.name, &sample.index);
        let (outcome, report) = verify(&machine, &path(&sample), &sample, in_window(&sample));
        let (status, verdict) = if is_accepted(&sample) { (0, "accepted") } else { (3, "refused") };
        assert_eq!(outcome.status, status, "{outcome:#?}");
        assert_eq!(report["verdict"], verdict, "{name}");
        assert_eq!(index["tee"], report["platform"].as_str().unwrap().replace("sev-", ""));
        for field in ["measurement", "report_data", "debug", "rtmr"] {
            assert_eq!(report[field], index[field], "{field} of {name}");
        }
        // Collateral that was never valid all at once rates nothing.
        let is_rated = index["advisories"].is_array()
            && sample.time("verify_at") <= sample.time("valid_until");
        let rating = if is_rated { &index["platform_status"] } else { &Value::Null };
        assert_eq!(report.get("tcb_status"), Some(rating), "{name}");
    }
}

#[needs(evidence)]
#[test]
fn each_is_refused_after_its_window() {
    let machine = Machine::default();
    for sample in samples::all().iter().filter(|sample| sample.collateral().is_some()) {
        let late = sample.time("valid_until").max(sample.time("verify_at"))
            + std::time::Duration::from_secs(1);
        verify(&machine, &path(sample), sample, &late.to_string()).0.fails(3, "expired at");
    }
}

#[needs(evidence)]
#[test]
fn hex_and_base64_are_judged_as_the_raw_quote_is() {
    let machine = Machine::default();
    for sample in samples::all() {
        let judge = |quote: &str| {
            let (outcome, report) = verify(&machine, quote, &sample, in_window(&sample));
            (outcome.status, report)
        };
        let raw = judge(&path(&sample));
        for text in [hex::encode(sample.bytes()), BASE64_STANDARD.encode(sample.bytes())] {
            assert_eq!(judge(&machine.file("quote.txt", text + "\n")), raw, "{}", sample.name);
        }
    }
}

#[needs(evidence)]
#[test]
fn a_changed_measurement_or_another_sets_collateral_is_refused() {
    let machine = Machine::default();
    let accepted: Vec<_> = samples::all().into_iter().filter(is_accepted).collect();
    for sample in &accepted {
        let measurement = hex::decode(sample.index["measurement"].as_str().unwrap()).unwrap();
        let mut bytes = sample.bytes();
        let offset = bytes.windows(measurement.len()).position(|it| it == measurement).unwrap();
        bytes[offset] ^= 1;
        let changed = machine.file("changed.bin", bytes);
        verify(&machine, &changed, sample, in_window(sample)).0.fails(3, "sign");

        // Intel's collateral serves a whole family of processors.
        let is_foreign = |other: &&Sample| match sample.index["fmspc"].as_str() {
            Some(family) => other.index["fmspc"] != family,
            None => other.name != sample.name,
        };
        for other in accepted.iter().filter(is_foreign) {
            let (outcome, _) = verify(&machine, &path(sample), other, in_window(other));
            assert_eq!(outcome.status, 3, "{outcome:#?}");
        }
    }
}
