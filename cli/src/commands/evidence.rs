//! What `verify` will be given: `attest` saves evidence, and `measure` says what to expect of it.

use std::path::Path;

use anyhow::Result;
use donjon_owner::packing::{self, Prediction};
use donjon_protocol::identity::Name;
use donjon_session::document::{Document, DocumentBody};
use serde_json::{Value, json};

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
    let (identity, prediction) = packing::measure(context, path)?;
    notice(terminal::summary(&identity, prediction.measurement.kind()));
    let mut report = json!({ "platform": identity.platform.to_string() });
    add_identity(&mut report, &identity);
    report_prediction(context, report, &prediction)
}

/// Only the measurement goes to standard output, so that a script can take it from there.
pub fn report_prediction(
    context: &Context,
    mut report: Value,
    prediction: &Prediction,
) -> Result<()> {
    let Prediction { measurement, mrtd } = prediction;
    report["measurement"] = measurement.to_string().into();
    report["evidence"] = measurement.kind().to_string().into();
    let mrtd = mrtd.map(|it| ("mrtd", hex::encode(it)));
    for (name, value) in mrtd.into_iter().chain(measurement.details()) {
        if !context.json {
            notice(format!("{name} {value}"));
        }
        report[name] = value.into();
    }
    context.report(report, measurement.to_string())
}
