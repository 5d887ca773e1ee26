//! Evidence: `attest`, `measure` and `verify`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail};
use donjon_client::document::{Body, Document, SavedEvidence};
use donjon_client::workload::name_of;
use donjon_client::{Error, json as values, judge_quote};
use donjon_home::At;
use donjon_host::bundle::{self, Trees};
use donjon_host::launcher::HostKey;
use donjon_protocol::crypto::{Digest, Hasher};
use donjon_protocol::evidence::Evidence;
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::receipt::{
    Action, Subject, call_digest, command_line_digest, fetched_digest, result_digest,
};
use donjon_protocol::text::Escaped;
use donjon_protocol::workload::Contents;
use donjon_verifier::{
    Attested, Claims, Collateral, Expectation, Policy, Proof, Quote, Refusal, VerifiedReceipt,
    verify_audit, verify_enclave, verify_origin,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::arguments::{Claimed, Verify};
use crate::context::{Context, Output, read};
use crate::options::read_policy;
use crate::terminal::{self, notice};
use crate::{Usage, packing};

const MAX_DOCUMENT: u64 = 256 << 20;

pub fn attest(context: &Context, name: &Name, out: &Path) -> Result<()> {
    let file = Output::open(out)?;
    let (session, _) = context.enclave(name)?.attest()?;
    file.write(&Document { evidence: session.evidence().clone(), body: Body::Evidence }.to_json())?;
    super::lifecycle::announce(context, name, "is attested", &session)
}

/// Computed from the bundle's bytes. Nothing that the bundle says of its own hashes is believed.
pub fn measure(context: &Context, path: &Path) -> Result<()> {
    let read = bundle::read(&Trees::new(&context.home), File::open(path).at("read", path)?);
    let (label, tree) = read.with_context(|| path.display().to_string())?;
    let (identity, hardware) =
        (Identity { tree: tree.digest, ..label.identity }, label.signed.is_some());
    let (_, measurement) = packing::measure(context, identity.clone(), &tree, hardware)?;
    let (measurement, evidence) = (hex::encode(measurement), terminal::evidence_kind(hardware));
    notice(terminal::summary(&identity, evidence));
    let mut report = json!({ "measurement": measurement, "platform": identity.platform.to_string(), "evidence": evidence });
    add_identity(&mut report, &identity);
    context.report(report, measurement)
}

fn add_identity(report: &mut Value, identity: &Identity) {
    report["owner"] = identity.owner.to_string().into();
    report["name"] = identity.name.as_ref().map(Name::as_str).into();
    report["kind"] = identity.kind.to_string().into();
    report["runtime"] = identity.runtime.clone().into();
    report["pinned"] = identity.pin.is_some().into();
    if let Some(pin) = &identity.pin {
        report["pinned_code"] = pin.code.to_string().into();
        report["pinned_functions"] = pin.functions.clone().into();
    }
}

fn describe_claims(claims: &Claims) -> Value {
    let mut report = json!({
        "platform": claims.platform.to_string(), "measurement": hex::encode(&claims.measurement),
        "report_data": hex::encode(claims.report_data), "debug": claims.debug,
        "tcb_status": claims.tcb_status, "advisories": claims.advisories,
        "machine": claims.machine.as_ref().map(hex::encode),
    });
    if let Some(tdx) = &claims.tdx {
        report["rtmr"] = tdx.rtmr.iter().map(hex::encode).collect();
    }
    if let Some(snp) = &claims.snp {
        report["patch_levels"] = snp.tcb.to_string().into();
    }
    report
}

/// The report, and its notes.
pub fn describe(attested: &Attested) -> (Value, Vec<String>) {
    let mut report = match &attested.proof {
        Proof::Hardware(verdict) => describe_claims(verdict.claims()),
        Proof::Simulated { host } => json!({
            "platform": "simulated", "measurement": hex::encode(&attested.measurement),
            "report_data": hex::encode(attested.report_data), "debug": false, "tcb_status": null,
            "host": host.to_string(), "launched_on": attested.identity.platform.to_string(),
        }),
    };
    report["evidence"] = terminal::kind_of(attested).into();
    add_identity(&mut report, &attested.identity);
    (report, attested.notes.clone())
}

pub fn verify(context: &Context, verify: &Verify) -> Result<()> {
    let judged = judge(context, verify);
    if let Some(error) =
        judged.as_ref().err().and_then(|it| it.downcast_ref::<Error>()).filter(|it| it.is_refusal())
    {
        let claims =
            if let Error::Evidence(refusal) = error { refusal.claims().cloned() } else { None };
        let claims = claims.or_else(|| {
            Some(
                Quote::parse(&read(&verify.document, 1 << 20).ok()?)
                    .ok()?
                    .unverified_claims()
                    .clone(),
            )
        });
        let mut report = claims.as_ref().map_or(json!({}), describe_claims);
        (report["verdict"], report["reason"]) = ("refused".into(), error.to_string().into());
        context.report(report, "")?;
    }
    let (mut report, notes, appendix) = judged?;
    report["verdict"] = "accepted".into();
    let fields = report
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !["entries", "public_key"].contains(&name.as_str()));
    let rows = fields.filter_map(|(name, value)| Some([name.replace('_', " "), plainly(value)?]));
    let text = terminal::table(&rows.collect::<Vec<_>>()) + &appendix;
    report["notes"] = notes.clone().into();
    context.report(report, text)?;
    notes.iter().filter(|_| !context.json).for_each(notice);
    Ok(())
}

fn plainly(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Bool(truth) => Some(if *truth { "yes" } else { "no" }.into()),
        Value::Array(items) => items.iter().flat_map(plainly).reduce(|all, next| all + " " + &next),
        other => Some(other.to_string()),
    }
}

/// The report, its notes, and text to print after it.
fn judge(context: &Context, verify: &Verify) -> Result<(Value, Vec<String>, String)> {
    let policy = verify
        .policy
        .as_deref()
        .map(read_policy)
        .transpose()?
        .map(|(_, it)| it)
        .unwrap_or_default();
    let is_url = |it: &&str| it.contains("://");
    if let Some(url) = verify.document.to_str().filter(is_url) {
        if verify.claimed.names_anything() {
            bail!(Usage("a site cannot be held against code, input or output".into()));
        }
        let (report, notes) = super::site::verify(url, |it| attested(context, verify, it, policy))?;
        return Ok((report, notes, String::new()));
    }
    let (path, bytes) = (verify.document.display(), read(&verify.document, MAX_DOCUMENT)?);
    let document = Document::from_json(&bytes).with_context(|| path.to_string())?;
    if !matches!(document, Some(Document { body: Body::Receipt(_), .. }))
        && verify.claimed.names_anything()
    {
        bail!(Usage(format!(
            "{path} is not a receipt, so it cannot be held against code, input or output"
        )));
    }
    let Some(document) = document else {
        // What is not a well-formed quote is as little to be believed as one that is forged.
        let quote = Quote::parse(&bytes).map_err(|error| {
            Error::Untrusted(format!("{path} is not a receipt, saved evidence or a quote: {error}"))
        })?;
        let attached = donjon_collateral::attached(&quote).map_err(Error::from)?;
        let verdict = with_collateral(context, verify, &quote, attached, |it, at| {
            donjon_verifier::verify(&quote, it, &policy, at)
        })?;
        let mut report = describe_claims(verdict.claims());
        report["evidence"] =
            if verdict.is_under_test_root() { "test-root" } else { "hardware" }.into();
        return Ok((report, verdict.notes().into(), String::new()));
    };

    let attested = attested(context, verify, &document.evidence, policy)?;
    let ((mut report, mut notes), mut appendix) = (describe(&attested), String::new());
    report["document"] = document.kind().into();
    match &document.body {
        Body::Evidence => {}
        Body::Statement(data) => report["statement"] = hex::encode(data).into(),
        Body::Key(origin) => {
            let origin = verify_origin(&attested, origin).map_err(Error::from)?;
            let pem = donjon_keyfiles::pem("PUBLIC KEY", &origin.spki);
            appendix = format!("\n\n{}", pem.trim_end());
            (report["label"], report["public_key"]) = (origin.label.into(), pem.into());
            report["type"] = origin.key_type.to_string().into();
            report["fingerprint"] = Digest::of(&origin.spki).to_string().into();
            report["origin"] = "generated".into();
            if attested.identity.pin.is_none() {
                notes.push("the enclave's owner can open its sealed state, so this is no proof against the owner".into());
            }
        }
        Body::Audit(batches, span) => {
            verify_audit(&attested, batches, span, None).map_err(Error::from)?;
            let (entries, text) = super::access::entries(batches);
            (report["entries"], appendix) = (entries, format!("\n\n{text}"));
        }
        Body::Receipt(receipt) => {
            let modules = &receipt.modules;
            let receipt = VerifiedReceipt::new(&attested, receipt).map_err(Error::from)?;
            let subjects = verify.claimed.digests(receipt.claim.action, modules.keys())?;
            if !modules.is_empty() {
                let listed = Contents { code: modules.clone(), ..Contents::default() };
                receipt.check(Subject::Code, &listed.code_digest()).map_err(Error::from)?;
                report["modules"] =
                    modules.iter().map(|(name, it)| format!("{it} {}", Escaped(name))).collect();
            }
            subjects
                .iter()
                .try_for_each(|(subject, digest)| receipt.check(*subject, digest))
                .map_err(Error::from)?;
            let (checked, unchecked): (Vec<&Subject>, Vec<_>) = receipt
                .claim
                .commitments
                .keys()
                .partition(|it| subjects.iter().any(|(subject, _)| subject == *it));
            report["action"] =
                if receipt.claim.action == Action::Call { "call" } else { "run" }.into();
            if let Action::Run(status) = receipt.claim.action {
                report["status"] = status.into();
            }
            report["stateful"] = receipt.claim.stateful.into();
            report["matches"] = checked.iter().map(|subject| subject.name()).collect();
            report["not_compared"] = unchecked.iter().map(|subject| subject.name()).collect();
            if attested.identity.pin.is_none() {
                notes.push("the enclave is not pinned, so its owner's own code could have made this receipt".into());
            }
        }
    }
    Ok((report, notes, appendix))
}

fn attested(
    context: &Context,
    verify: &Verify,
    saved: &SavedEvidence,
    policy: Policy,
) -> Result<Attested> {
    let own_host = context.home.host_key().exists().then(|| HostKey::load_or_make(&context.home));
    let own_host = own_host.transpose()?.map(|it| it.public());
    let simulated_hosts = verify.trust_simulated.into_iter().chain(own_host).collect();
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
    // Collateral that has expired since is replaced, unless the past is what is asked about.
    let attached = attached
        .filter(|it| verify.at.is_some() || it.expires().is_ok_and(|end| end > Timestamp::now()));
    with_collateral(context, verify, &quote, attached, |collateral, at| judge(Some(collateral), at))
}

fn with_collateral<T>(
    context: &Context,
    verify: &Verify,
    quote: &Quote,
    attached: Option<Collateral>,
    judge: impl Fn(&Collateral, Timestamp) -> Result<T, Refusal>,
) -> Result<T> {
    let named =
        verify.collateral.as_ref().map(|path| donjon_collateral::read(path, quote)).transpose();
    match named.map_err(Error::from)?.or(attached) {
        Some(collateral) => {
            Ok(judge(&collateral, verify.at.unwrap_or_else(Timestamp::now)).map_err(Error::from)?)
        }
        None => Ok(judge_quote(quote, &context.home.cache("collateral"), verify.at, judge)?.0),
    }
}

impl Claimed {
    fn names_anything(&self) -> bool {
        let files = [&self.input, &self.output, &self.errors].iter().any(|file| file.is_some());
        files
            || self.function.is_some()
            || !self.code.is_empty()
            || !self.arg.is_empty()
            || !self.fetched.is_empty()
            || !self.give.is_empty()
    }

    fn digests<'a>(
        &self,
        action: Action,
        modules: impl Iterator<Item = &'a String>,
    ) -> Result<Vec<(Subject, Digest)>> {
        let mut workload = self.give.with_code(&self.code, 16 << 30)?;
        workload.add_supplied(modules)?;
        let (contents, mut digests) = (workload.contents()?, Vec::new());
        if !self.fetched.is_empty() {
            let files = self.fetched.iter().map(|path| Ok((name_of(path), hash(path)?)));
            digests.push((Subject::Fetched, fetched_digest(&files.collect::<Result<_>>()?)));
        }
        digests.extend((!self.code.is_empty()).then(|| (Subject::Code, contents.code_digest())));
        digests.extend((!self.give.is_empty()).then(|| (Subject::Given, contents.given_digest())));
        match (&self.function, action) {
            (Some(function), _) => {
                digests.push((
                    Subject::Arguments,
                    call_digest(function, &super::work::parse_arguments(&self.arg)?),
                ));
            }
            _ if self.arg.is_empty() => {}
            (None, Action::Call) => {
                bail!(Usage("a call's arguments are compared together with its --function".into()))
            }
            (None, Action::Run(_)) => {
                digests.push((Subject::Arguments, command_line_digest(&self.arg)))
            }
        }
        for (subject, path) in [
            (Subject::Input, &self.input),
            (Subject::Output, &self.output),
            (Subject::Errors, &self.errors),
        ] {
            let Some(path) = path else { continue };
            digests.push(match (subject, action) {
                (Subject::Output, Action::Call) => {
                    let result = values::parse(&String::from_utf8(read(path, MAX_DOCUMENT)?)?);
                    (
                        subject,
                        result_digest(
                            &result.map_err(|error| {
                                anyhow!("{} is not JSON: {error}", path.display())
                            })?,
                        ),
                    )
                }
                _ => (subject, hash(path)?),
            });
        }
        Ok(digests)
    }
}

fn hash(path: &Path) -> Result<Digest> {
    let (mut file, mut hasher, mut buffer) =
        (File::open(path).at("read", path)?, Hasher::default(), vec![0; 64 << 10]);
    while let length @ 1.. = file.read(&mut buffer).at("read", path)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hasher.finish())
}
