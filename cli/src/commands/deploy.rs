//! `donjon deploy`, `rollback` and `restart`.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::workload::{CodeKind, Workload};
use donjon_admin::{Accepted, Enclave, Opening, local_token};
use donjon_protocol::deploy::{Check, Plan, Stage};
use donjon_protocol::encoding::Stored;
use donjon_protocol::fault::Fault;
use donjon_protocol::identity::{Identity, Kind, Name};
use donjon_protocol::sites::{CONFIGURATION_FILE, Configuration};
use donjon_session::Session;
use donjon_session::record::Place;

use super::{logs, site, status};
use crate::context::Context;
use crate::options::Give;
use crate::terminal::{self, notice};
use crate::{Usage, cluster, loading, packing};

/// What a deploy brings besides code.
#[derive(clap::Args, Default)]
pub struct Changes {
    #[command(flatten)]
    give: Give,
    /// Remove this variable, or this file or folder that --file gave
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,
    /// A shell command to run in the new release before it boots, such as a migration
    #[arg(long, value_name = "COMMAND")]
    before: Option<String>,
    /// Succeed only if the release answers this, which is asked of it inside the enclave
    #[arg(long, value_name = "URL", value_parser = check)]
    check: Option<Check>,
}

impl Changes {
    fn plan(&self, workload: &Workload) -> Result<Plan> {
        if let Some(name) = self.unset.iter().find(|it| workload.variables.contains_key(*it)) {
            bail!(Usage(format!("{name} is both set and unset; leave one of them out")));
        }
        let (before, check) = (self.before.clone(), self.check.clone());
        Ok(Plan { unset: self.unset.iter().cloned().collect(), before, check })
    }
}

fn check(text: &str) -> std::result::Result<Check, &'static str> {
    const ADVICE: &str = "write a whole URL, such as http://localhost:4000/health";
    let url: http::Uri = text.parse().map_err(|_| ADVICE)?;
    let is_tls = match url.scheme_str().map(str::to_lowercase).as_deref() {
        Some("http") => false,
        Some("https") => true,
        _ => return Err(ADVICE),
    };
    let (host, authority) = url.host().zip(url.authority()).ok_or(ADVICE)?;
    let port = match url.port_u16() {
        _ if authority.as_str().contains('@') => return Err("it can hold no user or password"),
        None if authority.as_str() != host => return Err("its port is not from 1 to 65535"),
        port => port.unwrap_or(if is_tls { 443 } else { 80 }),
    };
    let path = [Some(url.path()), url.query()].into_iter().flatten().collect::<Vec<_>>().join("?");
    Ok(Check { is_tls, host: host.into(), port, path })
}

pub fn deploy(context: &Context, name: &Name, changes: &Changes, code: &[PathBuf]) -> Result<()> {
    let on_trial = cluster::changing(context, name, |context, name| {
        let sent = send_changes(context, name, changes, code)?;
        match sent.accepted.is_restarting && sent.session.attested().identity.kind.runs_code() {
            true => Ok(Some(sent)),
            false => sent.conclude(context).map(|()| None),
        }
    })?;
    // The turn is over, so that `stop` or another deploy can end a trial that hangs.
    on_trial.map_or(Ok(()), |sent| sent.conclude(context))
}

/// A deployment that the enclave has sealed.
struct Sent {
    enclave: Enclave,
    session: Session,
    workload: Workload,
    accepted: Accepted,
}

impl Sent {
    fn conclude(self, context: &Context) -> Result<()> {
        let Self { mut enclave, session, workload, accepted } = self;
        let mut session = await_outcome(context, &mut enclave, session, &workload, accepted)?;
        notice(format!("deployed to {}", enclave.name));
        if !accepted.is_restarting {
            return Ok(());
        }
        let report = session.report()?;
        if report.has_set_aside
            && report.verdict.is_some_and(|it| it.deployment == accepted.deployment)
        {
            notice(
                "the deploy that this one has ended had dealt with the outside, so its changes to \
                 the data stay; the data from before it is in /data/.donjon-set-aside",
            );
        }
        after_restart(context, &enclave.name, &mut session)
    }
}

fn send_changes(
    context: &Context,
    name: &Name,
    changes: &Changes,
    code: &[PathBuf],
) -> Result<Sent> {
    let mut enclave = context.enclave(name)?;
    let mut session = enclave.open(Opening::Never)?;
    let workload = read(context, &session.attested().identity, &changes.give, code)?;
    if let ([path], Some(compiled)) = (code, workload.code_file(CONFIGURATION_FILE))
        && CodeKind::of(path)? == CodeKind::Sites
    {
        let configuration = Configuration::from_stored(compiled)?;
        session = site::prepare_for(context, &mut enclave, session, configuration, path)?;
    }
    if workload.release.is_some() && session.attested().identity.pin.is_none() {
        // It would drop them.
        session.require_operations("variables that carry over")?;
    }
    let accepted = upload(&mut enclave, &mut session, &workload, &changes.plan(&workload)?)?;
    Ok(Sent { enclave, session, workload, accepted })
}

/// The one deployment of an enclave that was started with `--pin`.
pub fn pinned(
    context: &Context,
    enclave: &mut Enclave,
    mut session: Session,
    code: &Path,
) -> Result<Session> {
    let workload = read(context, &session.attested().identity, &Give::default(), &[code.into()])?;
    let accepted = upload(enclave, &mut session, &workload, &Plan::default())?;
    await_outcome(context, enclave, session, &workload, accepted)
}

/// For a core that runs alone. Gives the deployment, which its next boot tries.
pub fn stage(
    context: &Context,
    enclave: &mut Enclave,
    mut session: Session,
    changes: &Changes,
    code: &[PathBuf],
) -> Result<u64> {
    let workload = read(context, &session.attested().identity, &changes.give, code)?;
    let accepted = upload(enclave, &mut session, &workload, &changes.plan(&workload)?)?;
    enclave.confirm(&mut session, false)?;
    Ok(accepted.deployment)
}

/// For a release on a new runtime, where the one before it is not expected to boot.
pub fn await_trial(context: &Context, enclave: &mut Enclave, deployment: u64) -> Result<()> {
    let mut session = watch(enclave, |enclave, at_stage| {
        let verdict = enclave.await_report(at_stage)?.1.verdict;
        match verdict.filter(|it| it.deployment == deployment).and_then(|it| it.failure) {
            Some((cause, data)) => {
                Err(Fault::interrupted(format!("the release did not boot: {cause}; {data}")).into())
            }
            None => enclave.await_verdict(deployment, at_stage),
        }
    })?;
    status::note_release(context, &enclave.name, &session.report()?);
    Ok(())
}

fn read(context: &Context, identity: &Identity, give: &Give, code: &[PathBuf]) -> Result<Workload> {
    for path in code {
        loading::check_kind(path, identity.kind)?;
        ensure!(
            CodeKind::of(path)? != CodeKind::Escript,
            "{} is an escript, which is for `donjon run`; deploy a module or a release",
            path.display()
        );
    }
    let workload = give.with_code(code, identity.limits.memory)?;
    packing::check_release(context, identity, &workload, code)?;
    Ok(workload)
}

fn upload(
    enclave: &mut Enclave,
    session: &mut Session,
    workload: &Workload,
    plan: &Plan,
) -> Result<Accepted> {
    let (mut bar, size) = (terminal::progress("deploying"), workload.size());
    let accepted = donjon_admin::send_deployment(session, workload, plan, |sent| bar(sent, size));
    Ok(accepted.inspect_err(|error| logs::show_why_it_ended(enclave, error))?)
}

fn await_outcome(
    context: &Context,
    enclave: &mut Enclave,
    session: Session,
    workload: &Workload,
    accepted: Accepted,
) -> Result<Session> {
    let mut session =
        watch(enclave, |enclave, at_stage| enclave.see_through(session, accepted, at_stage))?;
    // Replicas come here with their cluster's lock, which is never taken before a turn.
    if let (Place::Local { .. }, Kind::Beam) =
        (&enclave.record.place, session.attested().identity.kind)
    {
        let _turn = context.turn(&enclave.name)?;
        local_token::extend(&context.home, enclave, &mut session, workload)?;
    }
    Ok(session)
}

/// Says what takes long, and shows the end of the log if it fails.
fn watch(
    enclave: &mut Enclave,
    work: impl FnOnce(&mut Enclave, &dyn Fn(Stage)) -> donjon_session::Result<Session>,
) -> Result<Session> {
    let stage = Mutex::new(Stage::Stopping);
    let awaited = || match *stage.lock().expect("nothing panics with it") {
        Stage::Stopping => "the workload to stop",
        Stage::Before => "the command of --before",
        Stage::Booting => "the release to come up",
        Stage::GoingBack => "the data to be put back",
    };
    let at_stage = |now| *stage.lock().expect("nothing panics with it") = now;
    let done = terminal::while_waiting_for(awaited, || work(enclave, &at_stage));
    Ok(done.inspect_err(|error| logs::show_why_it_ended(enclave, error))?)
}

/// Fails if the old workload had to be killed, since its last writes may be missing.
fn after_restart(context: &Context, name: &Name, session: &mut Session) -> Result<()> {
    let (report, overrun) = (session.report()?, session.attested().identity.limits.stop_fault());
    status::note_release(context, name, &report);
    ensure!(
        report.last_exit.is_none_or(|it| it.cause != overrun.message),
        "`{name}` is up, but before that {overrun}"
    );
    Ok(())
}

pub fn roll_back(context: &Context, name: &Name, with_data: bool, force: bool) -> Result<()> {
    let (mut enclave, mut session) = context.open(name)?;
    let previous = session.report()?.previous;
    if let Some(previous) = previous.filter(|it| with_data && it.snapshot.is_some()) {
        let time = terminal::time(previous.replaced);
        notice(format!(
            "this discards all that `{name}` has written since {time}; another `donjon rollback {name} --with-data` brings it back, until the next deploy"
        ));
        if !force && terminal::can_ask() {
            terminal::confirm("Go back to the data of that time?")
                .ok()
                .context("nothing is changed")?;
        }
    }
    let accepted = donjon_admin::roll_back(&mut session, with_data)?;
    let mut session =
        watch(&mut enclave, |enclave, at_stage| enclave.see_through(session, accepted, at_stage))?;
    let release = session.report()?.release;
    notice(format!(
        "{name} is back on {}",
        release.map_or("its previous release".into(), |it| it.to_string())
    ));
    after_restart(context, name, &mut session)
}

pub fn restart(context: &Context, name: &Name) -> Result<()> {
    let (mut enclave, session) = context.open(name)?;
    let restarted =
        terminal::while_waiting(&format!("`{name}` to restart"), || enclave.restart(session));
    let mut session =
        restarted.inspect_err(|error| logs::show_why_it_ended(&mut enclave, error))?;
    notice(format!("{name} has restarted"));
    after_restart(context, name, &mut session)
}
