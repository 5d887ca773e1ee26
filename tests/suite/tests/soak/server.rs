//! `donjon serve`, which lives throughout while fresh enclaves come and go in it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use donjon_tests::{Daemon, Machine, Random, free_port};

use crate::Result;
use crate::run::Pace;
use crate::subject::count;

const PAUSE: Duration = Duration::from_secs(3);

pub struct Server {
    pub daemon: Daemon,
    host: Machine,
    user: Machine,
    address: String,
    /// Those that finished, and those whose client was killed.
    pub runs: [AtomicU64; 2],
}

impl Server {
    pub fn start() -> Self {
        let (host, user, runs) = <(Machine, Machine, _)>::default();
        let (address, users) =
            (format!("127.0.0.1:{}", free_port()), host.file("users", user.whoami()));
        let daemon = host.daemon(&["serve", "--listen", &address, "--users", &users]);
        Self { daemon, host, user, address, runs }
    }

    pub fn run_programs(&self, pace: &Pace, mut random: Random) -> Result {
        let (host, script) =
            (self.host.host_key(), self.user.file("wait.lua", "print(42) io.read()"));
        let arguments = ["run", "--on", &self.address, "--trust-simulated", &host, &script];
        while pace.pause(PAUSE, &mut random) {
            let mut command = self.user.command(&arguments);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let (mut client, mut line) = (command.spawn()?, String::new());
            BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut line)?;
            let is_abandoned = random.below(3) == 0;
            if is_abandoned {
                client.kill()?;
            }
            let output = client.wait_with_output()?;
            assert!(line == "42\n" && (is_abandoned || output.status.success()), "{output:?}");
            count(&self.runs[usize::from(is_abandoned)]);
        }
        Ok(())
    }
}
