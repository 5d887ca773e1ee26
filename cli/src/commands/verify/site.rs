//! `donjon verify https://…`: whether a site's key is in a tls enclave.

use anyhow::{Result, bail};
use donjon_protocol::crypto::Digest;
use donjon_protocol::identity::Kind;
use donjon_session::Error;
use donjon_session::document::SavedEvidence;
use donjon_verifier::Attested;

use super::Findings;
use crate::report::describe;

pub fn verify(
    url: &str,
    judge: impl FnOnce(&SavedEvidence) -> Result<Attested>,
) -> Result<Findings> {
    let visit = donjon_sites::visit(url)?;
    let attested = judge(&visit.evidence)?;
    let kind = attested.identity.kind;
    if kind != Kind::Tls {
        bail!(Error::Untrusted(format!(
            "the proof comes from a {kind} enclave, whose owner's code could claim any key"
        )));
    }
    let (mut report, mut notes) = describe(&attested);
    let generated = visit.keys.iter().all(|key| key.generated_inside);
    report["document"] = "site".into();
    report["site_key"] = Digest::of(&visit.key.public).to_string().into();
    report["keys_generated_inside"] = generated.into();
    report["certificate_trusted"] = visit.certificate_problem.is_none().into();
    if !generated {
        notes.push("a key of this site was imported, so a copy may be outside the enclave".into());
    }
    notes.extend(visit.certificate_problem.map(|problem| {
        format!(
            "this machine does not trust the certificate, so this may be anyone's site: {problem}"
        )
    }));
    Ok(Findings { report, notes, appendix: String::new() })
}
