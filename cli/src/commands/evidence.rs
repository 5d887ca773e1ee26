//! What `verify` will be given: `attest` saves evidence, and `measure` says what to expect of it.

use std::path::Path;

use anyhow::Result;
use donjon_owner::packing;
use donjon_protocol::identity::Name;
use donjon_session::document::{Document, DocumentBody};
use serde_json::json;

use crate::context::Context;
use crate::output::OutputFile;
use crate::report::add_identity;
use crate::terminal::{self, notice};

pub fn attest(context: &Context, name: &Name, out: &Path) -> Result<()> {
    let file = OutputFile::open(out)?;
    let (session, _) = context.repeating(name, || Ok(context.enclave(name)?.attest()?))?;
    file.write(
        Document { evidence: session.evidence().clone(), body: DocumentBody::Evidence }.to_json(),
    )?;
    context.announce(name, "is attested", &session)
}

pub fn measure(context: &Context, path: &Path) -> Result<()> {
    let (identity, measurement) = packing::measure(context, path)?;
    let (measurement, evidence) = (measurement.to_string(), &measurement.kind().to_string());
    notice(terminal::summary(&identity, evidence));
    let mut report = json!({ "measurement": measurement, "platform": identity.platform.to_string(), "evidence": evidence });
    add_identity(&mut report, &identity);
    context.report(report, measurement)
}
