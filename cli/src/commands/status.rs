//! `donjon status`: how one enclave is doing.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use donjon_admin::Opening;
use donjon_protocol::control::Phase;
use donjon_protocol::deploy::{Release, Report};
use donjon_protocol::encoding::Stored;
use donjon_protocol::hosting::EnclaveStatus;
use donjon_protocol::identity::{Limits, Name};
use donjon_protocol::text::Size;
use donjon_session::Session;
use donjon_session::record::{Place, Record};
use minicbor::{Decode, Encode};
use serde_json::json;

use super::machine;
use crate::context::Context;
use crate::{place, terminal};

/// The state and the use of the host are the host's word. The rest is the enclave's.
pub struct Health {
    pub standing: EnclaveStatus,
    pub report: Report,
    pub limits: Option<Limits>,
    pub storage_failure: Option<String>,
    /// Unless it is stopped or locked.
    pub session: Option<Session>,
}

/// The release that this machine last saw in an enclave. Its host must not know it.
#[derive(Encode, Decode)]
struct SeenRelease(#[n(0)] Option<Release>);

impl Stored for SeenRelease {
    const FORMAT: &'static str = "seen release";
}

fn seen_path(context: &Context, name: &Name) -> PathBuf {
    context.home.enclave(name).join("release")
}

pub fn seen_release(context: &Context, name: &Name) -> Option<Release> {
    donjon_local_files::load::<SeenRelease>(&seen_path(context, name)).ok()??.0
}

pub fn note_release(context: &Context, name: &Name, report: &Report) {
    if seen_release(context, name) != report.release {
        // It is only for display.
        let _ = donjon_local_files::save(
            &seen_path(context, name),
            &SeenRelease(report.release.clone()),
        );
    }
}

pub fn standing(context: &Context, name: &Name) -> Result<EnclaveStatus> {
    let record = Record::require(&context.home, name)?;
    Ok(match (place::standing_here(context, name), &record.place) {
        (Some(standing), _) => standing,
        (None, Place::Local { .. } | Place::Unknown) => EnclaveStatus::STOPPED,
        (None, _) if record.packed.is_some() => machine::inspect(context, name, &record)?,
        // Its host tells only the owner, but a session shows it.
        (None, _) => EnclaveStatus { phase: Phase::Running, ..EnclaveStatus::STOPPED },
    })
}

pub fn health(context: &Context, name: &Name) -> Result<Health> {
    let (standing, record) = (standing(context, name)?, Record::require(&context.home, name)?);
    let report = Report { release: seen_release(context, name), ..Report::default() };
    let limits = record.packed.as_ref().map(|it| it.identity.limits.clone());
    let mut health = Health { standing, report, limits, storage_failure: None, session: None };
    if matches!(
        health.standing.phase,
        Phase::Starting | Phase::Running | Phase::Restarting | Phase::CrashLoop
    ) {
        let mut enclave = context.enclave_with(name, record)?;
        let mut session = enclave.open(Opening::Never)?;
        health.storage_failure = enclave.storage_failure(&mut session)?.map(|fault| fault.message);
        health.report = session.status()?;
        note_release(context, name, &health.report);
        (health.limits, health.session) =
            (Some(session.attested().identity.limits.clone()), Some(session));
    }
    Ok(health)
}

pub fn status(context: &Context, name: &Name) -> Result<()> {
    let Health { standing, report, limits, storage_failure, session } = health(context, name)?;
    let Report { release, uptime, restarts, last_exit, variables, files, previous, .. } = &report;
    let (state, usage) = (standing.phase.name(), standing.usage);
    let ports =
        Vec::from_iter(limits.iter().flat_map(Limits::listen_rules).map(|it| it.to_string()));
    let json = json!({
        "name": name.as_str(),
        "state": state,
        "release": release.as_ref().map(|it| &it.name),
        "version": release.as_ref().map(|it| &it.version),
        "uptime": uptime.map(|it| it.as_secs()),
        "restarts": restarts,
        "last_exit": last_exit.as_ref().map(|it| json!({ "time": terminal::time(it.time), "cause": it.cause })),
        "memory": usage.map(|it| it.memory),
        "memory_limit": limits.as_ref().map(|it| it.memory),
        "cpu": usage.map(|it| it.cpu.as_secs_f64()),
        "disk": usage.map(|it| it.disk),
        "ports": ports,
        "variables": variables,
        "files": files,
        "previous_version": previous.as_ref().and_then(|it| Some(&it.release.as_ref()?.version)),
        "storage_failure": storage_failure,
    });

    let seconds = |time: Duration| {
        humantime::format_duration(Duration::from_secs(time.as_secs())).to_string()
    };
    let list = |words: Vec<&str>| Some(words.join(" ")).filter(|it| !it.is_empty());
    let rows = [
        ("release", release.as_ref().map(|it| format!("{} {}", it.name, it.version))),
        ("deploy", report.stage.map(|_| "under way".into())),
        ("uptime", uptime.map(seconds)),
        ("restarts", session.is_some_and(|it| it.takes_operations()).then(|| restarts.to_string())),
        (
            "last exit",
            last_exit.as_ref().map(|it| format!("{}, {}", terminal::time(it.time), it.cause)),
        ),
        (
            "memory",
            usage
                .zip(limits)
                .map(|(it, limits)| format!("{} of {}", megabytes(it.memory), Size(limits.memory))),
        ),
        ("cpu", usage.map(|it| format!("{:.1}s", it.cpu.as_secs_f64()))),
        ("disk", usage.map(|it| megabytes(it.disk))),
        ("ports", list(ports.iter().map(String::as_str).collect())),
        ("variables", list(variables.iter().map(String::as_str).collect())),
        ("files", list(top_names(files))),
        (
            "previous",
            previous.as_ref().map(|it| {
                let release = it
                    .release
                    .as_ref()
                    .map_or("a release".into(), |it| format!("{} {}", it.name, it.version));
                let data = if it.snapshot.is_some() { ", with its data" } else { "" };
                format!("{release}, until {}{data}", terminal::time(it.replaced))
            }),
        ),
        (
            "set aside",
            report.has_set_aside.then(|| format!("/data/{}", donjon_protocol::workload::SET_ASIDE)),
        ),
    ];
    let rows =
        Vec::from_iter(rows.into_iter().flat_map(|(label, value)| Some([label.into(), value?])));
    let trouble = storage_failure
        .map(|why| format!(", but cannot store every change: {}", terminal::harmless(&why)));
    let text =
        format!("{name} is {state}{}\n{}", trouble.unwrap_or_default(), terminal::table(&rows));
    context.report(json, text.trim_end())
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1}M", bytes as f64 / f64::from(1 << 20))
}

/// A folder is named once, and not by each file in it.
fn top_names(files: &std::collections::BTreeSet<String>) -> Vec<&str> {
    let mut names = Vec::from_iter(files.iter().flat_map(|it| it.split_inclusive('/').next()));
    names.dedup();
    names
}
