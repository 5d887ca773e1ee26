//! `donjon upgrade NAME RELEASE`: a release and its runtime, both or neither.
//!
//! The new bundle boots its core alone, and is given the release. Its first whole boot is then the
//! release's trial.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::Opening;
use donjon_protocol::deploy::Report;
use donjon_protocol::encoding::Bytes;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::identity::Name;
use donjon_session::Error;
use donjon_session::record::{Packed, Place, Record};
use minicbor::{Decode, Encode};

use super::unfinished::Unfinished;
use super::upgrade::{check_stopped_in_time, supersede};
use super::{announce, booted, note_join, packed_here};
use crate::commands::deploy::{self, Changes};
use crate::context::Context;
use crate::options::{Launch, Trusting};
use crate::packing::{self, Bundle, Renewal};
use crate::terminal::notice;
use crate::{Usage, place};

/// The note of such an upgrade.
#[derive(Clone, Encode, Decode)]
pub struct Moving {
    #[n(0)]
    pub before: Record,
    /// That of the new bundle.
    #[n(1)]
    measurement: Bytes,
    /// The deployment that the enclave had last judged, from just before it is given the release.
    /// Without this, the way leads back.
    #[n(2)]
    last_judged: Option<u64>,
    /// The release's.
    #[n(3)]
    deployment: Option<u64>,
}

pub fn upgrade(
    context: &Context,
    name: &Name,
    options: (&Launch, &Renewal),
    trust: &Trusting,
    changes: &Changes,
    release: &Path,
) -> Result<()> {
    std::fs::metadata(release).with_context(|| format!("cannot read {}", release.display()))?;
    ensure!(
        packing::is_release(release),
        Usage(format!("{} is no release; `donjon deploy` takes other code", release.display()))
    );
    donjon_admin::cluster::recover_record(context, name)?;
    let mut before = Record::require(&context.home, name)?;
    before.trust = trust.over(before.trust)?;
    if let Place::Connected(_) | Place::Unknown = before.place {
        let release = release.display();
        bail!(
            "`{name}` is started by its host; have that launch the bundle from `donjon upgrade \
             {name} --runtime {release} --out BUNDLE`, and then unlock it and deploy the release"
        );
    }
    ensure!(
        !context.enclave(name)?.has_image_of_0_1_0()?,
        "there is no way back to the Donjon that `{name}` runs; first run `donjon upgrade {name}`"
    );
    let mut record = before.clone();
    let bundle = supersede(context, name, options, &mut record, None)?;
    record.superseded = None;
    // Nothing is stopped for a way that does not lead back.
    Bundle::again(context, name, packed_here(name, &before)?)?;
    let was_running = !place::is_stopped(context, name, &before)?;

    let measurement = bundle.packed.measurement.clone();
    let mut moving = Moving { before, measurement, last_judged: None, deployment: None };
    moving.save(context, name)?;
    let mut attempt = || {
        stop(context, name, &record)?;
        record.save(&context.home, name)?;
        let (_core, mut enclave) =
            (place::launch_core(context, name, &record, &bundle)?, context.enclave(name)?);
        let mut session = enclave.open(Opening::Always)?;
        let report = session.report()?;
        moving.last_judged = Some(last_judged(&report));
        moving.save(context, name)?;
        let deployment = deploy::stage(context, &mut enclave, session, changes, &[release.into()])?;
        moving.deployment = Some(deployment);
        moving.save(context, name)?;
        stop(context, name, &record)?;
        place::launch(context, name, &record, &bundle)?;
        deploy::await_trial(context, &mut enclave, deployment).map(|()| report)
    };
    let report = match attempt() {
        Ok(report) => report,
        Err(error) => {
            // The failure may be this machine's, so the enclave is asked what has become of it.
            return Err(match moving.conclude(context, name) {
                Ok(true) => error.context(format!("`{name}` has the new release all the same")),
                Ok(false) => error.context(format!("`{name}` is back on its earlier runtime")),
                Err(other) => {
                    notice(format!("{error:#}"));
                    other.context(format!("`donjon upgrade {name}` goes on from here"))
                }
            });
        }
    };
    Unfinished::clear(context, name)?;
    note_join(context, name, options.0)?;
    announce(context, name, "is upgraded", &context.enclave(name)?.open(Opening::Never)?)?;
    if was_running { check_stopped_in_time(name, &moving.before, &report) } else { Ok(()) }
}

fn last_judged(report: &Report) -> u64 {
    report.verdict.as_ref().map_or(0, |verdict| verdict.deployment)
}

/// It goes on if the workload had to be killed.
fn stop(context: &Context, name: &Name, record: &Record) -> Result<()> {
    place::stop(context, name, record).or_else(|error| match error.downcast_ref() {
        Some(Error::Host(fault)) if fault.kind == FaultKind::Host => {
            notice(error.to_string());
            Ok(())
        }
        _ => Err(error),
    })
}

fn is_over_quota(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Host(fault)) if fault.kind == FaultKind::Limit)
}

impl Moving {
    fn save(&self, context: &Context, name: &Name) -> Result<()> {
        Unfinished::Release(self.clone().into()).save(context, name)
    }

    pub fn resume(self, context: &Context, name: &Name) -> Result<()> {
        let record = Record::require(&context.home, name)?;
        let now = &packed_here(name, &record)?.measurement;
        if ![&self.measurement, &packed_here(name, &self.before)?.measurement].contains(&now) {
            // It has been packed anew since.
            return Unfinished::clear(context, name);
        }
        notice(match self.conclude(context, name)? {
            true => format!("an upgrade of `{name}` was interrupted, and has the new release up"),
            false => format!("an upgrade of `{name}` was interrupted, and is taken back"),
        });
        Ok(())
    }

    /// Gives whether the new release has come up. If not, the earlier bundle is back.
    fn conclude(&self, context: &Context, name: &Name) -> Result<bool> {
        let asked =
            self.last_judged.map_or(Ok(false), |last| self.has_come_up(context, name, last));
        let is_up = match asked {
            // The host no longer allows the new bundle, so only the earlier one can open the state.
            Err(error) if is_over_quota(&error) => {
                notice(format!("{error:#}"));
                false
            }
            asked => asked?,
        };
        if is_up {
            Unfinished::clear(context, name)?
        } else {
            self.go_back(context, name)?
        }
        Ok(is_up)
    }

    fn has_come_up(&self, context: &Context, name: &Name, last: u64) -> Result<bool> {
        let ask = || place::with_core_alone(context, name, |_, mut session| Ok(session.report()?));
        let mut report = ask()?;
        if report.stage.is_some() {
            let record = Record::require(&context.home, name)?;
            let bundle = Bundle::again(context, name, packed_here(name, &record)?)?;
            place::launch(context, name, &record, &bundle)?;
        }
        while report.stage.is_some() {
            std::thread::sleep(std::time::Duration::from_millis(100));
            report =
                context.enclave(name)?.open(Opening::Routine)?.report().or_else(|error| {
                    if error.is_interruption() { Ok(report) } else { Err(error) }
                })?;
        }
        // After a later deploy, the runtime is the one that its owner has chosen to go on with.
        Ok(report.verdict.filter(|it| it.deployment != last).is_some_and(|verdict| {
            verdict.failure.is_none() || self.deployment.is_some_and(|it| it < verdict.deployment)
        }))
    }

    fn go_back(&self, context: &Context, name: &Name) -> Result<()> {
        Self { last_judged: None, ..self.clone() }.save(context, name)?;
        let (now, earlier) =
            (Record::require(&context.home, name)?, packed_here(name, &self.before)?);
        let serial = packing::serial_after(&now.packed);
        let bundle = Bundle::again(context, name, &Packed { serial, ..earlier.clone() })?;
        let record =
            Record { packed: Some(bundle.packed.clone()), superseded: None, ..now.clone() };
        stop(context, name, &record)?;
        record.save(&context.home, name)?;
        if let Err(error) = place::launch(context, name, &record, &bundle) {
            // Neither bundle is allowed for now, so nothing is decided.
            if is_over_quota(&error) {
                now.save(&context.home, name)?;
                self.save(context, name)?;
            }
            return Err(error);
        }
        let mut enclave = context.enclave(name)?;
        enclave.open(Opening::Always)?;
        Unfinished::clear(context, name)?;
        if let Err(error) = booted(&mut enclave, Opening::Always) {
            notice(format!(
                "`{name}` does not boot on the earlier runtime: {error:#}; if the new release had \
                 come up, give it to `donjon upgrade` again, or run `donjon rollback {name}`"
            ));
        }
        crate::cluster::settle(context, name)
    }
}
