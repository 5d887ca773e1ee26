//! Who reaches an enclave, and what they did: `connect`, `grant`, `grants`, `revoke` and `audit`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use donjon_admin::Opening;
use donjon_local_files::read_text;
use donjon_owner::{Owner, UsageError, access};
use donjon_protocol::audit::{Batch, Entry, Span};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::grant::{Grant, Permit};
use donjon_protocol::identity::Name;
use donjon_session::Error;
use donjon_session::document::{Document, DocumentBody};
use donjon_session::record::{AuditSeen, Token};
use serde_json::json;

use crate::context::Context;
use crate::options::TrustArgs;
use crate::output::{OutputFile, spare_private_key};
use crate::terminal::{self, notice};

pub fn connect(
    context: &Context,
    name: &Name,
    address: String,
    trust: TrustArgs,
    token: Option<PathBuf>,
) -> Result<()> {
    let token = token
        .map(|path| {
            Token::from_text(&read_text(&path)?).with_context(|| path.display().to_string())
        })
        .transpose()?;
    access::connect(context, name, address, &trust.options(), token)
}

/// A caller is given by a name, or by its public key, from which a name is then made.
fn caller(text: &str) -> Result<(Name, Option<PublicKey>)> {
    match text.parse::<PublicKey>() {
        Ok(key) => Ok((format!("key-{}", hex::encode(&key.0[..8])).parse()?, Some(key))),
        Err(_) => Ok((text.parse().map_err(|error| UsageError(format!("{error}")))?, None)),
    }
}

pub fn grant(
    context: &Owner,
    name: &Name,
    who: &str,
    permits: Vec<Permit>,
    out: &Path,
) -> Result<()> {
    let (caller, own_key) = caller(who)?;
    spare_private_key(out)?;
    let file =
        if own_key.is_none() { OutputFile::for_secret(out)? } else { OutputFile::open(out)? };
    access::grant(context, name, &caller, own_key, permits, |token, grant| {
        file.write_after(token.as_bytes(), grant)
    })?;

    notice(format!(
        "{caller} may now run `donjon connect {name} HOST:PORT --token {}`",
        out.display()
    ));
    Ok(())
}

pub fn revoke(context: &Context, name: &Name, who: &str) -> Result<()> {
    let caller = caller(who)?.0;
    // A revocation is urgent, so it waits for another command only if that has made it fail.
    let revoke = || match donjon_admin::cluster::revoke(&context.owner, name, &caller) {
        Err(error @ Error::Unreplicated(_)) => Ok(Err(error)),
        other => Ok(Ok(other?)),
    };
    Ok(context.repeating(name, revoke)??)
}

pub fn grants(context: &Context, name: &Name) -> Result<()> {
    let grants =
        context.repeating(name, || Ok(context.enclave(name)?.open(Opening::Never)?.grants()?))?;
    let allowed = |grant: &Grant| grant.permits.iter().map(Permit::to_string).collect::<Vec<_>>();
    let list = grants.iter().map(|it| json!({ "caller": it.caller.as_str(), "key": it.key.to_string(), "allow": allowed(it) }));
    let rows: Vec<_> =
        grants.iter().map(|grant| [grant.caller.to_string(), allowed(grant).join(" ")]).collect();
    context.report(list.collect(), terminal::table(&rows))
}

pub fn audit(context: &Context, name: &Name, out: Option<&Path>) -> Result<()> {
    let file = out.map(OutputFile::open).transpose()?;
    let (enclave, mut session) = context.open(name)?;
    let (batches, signed) = session.audit()?;
    let seen = donjon_local_files::load::<AuditSeen>(&enclave.audit_mark())?.map(|seen| seen.0);
    let span = match donjon_verifier::verify_audit(session.attested(), &batches, &signed, seen) {
        Ok(span) => span,
        Err(refusal) => bail!(Error::Evidence(refusal)),
    };
    match donjon_local_files::save(&enclave.audit_mark(), &AuditSeen(span.head)) {
        Err(error) if error.is_disk_full() => {
            notice(format!("{error}; so the next reading is compared with the one before this"));
        }
        saved => saved?,
    }
    enclave.remember(&mut session, false)?;

    let (json, text) = entries(&batches, &span);
    context.report(json, text)?;
    let (count, evidence) = (batches.len(), terminal::kind_of(session.attested()));
    notice(format!(
        "the chain of {count} batches is whole, and signed by the enclave ({evidence} evidence)"
    ));
    if let Some(unsealed) = &span.unsealed {
        notice(format!("the host does not store the last {} entries", unsealed.len()));
    }
    if let unread @ 1.. = span.follows.length.saturating_sub(seen.map_or(0, |seen| seen.length)) {
        notice(format!(
            "{unread} older batches made way for newer ones before they were read here; of \
             those, only each caller's newest entries are shown"
        ));
    }
    let document = Document {
        evidence: session.evidence().clone(),
        body: DocumentBody::Audit(batches, signed),
    };
    file.map_or(Ok(()), |file| file.write(document.to_json()))
}

/// Oldest first.
pub fn entries(batches: &[Batch], span: &Span) -> (serde_json::Value, String) {
    let (carried, newer): (Vec<_>, Vec<_>) = batches.iter().partition(|it| it.is_carried());
    let mut all: Vec<_> = carried.iter().flat_map(|batch| &batch.entries[1..]).collect();
    all.sort_by_key(|entry| entry.time);
    all.extend(newer.iter().flat_map(|it| &it.entries).chain(span.unsealed.iter().flatten()));
    let (mut list, mut rows) = (Vec::new(), Vec::new());
    for Entry { time, event, count } in all {
        let time = jiff::Timestamp::from_second(*time as i64).unwrap_or_default().to_string();
        let outcome = if event.allowed { "allowed" } else { "refused" };
        list.push(json!({
            "time": time, "caller": event.caller, "operation": event.operation,
            "target": event.target, "outcome": outcome, "count": count,
        }));
        rows.push([
            time,
            event.caller.clone(),
            outcome.into(),
            format!("{count}x"),
            event.operation.clone(),
            event.target.clone(),
        ]);
    }
    (list.into(), terminal::table(&rows))
}
