//! The enclave `app`, as its owner, a caller or a host sees it from one machine.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use donjon_admin::Enclave;
use donjon_session::{Session, json};
use donjon_tests::{
    Daemon, Machine, Outcome, Platform, eventually, free_port, is_alive, kill, platform,
};
use serde_json::{Value, json};

use crate::snapshot::Snapshot;

pub const PROBE: &str = include_str!("probe.erl");

/// Compiled once, since an enclave would compile the source at each boot.
static COMPILED_PROBE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let machine = Machine::default();
    let source = machine.file("probe.erl", PROBE);
    Outcome::of(Command::new("erlc").args(["-Werror", "-o", &machine.path(""), &source]), b"").ok();
    fs::read(machine.path("probe.beam")).unwrap()
});

pub struct App {
    machine: Machine,
    /// Where the enclave listens, if this machine hosts it.
    pub address: String,
}

impl Deref for App {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Default for App {
    fn default() -> Self {
        Self { machine: Machine::default(), address: format!("127.0.0.1:{}", free_port()) }
    }
}

impl App {
    /// Running here, with `probe` deployed.
    pub fn with_probe(options: &[&str]) -> Self {
        let app = Self::default();
        app.start(options).ok();
        app.deploy_probe();
        app
    }

    pub fn start(&self, options: &[&str]) -> Outcome {
        let start = ["start", "beam", "--name", "app", "--listen", &self.address];
        self.donjon(&[&start, options].concat())
    }

    /// Runs `donjon COMMAND app ARGUMENTS`.
    pub fn order(&self, command: &str, arguments: &[&str]) -> Outcome {
        self.donjon(&[&[command, "app"], arguments].concat())
    }

    pub fn deploy_probe(&self) {
        self.order("deploy", &[&self.file("probe.beam", &*COMPILED_PROBE)]).ok();
    }

    pub fn stop(&self) {
        self.order("stop", &[]).ok();
    }

    pub fn call(&self, function: &str, arguments: Value) -> Outcome {
        let arguments = arguments.as_array().unwrap().iter().map(Value::to_string);
        let words: Vec<_> = [function.to_owned()].into_iter().chain(arguments).collect();
        self.order("call", &words.iter().map(String::as_str).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn write_note(&self, text: &str) {
        assert_eq!(self.call("probe:write", json!(["note", text])).json(), true);
    }

    pub fn read_note(&self) -> Outcome {
        self.call("probe:read", json!(["note"]))
    }

    /// Through the client library.
    pub fn enclave(&self) -> Enclave {
        self.enclave_named("app")
    }

    #[track_caller]
    pub fn session(&self) -> Session {
        self.session_with("app")
    }

    /// Its launcher brings it back.
    pub fn kill(&self) {
        let pid = self.pid("app");
        kill(pid);
        // An emulated boot takes longer than a caller waits.
        if platform() == Platform::Vm {
            eventually("it boots again", || (self.pid("app") != pid).then_some(()));
        }
    }

    /// Returns once the core has started it again.
    pub fn kill_workload(&self) {
        let (core, workload) = (self.pid("app"), self.workload_pid("app"));
        assert_ne!(core, workload);
        kill(workload);
        eventually("it is back", || {
            let standing = self.ps_entry("app");
            let is_new =
                standing["workload_pid"].as_u64().is_some_and(|it| it != u64::from(workload));
            (is_new && standing["state"] == "running").then_some(())
        });
        assert_eq!(self.pid("app"), core);
    }

    /// As a power cut would. The enclave dies with its launcher.
    pub fn kill_launcher_of(&self, enclave: u32) {
        let mut ancestors = std::iter::successors(parent_of(enclave), |pid| parent_of(*pid));
        let is_launcher = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("\0reside\0app\0")
        };
        kill(ancestors.find(is_launcher).expect("the enclave has a launcher"));
        eventually("the enclave dies too", || (!is_alive(enclave)).then_some(()));
        eventually("the folder is free", || {
            // Closing might not unlock it: a child that another test is starting shares the
            // descriptor.
            let folder = File::open(self.sealed()).unwrap();
            folder.try_lock().ok().map(|()| folder.unlock().unwrap())
        });
    }

    pub fn wait_for_state(&self, state: &str) {
        eventually(state, || (self.ps_entry("app")["state"] == state).then_some(()));
    }

    pub fn sealed(&self) -> PathBuf {
        self.home().join("enclaves/app/sealed")
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.sealed())
    }

    pub fn launch(&self, bundle: &str) -> Daemon {
        self.daemon(&["launch", bundle, "--listen", &self.address])
    }

    pub fn connect(&self, host: &App, options: &[&str]) -> Outcome {
        let target = [&host.address, "--trust-simulated", &host.host_key()];
        self.order("connect", &[&target, options].concat())
    }

    /// Gives the token's path.
    pub fn grant(&self, caller: &str, permits: &[&str]) -> String {
        let token = self.path(&format!("{}.token", caller.replace(':', "-")));
        self.order("grant", &[&[caller, "--out", &token, "--allow"], permits].concat()).ok();
        token
    }

    /// Another machine, connected with a new token.
    pub fn caller(&self, name: &str, permits: &[&str]) -> App {
        let caller = App::default();
        caller.connect(self, &["--token", &self.grant(name, permits)]).ok();
        caller
    }
}

/// A call through the client library, in JSON.
pub fn call(
    session: &mut Session,
    function: &str,
    arguments: Value,
) -> donjon_session::Result<Value> {
    let arguments = arguments.as_array().unwrap().iter();
    let arguments = arguments.map(|it| json::parse(&it.to_string()).unwrap()).collect();
    let (result, _) = session.call(function, arguments, false)?;
    Ok(serde_json::from_str(&json::print(&result.plain())).unwrap())
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    parent.trim().parse().ok().filter(|parent| *parent > 1)
}
