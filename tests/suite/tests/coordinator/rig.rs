//! An owner, a coordinator, a caller, and hosts that run the enclave `bank` by `donjon launch`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use donjon_tests::{
    CoordinatorHost, Daemon, Machine, Outcome, enclaves_of, eventually, free_port, kill,
};

pub const ACCOUNT: &str = include_str!("account.lua");

pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let _ = fs::remove_dir_all(&to);
    fs::create_dir_all(to.as_ref().parent().unwrap()).unwrap();
    Outcome::of(Command::new("cp").arg("-a").args([from.as_ref(), to.as_ref()]), b"").ok();
}

pub struct Host {
    daemon: Option<Daemon>,
    pub machine: Machine,
    pub address: String,
}

impl Host {
    pub fn on(machine: Machine) -> Self {
        Self { daemon: None, machine, address: format!("127.0.0.1:{}", free_port()) }
    }

    /// A second host that gives the same simulated evidence as this one.
    pub fn twin(&self, machine: Machine) -> Self {
        machine.host_key();
        fs::write(
            machine.home().join("host.key"),
            fs::read(self.machine.home().join("host.key")).unwrap(),
        )
        .unwrap();
        Self::on(machine)
    }

    pub fn sealed(&self) -> PathBuf {
        self.machine.home().join("enclaves/bank/sealed")
    }

    pub fn core(&self) -> u32 {
        eventually("the enclave has a process", || {
            enclaves_of(self.daemon.as_ref().unwrap().pid()).pop()
        })
    }

    pub fn kill(&mut self) {
        if let Some(daemon) = self.daemon.take() {
            let enclaves = enclaves_of(daemon.pid());
            drop(daemon);
            enclaves.into_iter().for_each(kill);
        }
    }

    pub fn launch(&mut self, bundle: &str) {
        self.kill();
        self.daemon = Some(self.machine.daemon(&["launch", bundle, "--listen", &self.address]));
    }

    pub fn await_state(&self, state: &str) {
        eventually(state, || (self.machine.ps_entry("bank")["state"] == state).then_some(()));
    }
}

pub struct Rig {
    pub host: Host,
    pub coordinator: CoordinatorHost,
    pub owner: Machine,
    pub caller: Machine,
}

impl Rig {
    /// The account has one entry, and the caller may add more.
    pub fn enrolled() -> Self {
        let owner = Machine::default();
        let coordinator = CoordinatorHost::of(&[&owner]);
        let option = format!("--coordinator {}", coordinator.name());
        Self::with(owner, coordinator, &option)
    }

    /// The coordinator runs, and knows nothing of the enclave.
    pub fn unenrolled() -> Self {
        let owner = Machine::default();
        let coordinator = CoordinatorHost::of(&[&owner]);
        Self::with(owner, coordinator, "")
    }

    /// `options` are for `pack`.
    pub fn with(owner: Machine, coordinator: CoordinatorHost, options: &str) -> Self {
        let mut rig = Self {
            host: Host::on(Machine::default()),
            coordinator,
            owner,
            caller: Machine::default(),
        };
        rig.owner.line(&format!("pack lua --name bank --out bundle {options}")).ok();
        rig.reboot();
        rig.connect(&rig.owner, &rig.host, "").ok();
        rig.owner.file("account.lua", ACCOUNT);
        rig.owner.line("deploy bank account.lua").ok();
        rig.owner.line("grant bank teller --allow call:* --out token").ok();
        rig.connect_caller(&rig.caller, &rig.host).ok();
        assert_eq!(rig.add(), 1);
        rig
    }

    pub fn connect(&self, machine: &Machine, host: &Host, options: &str) -> Outcome {
        machine.line(&format!(
            "connect bank {} --trust-simulated {} {options}",
            host.address,
            host.machine.host_key()
        ))
    }

    pub fn connect_caller(&self, caller: &Machine, host: &Host) -> Outcome {
        self.connect(caller, host, &format!("--token {}", self.owner.path("token")))
    }

    /// As after a power cut.
    pub fn reboot(&mut self) {
        self.host.launch(&self.owner.path("bundle"));
    }

    /// Switches the host off, and keeps a copy of its sealed folder under this name.
    pub fn keep(&mut self, name: &str) {
        self.host.kill();
        copy(self.host.sealed(), self.host.machine.path(name));
    }

    pub fn reboot_from(&mut self, name: &str) {
        self.host.kill();
        copy(self.host.machine.path(name), self.host.sealed());
        self.reboot();
    }

    /// Keeps the state with one entry as `older`, adds another, and keeps that as `newest`.
    pub fn keep_two_states(&mut self) {
        self.keep("older");
        self.reboot();
        assert_eq!(self.add(), 2);
        self.keep("newest");
    }

    /// Has the host launch the next bundle.
    pub fn upgrade(&mut self, options: &str) {
        self.owner.line(&format!("upgrade bank --out bundle {options}")).ok();
        self.reboot();
    }

    #[track_caller]
    pub fn add(&self) -> u64 {
        self.caller.line("call bank add").json().as_u64().unwrap()
    }

    #[track_caller]
    pub fn balance(&self) -> u64 {
        self.caller.line("call bank balance").json().as_u64().unwrap()
    }

    /// Returns once the enclave is locked, which the owner must be told for this reason.
    #[track_caller]
    pub fn is_locked(&self, reason: &str) {
        self.host.await_state("locked");
        let status = self.owner.line("status bank --json").json();
        assert!(status["locked_because"].as_str().unwrap().contains(reason), "{status}");
        self.caller.line("call bank balance").fails(3, "locked");
    }
}
