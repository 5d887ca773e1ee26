//! What is particular to a tls enclave: its ports, its metrics, and `verify https://…`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use donjon_client::document::SavedEvidence;
use donjon_client::record::{Packed, Place, Record};
use donjon_client::workload::CodeKind;
use donjon_client::{Error, Opening};
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Kind, Name, Platform};
use donjon_protocol::sites::{Command, Metrics, Reach};
use donjon_protocol::text::Escaped;
use donjon_verifier::Attested;
use serde_json::Value;

use crate::context::Context;
use crate::options::{Launch, Port, Remote, Trusting};
use crate::terminal::notice;

/// Ports are measured. Where the owner is the host too, those of a configuration are added.
pub fn before_deploy(context: &Context, name: &Name, code: &[PathBuf]) -> Result<()> {
    let record = Record::require(&context.home, name)?;
    let (Some(packed), [path]) = (&record.packed, code) else { return Ok(()) };
    let identity = &packed.identity;
    if identity.kind != Kind::Tls
        || identity.pin.is_some()
        || CodeKind::of(path)? != CodeKind::Sites
    {
        return Ok(());
    }
    let configuration = donjon_sites::read(path)?.configuration;
    let reach = configuration.reach();
    let is_here = matches!(record.place, Place::Local { .. });
    if is_here && reach.missing_from(&identity.limits).is_some() {
        // No connection is to be dropped, and no port opened, for a file that will be refused.
        let check = encode(&Command::Check(configuration));
        context.enclave(name)?.open(Opening::Never)?.image_command(check)?;
    }
    make_room(context, name, &reach, &path.to_string_lossy())
}

/// An enclave starts even if its sites cannot, so that they can be replaced. This says so.
pub fn after_start(context: &Context, name: &Name) -> Result<()> {
    let Some(Packed { identity, .. }) = Record::require(&context.home, name)?.packed else {
        return Ok(());
    };
    if identity.kind == Kind::Tls && identity.pin.is_none() {
        let mut session = context.enclave(name)?.open(Opening::Never)?;
        let trouble: Option<Fault> = decode(&session.image_command(encode(&Command::Trouble))?)?;
        if let Some(fault) = trouble {
            notice(format!(
                "`{name}` serves nothing, and keeps trying: {}",
                Escaped(&fault.message)
            ));
        }
    }
    Ok(())
}

/// `what` is the configuration that has this reach.
pub fn make_room(context: &Context, name: &Name, reach: &Reach, what: &str) -> Result<()> {
    let record = Record::require(&context.home, name)?;
    let Some(Packed { identity, .. }) = &record.packed else { return Ok(()) };
    let limits = &identity.limits;
    let Some(options) = reach.missing_from(limits) else { return Ok(()) };
    let need = format!("{what} needs ports or sockets that `{name}` lacks");
    match record.place {
        // The enclave refuses these, and says why.
        _ if identity.platform == Platform::Sgx && !reach.sockets.is_empty() => return Ok(()),
        Place::Local { .. } => {}
        Place::Served(_) => bail!("{need}; first run `donjon upgrade {name} {options}`"),
        Place::Connected(_) | Place::Unknown => bail!(
            "{need}; first run `donjon upgrade {name} {options} --out BUNDLE`, and have its host \
             launch that"
        ),
    }
    // One that is stopped, or has been rolled back, is not for this to start or unlock.
    context.enclave(name)?.open(Opening::Never)?;
    notice(format!("{need}, so it restarts with {options}"));
    let launch = Launch {
        allow_listen: reach.listen.union(&limits.listen).map(|it| Port(Some(*it))).collect(),
        allow_connect: reach.connect.union(&limits.connect).map(|it| Port(Some(*it))).collect(),
        allow_socket: reach.sockets.union(&limits.sockets).cloned().collect(),
        ..Launch::default()
    };
    let here = Remote { on: None, trust: Trusting { policy: None, trust_simulated: None } };
    super::lifecycle::upgrade(context, name, &launch, &here)
}

/// In Prometheus's text format.
pub fn metrics(context: &Context, name: &Name) -> Result<()> {
    let mut session = context.enclave(name)?.open(Opening::Never)?;
    let kind = session.attested().identity.kind;
    ensure!(kind == Kind::Tls, "`{name}` is a {kind} enclave, and only a tls enclave has metrics");
    let metrics: Metrics = decode(&session.image_command(encode(&Command::Metrics))?)?;
    let lines = metrics.iter().map(|(metric, value)| {
        let kind = if metric.ends_with("_total") { "counter" } else { "gauge" };
        let metric = format!("donjon_tls_{}", Escaped(metric));
        format!("# TYPE {metric} {kind}\n{metric}{{enclave=\"{name}\"}} {value}")
    });
    let text = lines.collect::<Vec<_>>().join("\n");
    context.report(metrics.into_iter().collect(), text)
}

/// The report on a site, and its notes.
pub fn verify(
    url: &str,
    judge: impl FnOnce(&SavedEvidence) -> Result<Attested>,
) -> Result<(Value, Vec<String>)> {
    let visit = donjon_sites::visit(url)?;
    let attested = judge(&visit.evidence)?;
    let kind = attested.identity.kind;
    if kind != Kind::Tls {
        bail!(Error::Untrusted(format!(
            "the proof comes from a {kind} enclave, whose owner's code could claim any key"
        )));
    }
    let (mut report, mut notes) = super::verify::describe(&attested);
    let generated = visit.keys.iter().all(|key| key.generated_inside);
    report["document"] = "site".into();
    report["site_key"] = Digest::of(&visit.key.public).to_string().into();
    report["keys_generated_inside"] = generated.into();
    report["certificate_trusted"] = visit.certificate_problem.is_none().into();
    if !generated {
        notes.push("a key of this site was imported, so a copy may be outside the enclave".into());
    }
    notes.extend(visit.certificate_problem.map(|problem| {
        format!(
            "this machine does not trust the certificate, so this may be anyone's site: {problem}"
        )
    }));
    Ok((report, notes))
}
