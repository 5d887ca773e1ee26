//! Evidence from real machines, against what its index records.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use donjon_test_authority::samples::{self, Sample};
use donjon_test_needs::needs;
use donjon_verifier::{
    AmdCollateral, Claims, Collateral, FailedCheck, Policy, Quote, Reason, verify,
};
use jiff::SignedDuration;

fn with_collateral() -> impl Iterator<Item = (Sample, Collateral)> {
    samples::all().into_iter().filter_map(|sample| sample.collateral().map(|it| (sample, it)))
}

/// The samples that some policy accepts, each with the policy that its refusal suggests.
fn acceptable() -> impl Iterator<Item = (Sample, Collateral, Policy)> {
    with_collateral().filter_map(|(sample, collateral)| {
        let judge = |policy| verify(&sample.quote(), &collateral, policy, sample.time("verify_at"));
        let default = Policy::default();
        let lines: Vec<_> = match judge(&default) {
            Ok(_) => Vec::new(),
            Err(refusal) if refusal.reasons()[0].policy_lines().is_empty() => return None,
            Err(refusal) => {
                refusal.reasons().iter().flat_map(Reason::policy_lines).cloned().collect()
            }
        };
        let policy = Policy::parse(&format!("version = 1\n{}", lines.join("\n"))).unwrap();
        judge(&policy).unwrap_or_else(|refusal| panic!("{}: {refusal}", sample.name));
        Some((sample, collateral, policy))
    })
}

#[needs(evidence)]
#[test]
fn claims_match_the_index() {
    for sample in samples::all() {
        let quote = sample.quote();
        let (claims, index) = (quote.unverified_claims(), &sample.index);
        assert_eq!(index["tee"], claims.platform.to_string().replace("sev-", ""));
        assert_eq!(index["measurement"], hex::encode(&claims.measurement));
        assert_eq!(index["report_data"], hex::encode(claims.report_data));
        assert_eq!(index["debug"], claims.debug);
        assert_eq!(
            index["rtmr"],
            serde_json::json!(claims.tdx.as_ref().map(|td| td.rtmr.map(hex::encode)))
        );
    }
}

#[needs(evidence)]
#[test]
fn verdicts_match_the_index() {
    for (sample, collateral) in with_collateral() {
        let (name, index) = (&sample.name, &sample.index);
        let outcome =
            verify(&sample.quote(), &collateral, &Policy::default(), sample.time("verify_at"));
        let claims = match &outcome {
            Ok(verdict) => {
                assert_eq!(index["default_verdict"], "accept", "{name}");
                let notes = verdict.notes().join("\n");
                assert!(
                    notes.contains("measurement was not judged") && !verdict.is_under_test_root()
                );
                assert_eq!(notes.contains("revocation was not checked"), index["tee"] == "snp");
                verdict.claims()
            }
            Err(refusal) => {
                println!("{name}: {refusal}\n");
                let words = match index["reason"]
                    .as_str()
                    .unwrap_or_else(|| panic!("{name}: {refusal}"))
                {
                    "a CRL expired before the TCB info was issued" => {
                        "revocation list expired at 2023-05-21"
                    }
                    "TCB out of date" => "out of date",
                    "debug enclave" | "debug guest" => "debug mode",
                    "requested at VMPL 1, not 0" => "VMPL 1",
                    "a service TD is bound (MRSERVICETD is not zero)" => "a service TD is bound",
                    same => same,
                };
                assert!(refusal.to_string().contains(words), "{name}: {refusal}");
                refusal.claims().unwrap()
            }
        };
        let is_rated = index["advisories"].is_array() && name != "sgx-mobilecoin";
        assert_eq!(
            claims.tcb_status.as_deref(),
            index["platform_status"].as_str().filter(|_| is_rated)
        );
        if is_rated {
            let mut advisories = claims.advisories.clone();
            advisories.sort();
            assert_eq!(index["advisories"], serde_json::json!(advisories), "{name}");
        }
    }
}

#[needs(evidence)]
#[test]
fn each_is_accepted_throughout_its_window_and_not_a_second_beyond() {
    let second = SignedDuration::from_secs(1);
    for (sample, collateral, policy) in acceptable() {
        let judge = |at| verify(&sample.quote(), &collateral, &policy, at);
        let (from, until) = (sample.time("valid_from"), sample.time("valid_until"));
        assert_eq!(collateral.expires().unwrap(), until);
        for (inside, outside) in [(from, from - second), (until - second, until + second)] {
            judge(inside).unwrap_or_else(|refusal| panic!("{}: {refusal}", sample.name));
            assert_eq!(judge(outside).unwrap_err().reasons()[0].check(), FailedCheck::Validity);
        }
        assert!(
            judge(until + second).unwrap_err().to_string().contains(&format!("expired at {until}"))
        );
    }
}

#[needs(evidence)]
#[test]
fn collateral_for_another_platform_is_refused_as_such() {
    let others: Vec<_> = with_collateral().collect();
    for sample in samples::all() {
        for (other, collateral) in &others {
            // Intel's collateral serves a whole family; AMD's serves one chip.
            let same_family =
                ["tee", "fmspc"].iter().all(|key| sample.index[key] == other.index[key]);
            if other.name == sample.name || (same_family && sample.index["tee"] != "snp") {
                continue;
            }
            let at = other.time("verify_at");
            let refusal = verify(&sample.quote(), collateral, &Policy::default(), at).unwrap_err();
            assert_eq!(
                refusal.reasons()[0].check(),
                FailedCheck::Collateral,
                "{}: {refusal}",
                sample.name
            );
        }
    }
}

/// The signed bytes and their signatures, up to the PEM of an Intel quote's certificates.
fn signed_offsets(sample: &Sample, bytes: &[u8]) -> Vec<usize> {
    if sample.index["tee"] == "snp" {
        return (0..0x330).collect();
    }
    // The gaps are types and lengths, which frame the parts and which nothing signs.
    let body_end = dcap_qvl::quote::Quote::parse(bytes).unwrap().signed_length();
    let signature_and_key = body_end + 4..body_end + 4 + 128;
    let qe_report = signature_and_key.end + if sample.index["tee"] == "tdx" { 6 } else { 0 };
    let pem = bytes.windows(10).position(|window| window == b"-----BEGIN").unwrap();
    (0..body_end).chain(signature_and_key).chain(qe_report..pem - 6).collect()
}

fn flip_each_signed_byte(sample: &Sample, collateral: &Collateral, policy: &Policy) {
    let (bytes, at) = (sample.bytes(), sample.time("verify_at"));
    for offset in signed_offsets(sample, &bytes) {
        let mut altered = bytes.clone();
        altered[offset] ^= 1 << (offset % 8);
        let Ok(quote) = Quote::parse(&altered) else { continue };
        let outcome = verify(&quote, collateral, policy, at);
        assert!(outcome.is_err(), "{} with byte {offset} changed", sample.name);
    }
}

#[needs(evidence)]
#[test]
fn no_signed_byte_can_be_changed() {
    std::thread::scope(|scope| {
        for (sample, collateral, policy) in acceptable() {
            scope.spawn(move || flip_each_signed_byte(&sample, &collateral, &policy));
        }
    });
}

#[needs(evidence)]
#[test]
fn raw_hex_and_base64_read_alike() {
    for sample in samples::all() {
        let raw = sample.bytes();
        let wrapped: Vec<_> = raw.chunks(57).map(|line| STANDARD.encode(line)).collect();
        let utf16 = format!("\u{feff}{}\r\n", hex::encode(&raw));
        for form in [
            hex::encode(&raw).into_bytes(),
            format!("\u{feff} 0X{}\r\n", hex::encode_upper(&raw)).into_bytes(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            wrapped.join("\r\n").into_bytes(),
            URL_SAFE_NO_PAD.encode(&raw).into_bytes(),
        ] {
            assert_eq!(Quote::parse(&form).unwrap().as_bytes(), raw, "{}", sample.name);
        }
    }
}

fn file_of_boot(name: &str) -> Vec<u8> {
    std::fs::read(donjon_test_needs::boots().join(name)).unwrap()
}

/// Checks that the default policy accepts a quote, and none of its changed copies.
fn accepted_claims(quote: &[u8], collateral: &Collateral, at: &str, signed: usize) -> Claims {
    let judge = |quote: &Quote| verify(quote, collateral, &Policy::default(), at.parse().unwrap());
    for offset in (0..signed).step_by(7) {
        let mut altered = quote.to_vec();
        altered[offset] ^= 1;
        assert!(!Quote::parse(&altered).is_ok_and(|it| judge(&it).is_ok()), "byte {offset}");
    }
    let verdict = judge(&Quote::parse(quote).unwrap());
    verdict.unwrap_or_else(|refusal| panic!("{refusal}")).claims().clone()
}

#[needs(boots)]
#[test]
fn a_version_5_report_from_turin_is_accepted() {
    let [report, vcek, chain] =
        ["report.bin", "vcek.pem", "chain.pem"].map(|it| file_of_boot(&format!("snp-turin/{it}")));
    let collateral = Collateral::Amd(AmdCollateral::from_files(&[&vcek, &chain], None).unwrap());
    let claims = accepted_claims(&report, &collateral, "2026-10-15T00:00:00Z", 0x2a0);
    assert_eq!((report[0], &claims.measurement[..]), (5, &report[0x90..0xc0]));
    assert_eq!(claims.machine.unwrap(), report[0x1a0..0x1a8]);
    assert_eq!(claims.snp.unwrap().tcb.fmc, Some(report[0x180]));
}

#[needs(boots)]
#[test]
fn an_extended_tdx_quote_is_accepted() {
    let quote = file_of_boot("tdx-v5-extended/quote.bin");
    let collateral = Collateral::from_bytes(&file_of_boot("tdx-v5-extended/collateral.json"));
    let signed = dcap_qvl::quote::Quote::parse(&quote).unwrap().signed_length();
    let claims = accepted_claims(&quote, &collateral.unwrap(), "2026-10-15T00:00:00Z", signed);
    let (body_type, mrtd) = (quote[48], &quote[190..238]);
    assert_eq!((body_type, &claims.measurement[..]), (4, mrtd));
}
