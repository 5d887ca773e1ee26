//! A run: an owner and a caller for each enclave, and a user for the server.

use std::thread::{Builder, scope, sleep};
use std::time::{Duration, Instant};

use donjon_protocol::crypto::{Digest, Secret};
use donjon_protocol::identity::Kind;
use donjon_tests::Random;

use crate::Result;
use crate::caller::Caller;
use crate::changes::Changes;
use crate::deployables::Deployables;
use crate::owner::Owner;
use crate::server::Server;
use crate::subject::{KillMode, Subject};
use crate::watch::Watch;

const BETWEEN_DISRUPTIONS: Duration = Duration::from_secs(30);

pub struct Plan<'a> {
    pub length: Duration,
    pub seed: u64,
    pub kinds: &'a [Kind],
    pub kill_modes: &'a [KillMode],
    pub flaw: Option<&'a str>,
}

/// Pauses keep the load light. A slow machine does less, and does not try to catch up.
pub struct Pace {
    pub start: Instant,
    pub length: Duration,
}

impl Pace {
    /// Sleeps for `mean` on average. Gives whether the run goes on.
    pub fn pause(&self, mean: Duration, random: &mut Random) -> bool {
        // Buffers and heaps reach their full size sooner if the warm-up begins with short pauses.
        let haste = if self.start.elapsed() < self.length / 8 { 3 } else { 1 };
        sleep(mean * random.below(200) as u32 / 100 / haste);
        self.start.elapsed() < self.length
    }

    pub fn until_disruption(&self, random: &mut Random) -> Duration {
        BETWEEN_DISRUPTIONS.min(self.length / 6) * (50 + random.below(100) as u32) / 100
    }
}

impl Plan<'_> {
    /// Gives what went wrong. A fault ends the load on one enclave, and the others go on.
    pub fn run(&self) -> Vec<String> {
        println!("\nsoaking for {:?} with DONJON_SOAK_SEED={}", self.length, self.seed);
        let deployables = Deployables::new(self.flaw);
        let pairs = self
            .kinds
            .iter()
            .flat_map(|kind| self.kill_modes.iter().map(|kill_mode| (*kind, *kill_mode)));
        let subjects: Vec<_> =
            pairs.map(|(kind, kill_mode)| Subject::new(kind, kill_mode, &deployables)).collect();
        let casts: Vec<_> = subjects.iter().map(|subject| self.cast(subject).unwrap()).collect();
        let server = Server::start();
        let mut watch = Watch::over(&subjects, &server);
        let pace = &Pace { start: Instant::now(), length: self.length };

        let mut faults = scope(|scope| {
            let guest = scope.spawn(|| server.run_programs(pace, Random(self.seed)));
            let mut actors = vec![("the server's user".into(), guest)];
            for (owner, caller) in casts {
                let names = ["owner", "caller"].map(|it| format!("{}, {it}", owner.subject));
                let [first, second] = names.clone().map(|name| Builder::new().name(name));
                let threads = [
                    first.spawn_scoped(scope, || owner.run(pace)).unwrap(),
                    second.spawn_scoped(scope, || caller.run(pace)).unwrap(),
                ];
                actors.extend(names.into_iter().zip(threads));
            }
            watch.follow(pace, actors)
        });
        watch.print(pace);
        faults.extend(watch.faults(pace));
        faults
    }

    fn cast<'a>(&self, subject: &'a Subject) -> Result<(Owner<'a>, Caller<'a>)> {
        let random = |role: &str| {
            let digest = Digest::of(format!("{} {subject} {role}", self.seed).as_bytes());
            Random(u64::from_le_bytes(*digest.0.first_chunk().unwrap()))
        };
        let mut changes = Changes::new(subject, random("owner"))?;
        let token = changes.grant("regular", Secret::random())?;
        Ok((Owner { subject, changes }, Caller::new(subject, token, random("caller"))))
    }
}
