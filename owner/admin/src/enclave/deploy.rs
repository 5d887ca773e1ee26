//! The owner's side of a deploy, a rollback and a restart. The enclave carries each through alone,
//! so this only asks, and then waits for the outcome.

use std::time::{Duration, Instant};

use donjon_protocol::deploy::{DataAfterFailure, Plan, Report, Stage};
use donjon_protocol::fault::Fault;
use donjon_protocol::session::{Answer, Request};
use donjon_session::{Error, Result, Session};

use super::{Enclave, Opening};
use crate::upload::upload;
use crate::workload::Workload;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A pause is this many times as long as the report before it took, so that asking takes little
/// from a slow enclave's boot.
const PAUSE_PER_REPORT: u32 = 30;

/// A change that the enclave has sealed.
#[derive(Clone, Copy)]
pub struct Accepted {
    pub deployment: u64,
    /// Whether the enclave has begun a restart, with which the change takes effect.
    pub is_restarting: bool,
}

pub fn send_deployment(
    session: &mut Session,
    workload: &Workload,
    plan: &Plan,
    progress: impl FnMut(u64),
) -> Result<Accepted> {
    let mut plan = plan.clone();
    if workload.has_folders() && session.attested().identity.pin.is_none() {
        for folder in workload.shrunken_folders(&session.report()?.files) {
            // Names within the folder are dropped. Once the folder is unset nothing is left of
            // them, and the enclave would refuse them.
            plan.unset.retain(|name| !format!("{name}/").starts_with(&folder));
            plan.unset.insert(folder);
        }
    }
    let plan = (plan != Plan::default()).then(|| Box::new(plan));
    if plan.is_some() {
        session.require_operations("--unset, --before and --check")?;
    }
    upload(session, Request::Deploy { size: workload.size(), plan }, workload, progress)?;
    accepted(session.receive()?)
}

pub fn roll_back(session: &mut Session, with_data: bool) -> Result<Accepted> {
    session.require_operations("rollbacks")?;
    accepted(session.ask(Request::Rollback { with_data })?)
}

fn accepted(answer: Answer) -> Result<Accepted> {
    match answer {
        Answer::Deployed { deployment, restarting } => {
            Ok(Accepted { deployment, is_restarting: restarting })
        }
        _ => Err(Error::unexpected()),
    }
}

impl Enclave {
    /// Returns once the workload is sealed and running. A release restarts the enclave, so the
    /// session that is given back may be a new one.
    pub fn deploy(
        &mut self,
        mut session: Session,
        workload: &Workload,
        progress: impl FnMut(u64),
    ) -> Result<Session> {
        let accepted = send_deployment(&mut session, workload, &Plan::default(), progress)?;
        self.await_deployment(session, accepted, |_| {})
    }

    pub fn await_deployment(
        &mut self,
        mut session: Session,
        accepted: Accepted,
        at_stage: impl FnMut(Stage),
    ) -> Result<Session> {
        if !accepted.is_restarting {
            return self.confirm(&mut session, false).map(|_| session);
        }
        session.await_end();
        self.await_verdict(accepted.deployment, at_stage)
    }

    pub fn restart(&mut self, mut session: Session) -> Result<Session> {
        session.require_operations("restarts")?;
        session.command(Request::Restart)?;
        session.await_end();
        let mut session = self.open(Opening::Routine)?;
        self.remember(&mut session, true).map(|_| session)
    }

    /// Returns once no deploy is under way. What ran before a failed one may still be booting.
    pub fn await_report(&mut self, mut at_stage: impl FnMut(Stage)) -> Result<(Session, Report)> {
        let mut last_progress = Instant::now();
        loop {
            let mut session = self.open(Opening::Routine)?;
            let ended = (|| loop {
                let asked = Instant::now();
                match session.report()? {
                    Report { stage: Some(stage), .. } => at_stage(stage),
                    report => break Ok::<_, Error>(report),
                }
                last_progress = Instant::now();
                let pause = asked.elapsed() * PAUSE_PER_REPORT;
                std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            })();
            match ended {
                Ok(report) => return Ok((session, report)),
                // On a platform where the core ends with its workload, the session breaks once for
                // each boot.
                Err(error)
                    if error.is_interruption()
                        && last_progress.elapsed() < self.time_to_restart() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns once this deployment is up, or what ran before is back.
    pub fn await_verdict(
        &mut self,
        deployment: u64,
        at_stage: impl FnMut(Stage),
    ) -> Result<Session> {
        let (mut session, report) = self.await_report(at_stage)?;
        let verdict = report.verdict.filter(|it| it.deployment >= deployment);
        let Some(verdict) = verdict else { return self.confirm_loaded(deployment) };
        let booted = self.confirm(&mut session, true);
        let Some((cause, data)) = verdict.failure.filter(|_| verdict.deployment == deployment)
        else {
            return match verdict.deployment == deployment {
                true => booted.map(|_| session),
                false => {
                    Err(Fault::failed("another deploy has taken the place of this one").into())
                }
            };
        };
        if data == DataAfterFailure::RolledBack {
            return Err(Fault::interrupted(format!(
                "the release did not stay up: {cause}; {data}"
            ))
            .into());
        }
        let old = match booted {
            Ok(layers) if layers.is_empty() => "nothing ran before".into(),
            Ok(_) => "what ran before is back".into(),
            Err(error) => format!("what ran before does not come up either ({error})"),
        };
        Err(Fault::interrupted(format!("the release did not boot, and {old}: {cause}; {data}"))
            .into())
    }

    /// Waits for a deployment that has no trial: code that was loaded without a restart, or a
    /// deployment to an image of 0.1.0.
    fn confirm_loaded(&mut self, deployment: u64) -> Result<Session> {
        // If the enclave exits a second time, what ran before has failed too.
        for _ in 0..2 {
            let mut session = self.open(Opening::Routine)?;
            match self.confirm(&mut session, true) {
                Ok(deployments) if deployments.contains(&deployment) => return Ok(session),
                Ok(_) => break,
                Err(error) if !error.is_interruption() => return Err(error),
                Err(_) => {}
            }
        }
        Err(Fault::interrupted("the release did not boot, and what ran before is back").into())
    }
}
