//! Judges evidence by the policy, with the collateral and at the time that were asked for.

use anyhow::{Context as _, Result};
use donjon_collateral::Fetcher;
use donjon_host::launcher::HostKey;
use donjon_owner::place;
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::evidence::Evidence;
use donjon_session::document::SavedEvidence;
use donjon_session::record::Record;
use donjon_session::{Error, judge_quote};
use donjon_verifier::{
    Attested, Collateral, Expectation, FailedCheck, Policy, Quote, Refusal, verify_enclave,
};
use jiff::Timestamp;

use super::Verify;
use crate::context::Context;

const NO_LIST: &str = "the evidence came without AMD's revocation list, and no valid one was fetched \
    (give --collateral, or put `snp_require_crl = false` in the policy to go without the list)";

pub fn attested(
    context: &Context,
    verify: &Verify,
    saved: &SavedEvidence,
    policy: Policy,
) -> Result<Attested> {
    let own_host = context.home.host_key().exists().then(|| HostKey::load_or_make(&context.home));
    let own_host = own_host.transpose()?.map(|it| it.public());
    let hosts = [verify.trust_simulated, own_host, host_of_system_store(context, saved)];
    let simulated_hosts = hosts.into_iter().flatten().collect();
    let expected = &Expectation { policy, simulated_hosts, ..Default::default() };
    let judge = |collateral: Option<&Collateral>, at| {
        verify_enclave(&saved.attestation, &saved.binding, collateral, expected, at)
    };
    let quote = if let Evidence::Quote(quote) = &saved.attestation.evidence {
        Quote::parse(quote).ok()
    } else {
        None
    };
    let Some(quote) = quote else { return Ok(judge(None, Timestamp::now()).map_err(Error::from)?) };
    let attached = saved.collateral.as_ref().map(|bytes| Collateral::from_bytes(bytes)).transpose();
    let attached = attached.map_err(|error| Error::Untrusted(error.to_string()))?;
    // Collateral that has expired is fetched again, unless `--at` asks about the past.
    let attached = attached
        .filter(|it| verify.at.is_some() || it.expires().is_ok_and(|end| end > Timestamp::now()));
    with_collateral(context, verify, &quote, &expected.policy, attached, |collateral, at| {
        judge(Some(collateral), at)
    })
}

/// The host key of a store that this user has installed. It is trusted for that store only.
fn host_of_system_store(context: &Context, saved: &SavedEvidence) -> Option<PublicKey> {
    let name = saved.attestation.identity.name.as_ref()?;
    let record = Record::load(&context.home, name).ok()??;
    record.trust.simulated_host.filter(|_| record.place == place::of_system_store(name))
}

/// Tries the collateral that `--collateral` names, or else that which is `attached`, if the policy
/// takes it, or else the vendor's.
pub fn with_collateral<T>(
    context: &Context,
    verify: &Verify,
    quote: &Quote,
    policy: &Policy,
    attached: Option<Collateral>,
    judge: impl Fn(&Collateral, Timestamp) -> Result<T, Refusal>,
) -> Result<T> {
    let named =
        verify.collateral.as_ref().map(|path| donjon_collateral::read(path, quote)).transpose();
    let lacks_list = attached.as_ref().is_some_and(|it| !policy.takes_attached(it));
    match named.map_err(Error::from)?.or(attached.filter(|_| !lacks_list)) {
        Some(collateral) => {
            Ok(judge(&collateral, verify.at.unwrap_or_else(Timestamp::now)).map_err(Error::from)?)
        }
        None => {
            let fetcher = Fetcher::from_env(context.home.cache("collateral"), policy.tcb_update());
            match judge_quote(quote, &fetcher, verify.at, judge) {
                Err(error) if lacks_list && is_for_want_of_collateral(&error) => {
                    Err(error).context(NO_LIST)
                }
                verdict => Ok(verdict?.0),
            }
        }
    }
}

/// The vendor did not answer, or its collateral is not valid at the time of `--at`.
fn is_for_want_of_collateral(error: &Error) -> bool {
    match error {
        Error::Evidence(refusal) => {
            refusal.reasons().iter().any(|it| it.check() == FailedCheck::Validity)
        }
        other => matches!(other, Error::Collateral(_)),
    }
}
