//! What an attested enclave has signed: receipts, audit logs and where a key came from.

use std::collections::BTreeMap;

use donjon_protocol::audit::{Batch, Head, Span};
use donjon_protocol::crypto::{Digest, Nonce, Signed};
use donjon_protocol::keys::Origin;
use donjon_protocol::receipt::{Claim, Receipt, Subject};

use crate::{Attested, FailedCheck, Reason, Refusal};

fn refusal(summary: impl AsRef<str>) -> Refusal {
    Reason::new(FailedCheck::Statement, summary).into()
}

pub struct VerifiedReceipt {
    pub claim: Claim,
    salts: BTreeMap<Subject, Nonce>,
}

impl VerifiedReceipt {
    pub fn new(enclave: &Attested, receipt: &Receipt) -> Result<Self, Refusal> {
        let claim = receipt.claim.verify(&enclave.key);
        let claim =
            claim.map_err(|_| refusal("the receipt was not signed by the attested enclave"))?;
        Ok(Self { claim, salts: receipt.salts.clone() })
    }

    /// Fails unless the receipt commits to this.
    pub fn check(&self, subject: Subject, digest: &Digest) -> Result<(), Refusal> {
        let name = subject.name();
        match (self.claim.commitments.get(&subject), self.salts.get(&subject)) {
            (None, _) => Err(refusal(format!("this kind of receipt says nothing of {name}"))),
            (_, None) => Err(refusal(format!("the salt for the receipt's {name} was withheld"))),
            (Some(commitment), Some(salt)) if *commitment == subject.commit(salt, digest) => Ok(()),
            _ => Err(refusal(format!("the receipt is for other {name}"))),
        }
    }
}

/// Only an image that runs none of its owner's code is believed, because such code could sign
/// anything.
pub fn verify_origin(enclave: &Attested, origin: &Signed<Origin>) -> Result<Origin, Refusal> {
    if enclave.identity.kind.runs_code() {
        return Err(refusal(format!("a {} enclave cannot vouch for a key", enclave.identity.kind)));
    }
    let origin = origin.verify(&enclave.key);
    origin.map_err(|_| refusal("the key's statement was not signed by the attested enclave"))
}

/// Checks the chain of batches. `seen` is a head that was read earlier. The log must contain it,
/// unless the log has since dropped the batches up to that head.
pub fn verify_audit(
    enclave: &Attested,
    batches: &[Batch],
    span: &Signed<Span>,
    seen: Option<Head>,
) -> Result<Span, Refusal> {
    let span = span.verify(&enclave.key);
    let span = span.map_err(|_| refusal("the audit log was not signed by the attested enclave"))?;
    let mut heads = vec![span.follows];
    for batch in batches {
        if Some(&batch.follows) != heads.last() {
            return Err(refusal(format!("the audit log's chain breaks at batch {}", heads.len())));
        }
        heads.push(batch.head());
    }
    if heads.last() != Some(&span.head) {
        return Err(refusal("the audit log does not end where the enclave signed it"));
    }
    if seen.is_some_and(|seen| seen.length >= span.follows.length && !heads.contains(&seen)) {
        return Err(refusal(
            "the audit log lacks entries that were read earlier: it is an older copy",
        ));
    }
    Ok(span)
}
