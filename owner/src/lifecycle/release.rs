//! Upgrades an enclave to a release and its runtime: to both, or to neither.
//!
//! The new bundle boots its core alone, and is given the release. Its first whole boot is then the
//! release's trial.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use donjon_admin::Opening;
use donjon_protocol::deploy::Report;
use donjon_protocol::fault::FaultKind;
use donjon_protocol::identity::Name;
use donjon_session::Error;
use donjon_session::record::{Location, Packed, Record};

use super::booted;
use super::unfinished::{ReleaseUpgrade, Unfinished};
use crate::deploy::{self, Changes};
use crate::next_bundle::{check_coordinator, check_stopped_in_time, supersede};
use crate::options::{HostOptions, LaunchOptions};
use crate::packing::{self, Bundle};
use crate::records::packed_here;
use crate::{Owner, UsageError, join_target, membership, place};

pub fn upgrade(
    owner: &Owner,
    name: &Name,
    launch: &LaunchOptions,
    host: &HostOptions,
    changes: &Changes,
    release: &Path,
) -> Result<()> {
    std::fs::metadata(release).with_context(|| format!("cannot read {}", release.display()))?;
    ensure!(
        packing::is_release(release),
        UsageError(format!(
            "{} is no release; `donjon deploy` takes other code",
            release.display()
        ))
    );
    donjon_admin::cluster::recover_record(owner, name)?;
    let mut before = Record::require(&owner.home, name)?;
    before.trust = host.trust(before.trust)?;
    if let Location::Connected(_) | Location::Unknown = before.place {
        let release = release.display();
        bail!(
            "`{name}` is started by its host; have that launch the bundle from `donjon upgrade \
             {name} --runtime {release} --out BUNDLE`, and then unlock it and deploy the release"
        );
    }
    ensure!(
        !owner.enclave(name)?.has_image_of_0_1_0()?,
        "there is no way back to the Donjon that `{name}` runs; first run `donjon upgrade {name}`"
    );
    let mut record = before.clone();
    let bundle = supersede(owner, name, launch, &mut record, None)?;
    record.superseded = None;
    check_coordinator(owner, name, &record)?;
    // Before anything is stopped, make sure that the earlier bundle can still be launched.
    Bundle::again(owner, name, packed_here(name, &before)?)?;
    let was_running = !place::is_stopped(owner, name, &before)?;

    let measurement = bundle.packed.measurement.clone();
    let mut note = ReleaseUpgrade { before, measurement, last_judged: None, deployment: None };
    note.save(owner, name)?;
    let mut attempt = || {
        stop(owner, name, &record)?;
        record.save(&owner.home, name)?;
        let (_core, mut enclave) =
            (place::launch_core(owner, name, &record, &bundle)?, owner.enclave(name)?);
        let mut session = enclave.open(Opening::Always)?;
        owner.pass_on_cautions(&mut enclave);
        let report = session.report()?;
        note.last_judged = Some(last_judged(&report));
        note.save(owner, name)?;
        let deployment = deploy::stage(owner, &mut enclave, session, changes, &[release.into()])?;
        note.deployment = Some(deployment);
        note.save(owner, name)?;
        stop(owner, name, &record)?;
        place::launch(owner, name, &record, &bundle)?;
        deploy::await_trial(owner, &mut enclave, deployment).map(|()| report)
    };
    let report = match attempt() {
        Ok(report) => report,
        Err(error) => {
            // The failure may be this machine's, so the enclave is asked what has become of it.
            return Err(match note.conclude(owner, name) {
                Ok(true) => error.context(format!("`{name}` has the new release all the same")),
                Ok(false) => error.context(format!("`{name}` is back on its earlier runtime")),
                Err(other) => {
                    owner.notice(format!("{error:#}"));
                    other.context(format!("`donjon upgrade {name}` goes on from here"))
                }
            });
        }
    };
    Unfinished::clear(owner, name)?;
    join_target::save(owner, name, launch)?;
    owner.announce(name, "is upgraded", &owner.enclave(name)?.open(Opening::Never)?)?;
    if was_running { check_stopped_in_time(name, &note.before, &report) } else { Ok(()) }
}

fn last_judged(report: &Report) -> u64 {
    report.verdict.as_ref().map_or(0, |verdict| verdict.deployment)
}

/// A workload that had to be killed is only reported, and does not stop the upgrade.
fn stop(owner: &Owner, name: &Name, record: &Record) -> Result<()> {
    place::stop(owner, name, record).or_else(|error| match error.downcast_ref() {
        Some(Error::Host(fault)) if fault.kind == FaultKind::Host => {
            owner.notice(error.to_string());
            Ok(())
        }
        _ => Err(error),
    })
}

fn is_over_quota(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Host(fault)) if fault.kind == FaultKind::Limit)
}

impl ReleaseUpgrade {
    fn save(&self, owner: &Owner, name: &Name) -> Result<()> {
        Unfinished::Release(self.clone().into()).save(owner, name)
    }

    pub fn resume(self, owner: &Owner, name: &Name) -> Result<()> {
        let record = Record::require(&owner.home, name)?;
        let now = &packed_here(name, &record)?.measurement;
        if ![&self.measurement, &packed_here(name, &self.before)?.measurement].contains(&now) {
            // It has been packed anew since.
            return Unfinished::clear(owner, name);
        }
        owner.notice(match self.conclude(owner, name)? {
            true => format!("an upgrade of `{name}` was interrupted, and has the new release up"),
            false => format!("an upgrade of `{name}` was interrupted, and is taken back"),
        });
        Ok(())
    }

    /// Gives whether the new release has come up. If not, the earlier bundle is back.
    fn conclude(&self, owner: &Owner, name: &Name) -> Result<bool> {
        let asked = self.last_judged.map_or(Ok(false), |last| self.has_come_up(owner, name, last));
        let is_up = match asked {
            // The host no longer allows the new bundle, so only the earlier one can open the state.
            Err(error) if is_over_quota(&error) => {
                owner.notice(format!("{error:#}"));
                false
            }
            asked => asked?,
        };
        if is_up {
            Unfinished::clear(owner, name)?
        } else {
            self.go_back(owner, name)?
        }
        Ok(is_up)
    }

    fn has_come_up(&self, owner: &Owner, name: &Name, last: u64) -> Result<bool> {
        let ask = || place::with_core_alone(owner, name, |_, mut session| Ok(session.report()?));
        let mut report = ask()?;
        if report.stage.is_some() {
            let record = Record::require(&owner.home, name)?;
            let bundle = Bundle::again(owner, name, packed_here(name, &record)?)?;
            place::launch(owner, name, &record, &bundle)?;
        }
        while report.stage.is_some() {
            std::thread::sleep(std::time::Duration::from_millis(100));
            report =
                owner.enclave(name)?.open(Opening::Routine)?.report().or_else(|error| {
                    if error.is_interruption() { Ok(report) } else { Err(error) }
                })?;
        }
        // After a later deploy, the runtime is the one that its owner has chosen to go on with.
        Ok(report.verdict.filter(|it| it.deployment != last).is_some_and(|verdict| {
            verdict.failure.is_none() || self.deployment.is_some_and(|it| it < verdict.deployment)
        }))
    }

    fn go_back(&self, owner: &Owner, name: &Name) -> Result<()> {
        Self { last_judged: None, ..self.clone() }.save(owner, name)?;
        let (now, earlier) =
            (Record::require(&owner.home, name)?, packed_here(name, &self.before)?);
        let serial = packing::serial_after(&now.packed);
        let bundle = Bundle::again(owner, name, &Packed { serial, ..earlier.clone() })?;
        let record =
            Record { packed: Some(bundle.packed.clone()), superseded: None, ..now.clone() };
        stop(owner, name, &record)?;
        record.save(&owner.home, name)?;
        if let Err(error) = place::launch(owner, name, &record, &bundle) {
            // Neither bundle is allowed for now, so nothing is decided.
            if is_over_quota(&error) {
                now.save(&owner.home, name)?;
                self.save(owner, name)?;
            }
            return Err(error);
        }
        let mut enclave = owner.enclave(name)?;
        enclave.open(Opening::Always)?;
        Unfinished::clear(owner, name)?;
        if let Err(error) = booted(owner, &mut enclave, Opening::Always) {
            owner.notice(format!(
                "`{name}` does not boot on the earlier runtime: {error:#}; if the new release had \
                 come up, give it to `donjon upgrade` again, or run `donjon rollback {name}`"
            ));
        }
        membership::settle(owner, name)
    }
}
