//! A machine in a network of its own, so that servers keep their default ports and reach nothing.

use std::fs;
use std::process::Command;

use donjon_tests::{
    Machine, NetworkGuard, Networks, Outcome, Platform, checkout, eventually, kill, platform,
    release,
};
use serde_json::Value;

/// The name of the one enclave.
pub const NAME: &str = "app";
/// The address of the host's only neighbour.
pub const VISITOR_IP: &str = "192.0.2.1";

/// While it lasts, the thread that made it is in its network, as is all that the thread starts.
pub struct Host {
    pub machine: Machine,
    pub tarball: String,
    _entered: NetworkGuard,
    networks: Networks,
}

impl Host {
    /// With a release from `scripts/build-releases`.
    pub fn with(name: &str) -> Self {
        let (tarball, networks) = (release(name), Networks::default());
        Self { machine: Machine::default(), tarball, _entered: networks.enter_host(), networks }
    }

    #[track_caller]
    pub fn start(&self, options: &[&str]) {
        self.machine.donjon(&[&["start", "beam", "--name", NAME], options].concat()).ok();
    }

    #[track_caller]
    pub fn deploy(&self, options: &[&str]) {
        self.machine.donjon(&[&["deploy", NAME], options, &[&self.tarball]].concat()).ok();
    }

    #[track_caller]
    pub fn stop_and_start(&self) {
        self.machine.donjon(&["stop", NAME]).ok();
        self.start(&[]);
    }

    #[track_caller]
    fn beam(&self) -> u32 {
        let pid = self.machine.workload_pid(NAME);
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap();
        assert!(program.ends_with("beam.smp"), "{program:?}");
        pid
    }

    /// Kills the BEAM with SIGKILL. The core starts it again.
    #[track_caller]
    pub fn kill_beam(&self) {
        if platform() == Platform::Process {
            return kill(self.beam());
        }
        let pid = self.try_call("os:getpid", serde_json::json!([])).json();
        let digits = pid.as_array().unwrap().iter().map(|it| it.as_u64().unwrap() as u8 as char);
        let script = format!("kill -KILL {}", String::from_iter(digits));
        self.machine.donjon(&["exec", NAME, "--", "sh", "-c", &script]);
        eventually("the BEAM has been started again", || {
            (self.machine.line("status app --json").json()["restarts"] != 0).then_some(())
        });
    }

    /// The BEAM's arguments as every user of the host can read them, or else those of its VM.
    #[track_caller]
    pub fn beam_arguments(&self) -> String {
        let pid = if platform() == Platform::Vm { self.machine.pid(NAME) } else { self.beam() };
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap()).into()
    }

    /// `arguments` is an array.
    pub fn try_call(&self, function: &str, arguments: Value) -> Outcome {
        let arguments = arguments.as_array().unwrap().iter().map(Value::to_string);
        let mut command = self.machine.command(&["call", NAME, function]);
        Outcome::of(command.args(arguments), b"")
    }

    #[track_caller]
    pub fn call(&self, function: &str, arguments: Value) -> Value {
        self.try_call(function, arguments).json()
    }

    /// Returns once the node has started that application.
    #[track_caller]
    pub fn await_application(&self, name: &str) {
        eventually("the application runs", || {
            let called = self.try_call("application:which_applications", serde_json::json!([]));
            (called.status == 0 && called.json().as_array()?.iter().any(|it| it[0] == name))
                .then_some(())
        });
    }

    /// One of `clients/`, on the host itself.
    pub fn client(&self, script: &str, arguments: &[&str]) -> Command {
        client_in(&self.networks.host, script, arguments)
    }

    /// One of `clients/`, on the host's neighbour.
    pub fn visitor(&self, script: &str, arguments: &[&str]) -> Command {
        client_in(&self.networks.owner, script, arguments)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.machine.donjon(&["logs", NAME]).stdout;
            let lines: Vec<_> = log.lines().collect();
            eprintln!("its log ends:\n{}", lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }
}

fn client_in(network: &str, script: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new("ip");
    // Debian's Python has the libraries, and another on PATH may not.
    command.args(["netns", "exec", network, "/usr/bin/python3"]);
    command
        .arg(checkout().join("tests/suite/tests/real_software/clients").join(script))
        .args(arguments);
    command
}

pub fn run(mut command: Command) -> Outcome {
    Outcome::of(&mut command, b"")
}
