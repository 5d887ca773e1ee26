//! A machine for one group of benchmarks, with the Erlang modules compiled on it.

use std::process::Command;

use donjon_tests::{Machine, Outcome, Platform};

use crate::figure::Target;
use crate::node::Inside;

const MODULES: [(&str, &str); 5] = [
    ("bench_disk.erl", include_str!("../erlang/bench_disk.erl")),
    ("bench_dist.erl", include_str!("../erlang/bench_dist.erl")),
    ("bench_hello.erl", include_str!("../erlang/bench_hello.erl")),
    ("bench_peer.erl", include_str!("../erlang/bench_peer.erl")),
    ("bench_work.erl", include_str!("../erlang/bench_work.erl")),
];

pub struct Rig {
    pub machine: Machine,
    pub platform: Platform,
    pub quick: bool,
}

impl Rig {
    pub fn new(platform: Platform, quick: bool) -> Self {
        let rig = Self { machine: Machine::default(), platform, quick };
        let sources = MODULES.map(|(name, source)| rig.machine.file(name, source));
        run(rig.program("erlc").args(sources));
        rig
    }

    pub fn heading(&self, title: &str) {
        let platform = match self.platform {
            Platform::Process => "process, simulated evidence",
            Platform::Gramine => "sgx under gramine-direct, simulated evidence",
            Platform::Hardware => "sgx, hardware evidence",
        };
        println!("\n{title} ({platform})");
    }

    /// The targets are set for `process`. Other platforms are only reported.
    pub fn target(&self, ratio: f64) -> Target {
        if self.platform == Platform::Process { Target::Ratio(ratio) } else { Target::None }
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
        let platform: &[&str] = match self.platform {
            Platform::Process => &["--platform", "process"],
            Platform::Gramine => &["--platform", "sgx", "--simulate"],
            Platform::Hardware => &["--platform", "sgx"],
        };
        self.machine.donjon(&[&[subcommand], platform, arguments].concat()).ok()
    }

    pub fn start(&self, name: &str, options: &[&str]) {
        self.launch("start", &[&["beam", "--name", name], options].concat());
    }

    /// Starts an enclave, and gives it the modules.
    pub fn enclave(&self, name: &str, options: &[&str]) -> Inside {
        self.start(name, options);
        self.load(name)
    }

    pub fn load(&self, name: &str) -> Inside {
        self.machine.donjon(&["deploy", name, "bench_work.beam", "bench_disk.beam"]).ok();
        Inside::open(&self.machine, name)
    }

    /// Unpacks the shop release, which has its own ERTS, into `shop/`. Gives its tarball.
    pub fn unpack_shop(&self) -> String {
        let tarball = donjon_tests::release("shop-debian-erts").expect("the releases are built");
        std::fs::create_dir(self.machine.path("shop")).unwrap();
        run(self.program("tar").args(["-xzf", &tarball, "-C", "shop"]));
        tarball
    }
}

pub fn run(command: &mut Command) -> String {
    Outcome::of(command, b"").ok()
}

/// The number in a line of a file such as `/proc/PID/status`, while the file is there.
pub fn proc_field(path: &str, field: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}
