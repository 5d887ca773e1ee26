//! Holds the claims of genuine evidence against a policy.

use super::{Policy, TcbUpdate, UP_TO_DATE};
use crate::claims::{TDX_REGISTERS, inline_table};
use crate::{Claims, FailedCheck, Reason, SnpClaims, TdxClaims};

/// The evidence is accepted when there are no reasons.
#[derive(Default)]
pub(crate) struct Appraisal {
    pub reasons: Vec<Reason>,
    pub notes: Vec<String>,
}

impl Policy {
    pub(crate) fn appraise(&self, claims: &Claims, revocation_checked: bool) -> Appraisal {
        let mut appraisal = Appraisal::default();
        appraisal.debug(self, claims);
        appraisal.measurement(self, claims);
        appraisal.registers(self, claims);
        appraisal.machine(self, claims);
        appraisal.tcb_status(self, claims);
        appraisal.tcb_evaluation(self, claims);
        appraisal.advisories(self, claims);
        appraisal.revocation(self, revocation_checked);
        if let Some(tdx) = &claims.tdx {
            appraisal.service_tds(self, tdx);
        }
        if let Some(snp) = &claims.snp {
            appraisal.vmpl(self, snp);
            appraisal.patch_levels(self, snp);
        }
        appraisal
    }
}

impl Appraisal {
    fn debug(&mut self, policy: &Policy, claims: &Claims) {
        const RISK: &str = "the enclave is in debug mode: its host can read its secrets";
        match (claims.debug, policy.allow_debug) {
            (false, _) => {}
            (true, true) => self.notes.push(RISK.into()),
            (true, false) => self.reasons.push(
                Reason::new(FailedCheck::Debug, RISK)
                    .expected("debug off")
                    .found("debug on")
                    .accepted_by("allow_debug", true),
            ),
        }
    }

    fn measurement(&mut self, policy: &Policy, claims: &Claims) {
        let (accepted, found) = (&policy.measurements, &claims.measurement);
        // Firmware of the host's choice could give every other register any value.
        const OF_MRTD: &str = "take an MRTD from the firmware's file or from its maker, and never \
                               from the host";
        if accepted.is_empty() && claims.tdx.is_some() {
            let gap = "the measurement was not judged, so this could be any code";
            self.notes.push(format!("{gap}; for `measurements`, {OF_MRTD}"));
        } else if accepted.is_empty() {
            self.notes.push(format!(
                "the measurement was not judged, so this could be any code; \
                 to insist on this one: measurements = {}",
                list([hex::encode(found)])
            ));
        } else if !accepted.contains(found) {
            let reason =
                Reason::new(FailedCheck::Measurement, "the measurement is not the one expected");
            self.reasons.push(match policy.measurement_is_fixed {
                true => (reason.expected(any_of(accepted)).found(hex::encode(found)))
                    .fix("have the host launch the bundle that you packed; this is other code"),
                false if claims.tdx.is_some() => {
                    reason.expected(any_of(accepted)).found(hex::encode(found)).fix(OF_MRTD)
                }
                false => unlisted(reason, "measurements", accepted, found),
            });
        }
    }

    fn registers(&mut self, policy: &Policy, claims: &Claims) {
        for (index, (key, accepted)) in TDX_REGISTERS.iter().zip(&policy.registers).enumerate() {
            let found = claims.tdx.as_ref().map(|tdx| tdx.registers()[index].as_slice());
            self.listed(
                FailedCheck::Register,
                &format!("the TDX register {key}"),
                key,
                accepted,
                found,
            );
        }
        let are_unjudged = policy.registers[..4].iter().all(Vec::is_empty);
        if claims.tdx.is_some() && are_unjudged && !policy.measurement_is_fixed {
            self.notes.push(
                "rtmr0 to rtmr3 were not judged: the measurement of a TD covers its firmware, \
                 not its kernel or programs"
                    .into(),
            );
        }
    }

    fn machine(&mut self, policy: &Policy, claims: &Claims) {
        let found = claims.machine.as_deref();
        self.listed(FailedCheck::Machine, "the machine", "machines", &policy.machines, found);
    }

    /// If the policy lists values, evidence that has no such value fails too.
    fn listed(
        &mut self,
        check: FailedCheck,
        what: &str,
        key: &str,
        accepted: &[Vec<u8>],
        found: Option<&[u8]>,
    ) {
        if accepted.is_empty() || accepted.iter().any(|value| Some(value.as_slice()) == found) {
            return;
        }
        let reason = Reason::new(check, format!("{what} is not the one expected"));
        self.reasons.push(match found {
            Some(found) => unlisted(reason, key, accepted, found),
            None => (reason.expected(any_of(accepted)).found("nothing: this evidence has none"))
                .fix(format_args!("to accept it, remove `{key}` from the policy")),
        });
    }

    fn tcb_status(&mut self, policy: &Policy, claims: &Claims) {
        let Some(status) = claims.tcb_status.as_ref().filter(|it| *it != UP_TO_DATE) else {
            return;
        };
        let summary = format!("the platform {}", meaning(status));
        if policy.tcb_statuses.contains(status) {
            return self.notes.push(format!("{summary} ({status}), which the policy accepts"));
        }
        let others = policy.tcb_statuses.iter().map(String::as_str).filter(|it| *it != UP_TO_DATE);
        let expected: Vec<_> = [UP_TO_DATE].into_iter().chain(others).collect();
        let mut reason = Reason::new(FailedCheck::Tcb, summary)
            .expected(expected.join(" or "))
            .found(status)
            .accepted_by("tcb_statuses", list(policy.tcb_statuses.iter().chain([status])));
        // Naming today's advisories keeps the exception from covering tomorrow's.
        if policy.advisories.is_none() && !claims.advisories.is_empty() {
            reason = reason.accepted_by("advisories", list(&claims.advisories));
        }
        self.reasons.push(reason);
    }

    fn tcb_evaluation(&mut self, policy: &Policy, claims: &Claims) {
        const KEY: &str = "min_tcb_evaluation_data_number";
        let Some(found) = claims.tcb_evaluation_data_number else { return };
        let older = |than: &str, least: u32| {
            Reason::new(FailedCheck::Collateral, format!("Intel's ratings are older than {than}"))
                .expected(format_args!("tcbEvaluationDataNumber {least} or higher"))
                .found(found)
                .fix("get newer collateral; a PCCS may need to be refreshed")
        };
        if found < policy.seen_tcb_evaluation {
            self.reasons.push(older("some that were seen here before", policy.seen_tcb_evaluation));
        } else if found < policy.min_tcb_evaluation {
            let reason = older("the policy allows", policy.min_tcb_evaluation);
            self.reasons.push(reason.accepted_by(KEY, found));
        }
        if policy.tcb_update == TcbUpdate::Standard {
            let gap =
                "the policy takes Intel's standard ratings, which ignore flaws for up to a year";
            self.notes.push(gap.into());
        }
    }

    fn advisories(&mut self, policy: &Policy, claims: &Claims) {
        let Some(accepted) = &policy.advisories else {
            if !claims.advisories.is_empty() {
                let advisories = claims.advisories.join(", ");
                self.notes.push(format!("advisories apply and were not judged: {advisories}"));
            }
            return;
        };
        let is_new = |id: &&String| !accepted.iter().any(|known| known.eq_ignore_ascii_case(id));
        let new: Vec<_> = claims.advisories.iter().filter(is_new).cloned().collect();
        if !new.is_empty() {
            let summary = format!("the policy does not accept {}", new.join(", "));
            self.reasons.push(
                Reason::new(FailedCheck::Advisories, summary)
                    .expected(format_args!("at most {}", list(accepted)))
                    .found(list(&claims.advisories))
                    .accepted_by("advisories", list(accepted.iter().chain(&new))),
            );
        }
    }

    fn revocation(&mut self, policy: &Policy, checked: bool) {
        const GAP: &str = "revocation was not checked: the collateral has no revocation list";
        match (checked, policy.snp_require_crl == Some(true)) {
            (true, _) => {}
            (false, false) => self.notes.push(GAP.into()),
            (false, true) => self.reasons.push(
                Reason::new(FailedCheck::Revocation, GAP)
                    .fix("add AMD's list to the collateral as crl.der, or have it fetched"),
            ),
        }
    }

    fn service_tds(&mut self, policy: &Policy, tdx: &TdxClaims) {
        let accepted = &policy.service_tds;
        let new: Vec<_> = tdx.service_tds.iter().filter(|it| !accepted.contains(it)).collect();
        if !new.is_empty() {
            let found: Vec<_> = new.iter().map(hex::encode).collect();
            self.reasons.push(
                Reason::new(
                    FailedCheck::ServiceTd,
                    "a service TD is bound, and has access to this TD's state",
                )
                .expected(if accepted.is_empty() { "none".into() } else { any_of(accepted) })
                .found(format_args!("MRSERVICETD {}", found.join(", ")))
                .accepted_by("service_tds", list(accepted.iter().chain(new).map(hex::encode))),
            );
        }
    }

    fn vmpl(&mut self, policy: &Policy, snp: &SnpClaims) {
        if snp.vmpl <= policy.snp_vmpl {
            return;
        }
        let reason = Reason::new(
            FailedCheck::Vmpl,
            "less privileged code than expected asked for the report",
        )
        .expected(match policy.snp_vmpl {
            0 => "VMPL 0".into(),
            highest => format!("VMPL 0 to {highest}"),
        });
        self.reasons.push(match snp.vmpl {
            vmpl @ ..=3 => reason.found(format_args!("VMPL {vmpl}")).accepted_by("snp_vmpl", vmpl),
            _ => reason.found("a report that the host asked for, so the host chose its data"),
        });
    }

    fn patch_levels(&mut self, policy: &Policy, snp: &SnpClaims) {
        let minimum = &policy.snp_min_tcb;
        if minimum.is_empty() {
            return self.notes.push(format!(
                "the firmware was not judged, as AMD publishes no status; \
                 to refuse any older than this: snp_min_tcb = {}",
                snp.tcb
            ));
        }
        // A part that this generation lacks cannot be out of date.
        let level = |part| snp.tcb.parts().find(|(name, _)| *name == part).map(|(_, level)| level);
        let met: Vec<_> = (minimum.iter())
            .map(|&(part, least)| (part, level(part).map_or(least, |level| level.min(least))))
            .collect();
        if met != *minimum {
            self.reasons.push(
                Reason::new(FailedCheck::Tcb, "the platform's firmware is out of date")
                    .expected(format_args!("at least {}", inline_table(minimum.iter().copied())))
                    .found(snp.tcb)
                    .accepted_by("snp_min_tcb", inline_table(met.into_iter())),
            );
        }
    }
}

fn meaning(status: &str) -> &'static str {
    match status {
        "SWHardeningNeeded" => "needs software hardening",
        "ConfigurationNeeded" => "needs configuration",
        "ConfigurationAndSWHardeningNeeded" => "needs configuration and software hardening",
        "OutOfDateConfigurationNeeded" => "is out of date and needs configuration",
        "TDRelaunchAdvised" => "was out of date when this TD started",
        "TDRelaunchAdvisedConfigurationNeeded" => {
            "was out of date when this TD started, and needs configuration"
        }
        _ => "is out of date",
    }
}

fn unlisted(reason: Reason, key: &str, accepted: &[Vec<u8>], found: &[u8]) -> Reason {
    let widened = accepted.iter().map(Vec::as_slice).chain([found]).map(hex::encode);
    reason.expected(any_of(accepted)).found(hex::encode(found)).accepted_by(key, list(widened))
}

fn any_of(values: &[Vec<u8>]) -> String {
    values.iter().map(hex::encode).collect::<Vec<_>>().join(" or ")
}

/// A TOML list of strings.
fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    toml::Value::Array(items.into_iter().map(|item| item.as_ref().into()).collect()).to_string()
}
