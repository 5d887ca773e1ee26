//! A machine for one group of benchmarks, with the Erlang modules, and the figures so far.

use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;

use donjon_admin::{Enclave, Opening, owner_key};
use donjon_local_files::Home;
use donjon_session::Session;
use donjon_session::record::Record;
use donjon_tests::{Machine, Platform};

use crate::comparison::{Comparison, Plan};
use crate::figure::{Figure, Noise, Table, Target, Unit};
use crate::node::Inside;
use crate::process::{parent_of, run, with_descendants};
use crate::samples::seconds;

pub const PROCESS: &str = "process, simulated evidence";

const MODULES: [(&str, &str); 5] = [
    ("bench_dist.erl", include_str!("../erlang/bench_dist.erl")),
    ("bench_hello.erl", include_str!("../erlang/bench_hello.erl")),
    ("bench_http.erl", include_str!("../erlang/bench_http.erl")),
    ("bench_peer.erl", include_str!("../erlang/bench_peer.erl")),
    ("bench_work.erl", include_str!("../erlang/bench_work.erl")),
];

pub struct Rig {
    pub machine: Machine,
    pub platform: Platform,
    pub quick: bool,
    /// Most targets are set for `process`, and the same work on another platform is only reported.
    has_targets: bool,
    tables: Rc<RefCell<Vec<Table>>>,
}

impl Rig {
    pub fn new(platform: Platform, quick: bool) -> Self {
        let has_targets = platform == Platform::Process;
        let rig = Self {
            machine: Machine::default(),
            platform,
            quick,
            has_targets,
            tables: Rc::default(),
        };
        let sources = MODULES.map(|(name, source)| rig.machine.file(name, source));
        run(rig.program("erlc").args(sources));
        rig
    }

    /// Another machine, whose figures join this one's.
    pub fn on(&self, platform: Platform) -> Self {
        Self { tables: self.tables.clone(), ..Self::new(platform, self.quick) }
    }

    pub fn with_targets(self) -> Self {
        Self { has_targets: true, ..self }
    }

    /// Begins a table, for the figures that follow.
    pub fn table(&self, title: &str) {
        let platform = match self.platform {
            Platform::Process => PROCESS,
            Platform::Vm => "vm in software emulation, simulated evidence",
            Platform::Gramine => "sgx under gramine-direct, simulated evidence",
            Platform::Hardware => "sgx, hardware evidence",
        };
        println!("  {title} ({platform})");
        let table = Table { title: title.into(), platform: platform.into(), figures: Vec::new() };
        self.tables.borrow_mut().push(table);
    }

    pub fn record(&self, what: &str, peer: &str, found: &Comparison, unit: Unit, target: Target) {
        let ratios = found.ours.ratio_to(&found.peer).zip(found.peer_again.ratio_to(&found.peer));
        let noise = ratios.map(|(ratio, control)| Noise { error: ratio.error, control });
        let (ours, theirs) = (found.ours.geometric_mean(), found.peer.geometric_mean());
        let peer = Some((peer.into(), theirs));
        self.add(Figure { what: what.into(), unit, ours, peer, noise, target });
    }

    /// Bytes, beside bytes that need no control.
    pub fn record_size(&self, what: &str, peer: &str, [ours, theirs]: [f64; 2], target: Target) {
        let peer = Some((peer.into(), theirs));
        self.add(Figure { what: what.into(), unit: Unit::Bytes, ours, peer, noise: None, target });
    }

    /// A figure that has no peer, and is taken once.
    pub fn record_alone(&self, what: &str, ours: f64, unit: Unit, target: Target) {
        self.add(Figure { what: what.into(), unit, ours, peer: None, noise: None, target });
    }

    fn add(&self, mut figure: Figure) {
        // A difference that has gone wrong would meet any target.
        let is_possible = figure.ours > 0.0 || (figure.ours == 0.0 && figure.unit != Unit::Bytes);
        assert!(is_possible || self.quick, "`{}` came out as {}", figure.what, figure.ours);
        if !self.has_targets {
            figure.target = Target::None;
        }
        let [what, ours, peer, ratio, control, target] = figure.cells();
        println!("    {what:<34}{ours:<10}{peer:<34}{ratio:<18}{control:<18}{target}");
        self.tables.borrow_mut().last_mut().expect("a table was begun").figures.push(figure);
    }

    pub fn tables(&self) -> Vec<Table> {
        self.tables.take()
    }

    pub fn plan(&self, rounds: usize, turns: usize) -> Plan {
        Plan { rounds: self.rounds(rounds), turns: self.rounds(turns) }
    }

    pub fn rounds(&self, full: usize) -> usize {
        if self.quick { 1 } else { full }
    }

    /// How much work one round does.
    pub fn amount(&self, full: i64) -> i64 {
        if self.quick { (full / 50).max(1) } else { full }
    }

    /// A program outside any enclave, in the machine's folder.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.machine.path(""));
        command
    }

    /// `run`, `start` or `pack`, on this rig's platform.
    pub fn launch(&self, subcommand: &str, arguments: &[&str]) -> String {
        let platform = match self.platform.options() {
            [] => &["--platform", "process"],
            options => options,
        };
        self.machine.donjon(&[&[subcommand], platform, arguments].concat()).ok()
    }

    pub fn start(&self, name: &str, options: &[&str]) {
        self.launch("start", &[&["beam", "--name", name], options].concat());
    }

    pub fn remove(&self, name: &str) {
        if !self.machine.ps_entry(name).is_null() {
            self.machine.donjon(&["rm", name, "--force"]).ok();
        }
    }

    /// In place of any enclave that has this name.
    pub fn start_afresh(&self, kind: &str, name: &str, options: &[&str]) {
        self.remove(name);
        self.launch("start", &[&[kind, "--name", name], options].concat());
    }

    /// Gives the seconds of the start. The enclave keeps its state.
    pub fn restart(&self, kind: &str, name: &str) -> f64 {
        self.machine.donjon(&["stop", name]).ok();
        seconds(|| drop(self.launch("start", &[kind, "--name", name])))
    }

    /// A new `beam` enclave, with the modules.
    pub fn enclave(&self, name: &str, options: &[&str]) -> Inside {
        self.start_afresh("beam", name, options);
        self.load(name)
    }

    /// All that the enclave's launcher has started: the core, and any sandbox with its workload.
    pub fn processes_of(&self, name: &str) -> Vec<u32> {
        with_descendants(parent_of(self.machine.pid(name))).split_off(1)
    }

    pub fn load(&self, name: &str) -> Inside {
        let modules = ["bench_work.beam", "bench_http.beam"];
        self.machine.donjon(&[&["deploy", name][..], &modules].concat()).ok();
        Inside::open(self, name)
    }

    /// A session as the owner.
    pub fn session(&self, name: &str, switchless: bool) -> Session {
        let (home, name) = (Home::at(&self.machine.home()).unwrap(), name.parse().unwrap());
        let key = || owner_key::load_or_make(&home, || unreachable!("the key has no passphrase"));
        let record = Record::require(&home, &name).unwrap();
        let mut enclave = Enclave::new(&home, &name, record, key).unwrap();
        enclave.switchless = switchless;
        enclave.open(Opening::Never).unwrap()
    }

    /// Unpacks the shop release, which has its own ERTS, into `shop/`. Gives its tarball.
    pub fn unpack_shop(&self) -> String {
        let tarball = donjon_tests::release("shop-debian-erts");
        std::fs::create_dir(self.machine.path("shop")).unwrap();
        run(self.program("tar").args(["-xzf", &tarball, "-C", "shop"]));
        tarball
    }
}
