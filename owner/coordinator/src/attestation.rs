//! Judges an enclave's evidence by what its owner has enrolled.

use donjon_collateral::Fetcher;
use donjon_protocol::coordinator::{Enrolment, MAX_ENROLLED_POLICY};
use donjon_protocol::evidence::{Attestation, Binding, Evidence, Measurement};
use donjon_protocol::fault::Fault;
use donjon_verifier::{Expectation, Policy, Quote, unverified_measurement, verify_enclave};
use jiff::Timestamp;

pub fn policy(bytes: &[u8]) -> Result<Policy, Fault> {
    if bytes.len() > MAX_ENROLLED_POLICY {
        return Err(Fault::refused(format!("a policy may have {MAX_ENROLLED_POLICY} bytes")));
    }
    Policy::from_bytes(bytes).map_err(|error| Fault::refused(format!("the policy: {error}")))
}

pub fn expectation(enrolment: &Enrolment) -> Result<Expectation, Fault> {
    let policy = enrolment.policy.as_ref().map(|bytes| policy(bytes)).transpose()?;
    let measurement = Measurement::from_bytes(enrolment.evidence, &enrolment.measurement);
    Ok(Expectation {
        policy: policy.unwrap_or_default(),
        simulated_hosts: enrolment.simulated_host.into_iter().collect(),
        measurement: Some(measurement.ok_or(Fault::refused("the measurement is malformed"))?),
        identity: Some(enrolment.identity.clone()),
        mrtd: enrolment.mrtd,
        rtmr0: None,
    })
}

/// Collateral is never taken from a cache, so a patch level counts as the vendor rates it now.
pub fn judge(
    enrolment: &Enrolment,
    attestation: &Attestation,
    binding: &Binding,
    fetcher: &Fetcher,
) -> Result<(), Fault> {
    let collateral =
        match &attestation.evidence {
            Evidence::Simulated { .. } | Evidence::Tpm(_) => None,
            // The vendor is not asked about a quote that would be refused in any case.
            Evidence::Quote(_)
                if unverified_measurement(attestation)
                    .is_none_or(|it| it != *enrolment.measurement) =>
            {
                return Err(Fault::refused("the measurement is not the one expected"));
            }
            Evidence::Quote(quote) => {
                let fetched = fetcher
                    .refresh(&Quote::parse(quote).map_err(Fault::refused)?, Fetcher::TIMEOUT);
                Some(fetched.map_err(|error| {
                    Fault::refused(format!("it has no fresh collateral: {error}"))
                })?)
            }
        };
    let (expected, binding) = (expectation(enrolment)?, binding.for_coordinator());
    let attested =
        verify_enclave(attestation, &binding, collateral.as_ref(), &expected, Timestamp::now());
    let one_line = |text: String| {
        let lines = text.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" "));
        Vec::from_iter(lines).join("; ")
    };
    let attested = attested.map_err(|refusal| Fault::refused(one_line(refusal.to_string())))?;
    match attested.proof.protection() == enrolment.protection {
        true => Ok(()),
        false => Err(Fault::refused(
            "the enclave was enrolled with other evidence: one of the two is in debug mode, or under a test root",
        )),
    }
}
