//! Turns dcap-qvl's terse errors into reasons that a person can act on.
//!
//! This runs only after a refusal and chooses only its words, so it may read unverified data.

use dcap_qvl::intel::{PckExtension, parse_pck_extension};
use dcap_qvl::{SvnComponent, TcbInfo};
use jiff::Timestamp;

use super::{DcapQuote, IntelCollateral, PCK_CRL, QE_IDENTITY, ROOT_CRL, TCB_INFO};
use crate::{FailedCheck, Reason, validity, x509};

pub(super) const REVOKED_TCB: &str = "TCB status is invalid: Revoked";

const ALTERED: &str = "get the evidence again: it was damaged or altered on its way";
const REFETCH: &str = "get the collateral again, and do not reformat what Intel signed";
const UPDATE: &str =
    "update the host's firmware, microcode and Intel software; no policy accepts it";
const RELAUNCH: &str = "launch the TD with other attributes; no policy accepts these";

pub(super) fn failure(
    error: &str,
    quote: &DcapQuote,
    chain: &[Vec<u8>],
    collateral: &IntelCollateral,
    at: Timestamp,
) -> Reason {
    if let Some(reason) = mismatch(quote, chain, collateral) {
        return reason;
    }
    let says = |words: &str| error.contains(words);
    let precise = if says("No matching TCB level") {
        below_every_level(quote, chain, collateral)
    } else if says("CertRevoked") || says("CertExpired") || says("CertNotValidYet") {
        unusable_certificate(chain, collateral, at)
    } else {
        None
    };
    precise.unwrap_or_else(|| {
        let (check, summary, fix) = classify(error);
        Reason::new(check, summary).detail("cause:", error).fix(fix)
    })
}

fn classify(error: &str) -> (FailedCheck, String, &'static str) {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    let unsigned =
        |item| (FailedCheck::Signature, format!("the signature on {item} is wrong"), REFETCH);
    let (check, summary, fix) = if says(&[REVOKED_TCB]) {
        (FailedCheck::Tcb, "Intel has revoked this platform's TCB level", UPDATE)
    } else if says(&["invalid for tcb_info"]) {
        return unsigned(TCB_INFO);
    } else if says(&["invalid for qe_identity"]) {
        return unsigned(QE_IDENTITY);
    } else if says(&["ISV enclave report signature", "invalid for qe_report", "QE report hash"]) {
        (FailedCheck::Signature, "the quote's signature does not match its contents", ALTERED)
    } else if says(&["QE ISVSVN", "TDX module", "No matching TCB level"]) {
        (
            FailedCheck::Tcb,
            "the quoting enclave or the TDX module is not one that Intel rates",
            UPDATE,
        )
    } else if says(&[
        "QE MRSIGNER",
        "QE ISVPRODID",
        "QE MISC",
        "QE ATTR",
        "QE report val",
        "QE vendor",
    ]) {
        let fix = "have the host use Intel's own quoting enclave; no policy accepts another";
        (FailedCheck::QuotingEnclave, "the quote was not made by Intel's quoting enclave", fix)
    } else if says(&["TD migration", "SEPT_VE_DISABLE", "SERVTD_EXT", "TD attributes"]) {
        (FailedCheck::Attributes, "the TD's attributes expose it to its host", RELAUNCH)
    } else if says(&["CRL", "Crl", "UnknownRevocationStatus"]) {
        (
            FailedCheck::Collateral,
            "the revocation lists are not those of this quote's issuers",
            REFETCH,
        )
    } else {
        let fix = "get the evidence and its collateral again";
        (FailedCheck::Signature, "the quote cannot be traced to its root certificate", fix)
    };
    (check, summary.into(), fix)
}

/// Finds collateral that is meant for another kind of platform.
pub(super) fn mismatch(
    quote: &DcapQuote,
    chain: &[Vec<u8>],
    collateral: &IntelCollateral,
) -> Option<Reason> {
    let (pck, info) = platform(chain, collateral)?;
    let tee = if quote.fields.header.is_sgx() { "SGX" } else { "TDX" };
    let fmspc = hex::encode(pck.fmspc);
    let (expected, found) = if info.id != tee || !info.fmspc.eq_ignore_ascii_case(&fmspc) {
        let found = format!("{} with FMSPC {}", info.id, info.fmspc.to_lowercase());
        (format!("{tee} with FMSPC {fmspc}"), found)
    } else {
        let leaf = x509::certificate("the PCK certificate", chain.first()?).ok()?;
        let crl = x509::crl(PCK_CRL, &collateral.pck_crl).ok()?;
        let list = |issuer| format!("the revocation list of \"{}\"", x509::name(issuer));
        (list(leaf.issuer()), list(crl.issuer()))
    };
    (expected != found).then(|| {
        Reason::new(FailedCheck::Collateral, "the collateral is for another platform")
            .expected(expected)
            .found(found)
            .fix("use the collateral that was fetched for this quote")
    })
}

fn platform(chain: &[Vec<u8>], collateral: &IntelCollateral) -> Option<(PckExtension, TcbInfo)> {
    let pck = parse_pck_extension(chain.first()?).ok()?;
    Some((pck, serde_json::from_str(&collateral.tcb_info).ok()?))
}

/// Lists the parts that keep the platform from the nearest level that Intel rates.
fn below_every_level(
    quote: &DcapQuote,
    chain: &[Vec<u8>],
    collateral: &IntelCollateral,
) -> Option<Reason> {
    let (pck, info) = platform(chain, collateral)?;
    let report = &quote.fields.report;
    let at_launch = report.as_td10().map(|td| &td.tee_tcb_svn);
    let now = report.as_td15().map(|td| &td.tee_tcb_svn2);
    let shortfalls = [at_launch, now].into_iter().find_map(|tdx_svn| {
        // Oldest first, so that a tie goes to the level that asks least.
        let levels = info.tcb_levels.iter().rev();
        let gaps = levels.filter_map(|it| it.shortfalls(&pck.cpu_svn, pck.pce_svn, tdx_svn).ok());
        gaps.min_by_key(Vec::len).filter(|nearest| !nearest.is_empty())
    })?;

    let (mut expected, mut found) = (Vec::new(), Vec::new());
    for shortfall in shortfalls {
        let part = match shortfall.component {
            SvnComponent::Sgx(index) => format!("CPU SVN[{index}]"),
            SvnComponent::Tdx(index) => format!("TDX SVN[{index}]"),
            SvnComponent::PceSvn => "PCE SVN".into(),
            SvnComponent::TdxModuleIsvSvn => "TDX module SVN".into(),
        };
        expected.push(format!("{part} >= {}", shortfall.needs));
        found.push(format!("{part} = {}", shortfall.have));
    }
    let summary = "no matching TCB level: the platform is older than any that Intel rates";
    Some(
        Reason::new(FailedCheck::Tcb, summary)
            .expected(expected.join(", "))
            .found(found.join(", "))
            .fix(UPDATE),
    )
}

/// Finds the certificate that is revoked or outside its dates.
fn unusable_certificate(
    chain: &[Vec<u8>],
    collateral: &IntelCollateral,
    at: Timestamp,
) -> Option<Reason> {
    let signers = [&collateral.tcb_info_issuer_chain, &collateral.qe_identity_issuer_chain];
    let signers: Vec<_> =
        signers.iter().filter_map(|pem| x509::from_pem(pem.as_bytes()).ok()).flatten().collect();
    let certificates: Vec<_> = (chain.iter().chain(&signers))
        .filter_map(|der| x509::certificate("a certificate", der).ok())
        .collect();
    let crls = [
        x509::crl(ROOT_CRL, &collateral.root_ca_crl).ok()?,
        x509::crl(PCK_CRL, &collateral.pck_crl).ok()?,
    ];
    let revoked = certificates.iter().find_map(|certificate| {
        x509::revocation(certificate, crls.iter().find(|crl| crl.issuer() == certificate.issuer())?)
    });
    let dates: Vec<_> = certificates.iter().map(x509::certificate_validity).collect();
    revoked.or_else(|| validity::check(&dates, at).err())
}
