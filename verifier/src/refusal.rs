//! Why evidence was refused, and what would change that.

use std::fmt;

use crate::Claims;
use crate::text::printable;

/// Evidence that was not accepted.
///
/// Evidence that is not shown to be genuine has one reason. Genuine evidence has one for each
/// demand of the policy that it fails, so that a policy can be mended in one go.
#[derive(Clone, Debug)]
pub struct Refusal {
    claims: Option<Box<Claims>>,
    reasons: Vec<Reason>,
}

impl Refusal {
    pub(crate) fn new(claims: Option<Claims>, reasons: Vec<Reason>) -> Self {
        Self { claims: claims.map(Box::new), reasons }
    }

    /// What the evidence claims. Fit for a report, not for a decision.
    pub fn claims(&self) -> Option<&Claims> {
        self.claims.as_deref()
    }

    pub fn reasons(&self) -> &[Reason] {
        &self.reasons
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::new(None, vec![reason])
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reasons: Vec<_> = self.reasons.iter().map(Reason::to_string).collect();
        f.write_str(&reasons.join("\n"))
    }
}

impl std::error::Error for Refusal {}

/// The check that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailedCheck {
    /// The collateral is damaged, incomplete or meant for another platform.
    Collateral,
    /// Something has expired or is not valid yet.
    Validity,
    Root,
    Signature,
    Revocation,
    QuotingEnclave,
    Tcb,
    Advisories,
    Debug,
    /// The guest was launched with a setting that exposes it to the host.
    Attributes,
    Measurement,
    Register,
    Machine,
    ServiceTd,
    Vmpl,
    /// The evidence is simulated, and its host is not trusted or hardware was asked for.
    Simulated,
    /// The evidence was made for another connection or key.
    Binding,
    /// A receipt or an audit log does not match what was signed.
    Statement,
}

/// One failed check. All its text is printable ASCII.
#[derive(Clone, Debug)]
pub struct Reason {
    check: FailedCheck,
    summary: String,
    details: Vec<(&'static str, String)>,
    policy_lines: Vec<String>,
}

impl Reason {
    pub(crate) fn new(check: FailedCheck, summary: impl AsRef<str>) -> Self {
        let summary = printable(summary.as_ref());
        Self { check, summary, details: Vec::new(), policy_lines: Vec::new() }
    }

    pub(crate) fn expected(self, value: impl fmt::Display) -> Self {
        self.detail("expected:", value)
    }

    pub(crate) fn found(self, value: impl fmt::Display) -> Self {
        self.detail("found:", value)
    }

    pub(crate) fn fix(self, advice: impl fmt::Display) -> Self {
        self.detail("fix:", advice)
    }

    pub(crate) fn detail(mut self, label: &'static str, value: impl fmt::Display) -> Self {
        self.details.push((label, printable(&value.to_string())));
        self
    }

    pub(crate) fn accepted_by(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.policy_lines.push(printable(&format!("{key} = {value}")));
        self
    }

    pub fn check(&self) -> FailedCheck {
        self.check
    }

    /// What went wrong, in one line.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// Lines that would pass this check. Each replaces the policy's line with the same key.
    pub fn policy_lines(&self) -> &[String] {
        &self.policy_lines
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        for (label, value) in &self.details {
            write!(f, "\n  {label:<9} {value}")?;
        }
        if !self.policy_lines.is_empty() {
            f.write_str("\n  to accept it, put this in the policy:")?;
        }
        self.policy_lines.iter().try_for_each(|line| write!(f, "\n    {line}"))
    }
}
