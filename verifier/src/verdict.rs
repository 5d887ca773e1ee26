//! The decision: is the evidence genuine, and is it what the policy asks for?

use jiff::Timestamp;

use crate::quote::VendorQuote;
use crate::{Claims, Collateral, FailedCheck, Policy, Quote, Reason, Refusal, amd, intel, x509};

/// Proof that evidence passed [`verify`]. There is no other way to get one.
#[derive(Clone, Debug)]
pub struct Verdict {
    claims: Claims,
    notes: Vec<String>,
    test_root: bool,
}

impl Verdict {
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// What was not checked, and what passed only because the policy allows it. Show them.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether the evidence rests on the policy's test root, and so on no hardware at all.
    pub fn is_under_test_root(&self) -> bool {
        self.test_root
    }
}

/// What the check of the vendor's signatures rested on, and what it covered.
pub(crate) struct Authentication<'a> {
    pub test_root: Option<&'a [u8]>,
    pub revocation_checked: bool,
}

/// Judges `quote` as of the time `at`.
///
/// This does not show that the quote is fresh or meant for the caller: compare its
/// [`report_data`](Claims::report_data) for that.
pub fn verify(
    quote: &Quote,
    collateral: &Collateral,
    policy: &Policy,
    at: Timestamp,
) -> Result<Verdict, Refusal> {
    let mut claims = quote.unverified_claims().clone();
    let roots = policy.test_roots();
    let authentication = match (&quote.body, collateral) {
        (VendorQuote::Intel(body), Collateral::Intel(collateral)) => {
            intel::authenticate(body, quote.as_bytes(), collateral, roots, at, &mut claims)
        }
        (VendorQuote::Amd(report), Collateral::Amd(collateral)) => {
            amd::authenticate(report, collateral, roots, at, &mut claims)
        }
        (VendorQuote::Intel(_), Collateral::Amd(_)) => Err(wrong_vendor("Intel", "AMD")),
        (VendorQuote::Amd(_), Collateral::Intel(_)) => Err(wrong_vendor("AMD", "Intel")),
    };
    let authentication = match authentication {
        Ok(authentication) => authentication,
        Err(reason) => return Err(Refusal::new(Some(claims), vec![reason])),
    };

    let appraisal = policy.appraise(&claims, authentication.revocation_checked);
    if !appraisal.reasons.is_empty() {
        return Err(Refusal::new(Some(claims), appraisal.reasons));
    }
    let warning = authentication.test_root.map(|root| {
        format!(
            "NOT THE VENDOR'S ROOT: this evidence is signed under the policy's test root \
             (SHA-256 {}) and proves nothing about any hardware",
            x509::fingerprint(root)
        )
    });
    let test_root = warning.is_some();
    Ok(Verdict { claims, notes: warning.into_iter().chain(appraisal.notes).collect(), test_root })
}

fn wrong_vendor(expected: &str, found: &str) -> Reason {
    Reason::new(FailedCheck::Collateral, "the collateral is from another vendor than the evidence")
        .expected(expected)
        .found(found)
        .fix("use the collateral that was fetched for this evidence")
}
