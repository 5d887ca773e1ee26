//! What `verify` will be given: `attest` saves evidence, and `measure` says what to expect of it.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result};
use donjon_host::bundle::{self, Trees};
use donjon_local_files::At;
use donjon_protocol::identity::{Identity, Name};
use donjon_session::document::{Body, Document};
use serde_json::json;

use crate::context::Context;
use crate::output::Output;
use crate::packing;
use crate::report::add_identity;
use crate::terminal::{self, notice};

pub fn attest(context: &Context, name: &Name, out: &Path) -> Result<()> {
    let file = Output::open(out)?;
    let (session, _) = context.repeating(name, || Ok(context.enclave(name)?.attest()?))?;
    file.write(Document { evidence: session.evidence().clone(), body: Body::Evidence }.to_json())?;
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
