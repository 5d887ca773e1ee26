//! An owner, who keeps changing an enclave, and also plays the host that kills it.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use donjon_protocol::identity::Kind;
use donjon_protocol::session::LogView;
use donjon_tests::{eventually, is_alive};

use crate::Result;
use crate::changes::Changes;
use crate::run::Pace;
use crate::subject::{KillMode, NAME, Subject, count, is_excused, kill};

const PAUSE: Duration = Duration::from_millis(500);

pub struct Owner<'a> {
    pub subject: &'a Subject<'a>,
    pub changes: Changes<'a>,
}

impl Owner<'_> {
    pub fn run(mut self, pace: &Pace) -> Result {
        let mut next_disruption = Instant::now() + pace.until_disruption(&mut self.changes.random);
        while pace.pause(PAUSE, &mut self.changes.random) {
            if self.subject.kill_mode == KillMode::Never || Instant::now() < next_disruption {
                self.step()?;
            } else {
                self.disrupt()?;
                next_disruption = Instant::now() + pace.until_disruption(&mut self.changes.random);
            }
        }
        self.changes.compare()?;
        self.check_audit_log()
    }

    fn step(&mut self) -> Result {
        let (kind, changes) = (self.subject.kind, &mut self.changes);
        match changes.random.below(1000) {
            // A native enclave restarts into a new library.
            0..20 if ![Kind::Keys, Kind::Native].contains(&kind) => changes.deploy(),
            20..30 if kind.runs_code() => changes.abandon_deploy(),
            30..40 => Ok(changes.session.logs(LogView::Kept, |_| Ok(()))?),
            40..60 => changes.reconnect(),
            60..70 => changes.compare(),
            70 => self.check_audit_log(),
            _ => changes.make_one(),
        }
    }

    /// The command checks that the chain is whole, and extends what it read last.
    fn check_audit_log(&self) -> Result {
        let mut audit = self.subject.machine.command(&["audit", NAME]);
        let output = audit.stdout(std::process::Stdio::null()).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    fn disrupt(&mut self) -> Result {
        let subject = self.subject;
        subject.next_era();
        match (self.changes.random.below(8), subject.kind, subject.kill_mode) {
            (0, Kind::Beam, _) => {
                subject.donjon(&["deploy", NAME, &subject.deployables.release])?;
                self.changes.deploy()?;
            }
            (0, Kind::Native, _) => self.changes.deploy()?,
            (1..=2, _, KillMode::WithLauncher) => {
                subject.donjon(&["stop", NAME])?;
                count(&subject.tally.stops);
                subject.start(&[])?;
            }
            _ => self.kill()?,
        }
        self.changes.reconnect()?;
        self.changes.compare()?;
        subject.next_era();
        Ok(())
    }

    /// In the midst of changes that follow each other without a pause, or of a deploy.
    fn kill(&mut self) -> Result {
        let (subject, changes) = (self.subject, &mut self.changes);
        let [enclave, launcher] = subject.pids();
        let victim = if subject.kill_mode == KillMode::WithLauncher { launcher } else { enclave };
        let is_deploying = subject.kind != Kind::Keys && changes.random.below(5) == 0;
        let moment = Duration::from_micros(changes.random.below(40_000) as u64);
        let ending = scope(|scope| {
            let killer = scope.spawn(|| {
                sleep(moment);
                kill(victim);
            });
            if is_deploying {
                return changes.deploy();
            }
            while !killer.is_finished() {
                changes.make_one()?;
            }
            Ok(())
        });
        count(&subject.tally.kills);
        match ending {
            Ok(()) => {}
            Err(error) if is_excused(&*error) => count(&subject.tally.cut_short),
            Err(error) => return Err(error),
        }

        if victim == launcher {
            eventually("the enclave dies with its launcher", || (!is_alive(enclave)).then_some(()));
            subject.await_free_folder();
            subject.start(&[])?;
        } else if changes.random.below(4) == 0 {
            // Once more, most likely while it reads its state.
            let [enclave, _] = subject.pids();
            sleep(moment * if subject.kind == Kind::Beam { 20 } else { 1 });
            kill(enclave);
            count(&subject.tally.kills);
        }
        Ok(())
    }
}
