//! Judges a Donjon enclave: what it is, and that its evidence was made for this connection.

use donjon_protocol::crypto::PublicKey;
use donjon_protocol::evidence::{
    Attestation, Binding, CpuSvn, Evidence, EvidenceKind, Measurement, ReportData, SimulatedReport,
    report_data,
};
use donjon_protocol::identity::Identity;
use donjon_protocol::state::Protection;
use jiff::Timestamp;

use crate::{
    Claims, Collateral, FailedCheck, Policy, Quote, Reason, Refusal, Verdict, guest, tpm, verify,
};

#[derive(Clone, Default)]
pub struct Expectation {
    pub policy: Policy,
    /// Accepted beside the policy's `simulated_hosts`.
    pub simulated_hosts: Vec<PublicKey>,
    /// The measurement that the owner computed. Evidence of any other kind is refused, whoever
    /// signed it. The policy's list, if it has one, applies too.
    pub measurement: Option<Measurement>,
    /// What that measurement stands for, so that a refusal can say what differs.
    pub identity: Option<Identity>,
    /// On TDX, the values that the owner has computed or endorsed. The policy's apply too, and each
    /// register needs a value from one of the two.
    pub mrtd: Option<[u8; 48]>,
    pub rtmr0: Option<[u8; 48]>,
}

#[derive(Clone, Debug)]
pub enum Proof {
    Simulated { host: PublicKey },
    Hardware(Box<Verdict>),
}

impl Proof {
    pub fn claims(&self) -> Option<&Claims> {
        if let Self::Hardware(verdict) = self { Some(verdict.claims()) } else { None }
    }

    pub fn protection(&self) -> Protection {
        match self {
            Self::Simulated { .. } => Protection::Simulated,
            Self::Hardware(verdict) if verdict.claims().debug => Protection::Simulated,
            Self::Hardware(verdict) if verdict.is_under_test_root() => Protection::TestRoot,
            Self::Hardware(_) => Protection::Hardware,
        }
    }

    pub fn kind(&self) -> EvidenceKind {
        match self {
            Self::Simulated { .. } => EvidenceKind::Simulated,
            Self::Hardware(verdict) => EvidenceKind::Hardware(verdict.claims().platform),
        }
    }
}

/// An enclave that passed [`verify_enclave`]. There is no other way to get one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attested {
    pub identity: Identity,
    pub key: PublicKey,
    pub measurement: Vec<u8>,
    pub report_data: ReportData,
    pub proof: Proof,
    /// See [`Attestation::lowest_cpusvn`].
    pub lowest_cpusvn: Option<CpuSvn>,
    /// If not, it is locked after each boot of its VM. That is so on TDX, and in a simulation that
    /// has no launcher.
    pub has_sealing_key: bool,
    pub notes: Vec<String>,
}

/// `collateral` is needed for hardware evidence only.
pub fn verify_enclave(
    attestation: &Attestation,
    binding: &Binding,
    collateral: Option<&Collateral>,
    expected: &Expectation,
    at: Timestamp,
) -> Result<Attested, Refusal> {
    let Attestation { evidence, identity, key, lowest_cpusvn } = attestation;
    // A VM has to show what it has booted, and nothing else can.
    let boots_kernel = identity.platform.capabilities().boots_kernel;
    let has_no_launcher = matches!(evidence, Evidence::Tpm(it) if it.launcher.is_none());
    let simulated = |host: PublicKey, report: Option<SimulatedReport>| {
        check_simulated_host(&host, has_no_launcher, expected)?;
        let forged = Reason::new(FailedCheck::Signature, "the simulated evidence is forged");
        let SimulatedReport { measurement, report_data } = report.ok_or(forged)?;
        let note = "the evidence is simulated: it proves nothing against the host's root or kernel";
        let (measurement, proof) = (Measurement::Simulated(measurement), Proof::Simulated { host });
        Ok::<_, Reason>((measurement, report_data, proof, vec![note.into()]))
    };
    let (measurement, found_data, proof, mut notes) = match evidence {
        Evidence::Simulated { host, report } => {
            let report = report.verify(host).ok().filter(|it| it.measurement == identity.digest());
            simulated(*host, report.filter(|_| !boots_kernel))?
        }
        Evidence::Tpm(quote) => {
            simulated(tpm::host_of(quote), tpm::read(quote, identity).filter(|_| boots_kernel))?
        }
        Evidence::Quote(quote) => {
            let quote = Quote::parse(quote)
                .map_err(|error| Reason::new(FailedCheck::Signature, error.to_string()))?;
            let collateral = collateral
                .ok_or(Reason::new(FailedCheck::Collateral, "the quote has no collateral"))?;
            // The measurement is judged below, where a refusal can say more.
            let policy = expected.policy.for_enclave(quote.unverified_claims());
            let verdict = verify(&quote, collateral, &policy, at)?;
            let (claims, notes) = (verdict.claims().clone(), verdict.notes().to_vec());
            (claims.code_measurement(), claims.report_data, Proof::Hardware(verdict.into()), notes)
        }
    };
    if found_data != report_data(binding, key, identity, *lowest_cpusvn) {
        let summary = "the evidence was made for another connection, key or identity";
        return Err(Reason::new(FailedCheck::Binding, summary)
            .fix("it is replayed or relayed: send nothing this way")
            .into());
    }
    check_platform(measurement.kind(), identity)?;
    check_measurement(&measurement, identity, expected)?;
    let policy = &expected.policy;
    let is_code_judged = expected.measurement.is_some()
        || !listed_measurements(policy, &measurement).is_empty()
        || [1, 2].into_iter().all(|index| !policy.rtmr(index).is_empty());
    if let Some(claims) = proof.claims() {
        let reasons = guest::check(claims, expected, is_code_judged);
        if !reasons.is_empty() {
            return Err(Refusal::new(Some(claims.clone()), reasons));
        }
    }
    notes.extend(lowest_cpusvn.map(|it| check_lowest_cpusvn(it, &expected.policy)).transpose()?);
    if !is_code_judged {
        notes.push(format!(
            "the measurement was not judged, so this could be any code, and its identity is only \
             its own word; to insist on this one: measurements = [\"{measurement}\"]"
        ));
    }
    Ok(Attested {
        identity: identity.clone(),
        key: *key,
        measurement: measurement.to_bytes(),
        report_data: found_data,
        has_sealing_key: !has_no_launcher && proof.kind().has_sealing_key(),
        proof,
        lowest_cpusvn: *lowest_cpusvn,
        notes,
    })
}

/// Judges the oldest microcode that the state was used under, since the quote rates only the
/// present microcode. If the policy accepts it, gives a note for the user.
fn check_lowest_cpusvn(found: CpuSvn, policy: &Policy) -> Result<String, Reason> {
    const RISK: &str = "the enclave's state has lived under older microcode, and whoever broke that could have forged it";
    let least = policy.sgx_min_state_cpusvn();
    let needed = least.map_or(found, |least| least.lowest(found));
    if Some(needed) == least {
        return Ok(format!("{RISK} (CPUSVN {found}), which the policy accepts"));
    }
    Err(Reason::new(FailedCheck::Tcb, RISK)
        .expected(least.map_or("the current microcode only".into(), |it| format!("at least {it}")))
        .found(format_args!("CPUSVN {found}"))
        .accepted_by("sgx_min_state_cpusvn", format!("\"{needed}\"")))
}

fn check_simulated_host(
    host: &PublicKey,
    is_tpm: bool,
    expected: &Expectation,
) -> Result<(), Reason> {
    let expects_hardware = expected.measurement.as_ref().is_some_and(|it| it.kind().is_hardware());
    if expects_hardware || expected.policy.names_hardware() {
        let reason = Reason::new(
            FailedCheck::Simulated,
            "hardware evidence is required, and this is simulated",
        );
        return Err(reason.fix("run `donjon doctor` on the host"));
    }
    if expected.simulated_hosts.contains(host) || expected.policy.simulated_hosts().contains(host) {
        return Ok(());
    }
    let condition = match is_tpm {
        true => "this names the VM's TPM; if you trust whoever has started the VM",
        false => "if `donjon whoami --host` prints this there, and you trust its root",
    };
    Err(Reason::new(
        FailedCheck::Simulated,
        "the evidence is simulated, by a host that is not trusted",
    )
    .found(host)
    .fix(format!("{condition}, give it to --trust-simulated"))
    .accepted_by("simulated_hosts", format!("[\"{host}\"]")))
}

/// Without this check, a VM could pose as an enclave of another platform, whose protection is
/// different.
fn check_platform(evidence: EvidenceKind, identity: &Identity) -> Result<(), Reason> {
    match evidence {
        EvidenceKind::Hardware(tee) if !identity.platform.can_give(evidence) => {
            let summary = "the quote does not come from the platform that the enclave names";
            Err(Reason::new(FailedCheck::Measurement, summary)
                .expected(format_args!("evidence of {}", identity.platform))
                .found(format_args!("a quote of {tee}"))
                .fix("have the host launch the bundle that you packed"))
        }
        _ => Ok(()),
    }
}

fn check_measurement(
    found: &Measurement,
    identity: &Identity,
    expected: &Expectation,
) -> Result<(), Reason> {
    let reason =
        || Reason::new(FailedCheck::Measurement, "the measurement is not the one expected");
    if let Some(own) = expected.measurement.as_ref().filter(|own| *own != found) {
        let mut reason = reason().expected(own).found(found);
        if own.kind() != found.kind() {
            reason = reason.detail("differs", "its evidence is of another kind");
        }
        for difference in expected.identity.iter().flat_map(|own| differences(own, identity)) {
            reason = reason.detail("differs", difference);
        }
        return Err(reason.fix("have the host launch the bundle that you packed"));
    }
    let listed = listed_measurements(&expected.policy, found);
    if !listed.is_empty() && !listed.contains(&found.to_string()) {
        let all = expected.policy.measurements().iter().map(hex::encode);
        let line = format!("{:?}", Vec::from_iter(all.chain([found.to_string()])));
        return Err(reason()
            .expected(listed.join(" or "))
            .found(found)
            .accepted_by("measurements", line));
    }
    Ok(())
}

/// What the evidence says that it measures, before any of it is checked.
pub fn unverified_measurement(attestation: &Attestation) -> Option<Vec<u8>> {
    let Attestation { evidence, identity, .. } = attestation;
    Some(match evidence {
        Evidence::Simulated { .. } => identity.digest().0.into(),
        Evidence::Tpm(quote) => tpm::read(quote, identity)?.measurement.0.into(),
        Evidence::Quote(quote) => {
            Quote::parse(quote).ok()?.unverified_claims().code_measurement().to_bytes()
        }
    })
}

/// In hex. On TDX the policy's list also holds MRTDs, which say nothing about the code.
fn listed_measurements(policy: &Policy, found: &Measurement) -> Vec<String> {
    let mrtds = if let Measurement::Tdx { .. } = found { policy.mrtds() } else { Vec::new() };
    policy.measurements().iter().filter(|it| !mrtds.contains(it)).map(hex::encode).collect()
}

fn differences(own: &Identity, theirs: &Identity) -> Vec<String> {
    let name =
        |identity: &Identity| identity.name.as_ref().map_or("none".into(), ToString::to_string);
    let all = [
        (own.owner != theirs.owner, format!("its owner is {}", theirs.owner)),
        (own.name != theirs.name, format!("its name is {}, not {}", name(theirs), name(own))),
        (own.tree != theirs.tree, "its image or runtime has other bytes".into()),
        (own.platform != theirs.platform, format!("its platform is {}", theirs.platform)),
        (own.limits != theirs.limits, "it has other limits or ports".into()),
        (own.pin != theirs.pin, "it has another pin".into()),
        (own.unlock != theirs.unlock, "it has another --unlock".into()),
        (own.coordinator != theirs.coordinator, "it has another --coordinator".into()),
    ];
    all.into_iter().filter_map(|(differs, how)| differs.then_some(how)).collect()
}
