//! A host that runs something other than what the owner packed gets no more than a handshake.

use std::fs::{self, File};
use std::io::Read;

use donjon_host::bundle::{IMAGE, PROGRAM};
use donjon_local_files::Home;
use donjon_protocol::evidence::{EvidenceKind, Tee};
use donjon_session::record::Record;
use donjon_test_needs::needs;
use donjon_tests::{
    Daemon, Machine, Outcome, Platform, enclaves_of, eventually, free_port, platform, signal,
};

use crate::tap::Tap;

/// An owner who has attested the genuine `prod` at the tap's address.
struct Rig {
    launcher: Option<Daemon>,
    owner: Machine,
    host: Machine,
    tap: Tap,
    /// The bytes that a client sends to get the evidence.
    handshake: usize,
}

fn pack(owner: &Machine, name: &str) -> String {
    owner.donjon(&["pack", "beam", "--name", name, "--out", name]).ok();
    owner.path(name)
}

impl Rig {
    fn new() -> Self {
        let (owner, host, tap) = (Machine::default(), Machine::default(), Tap::start());
        owner.file("secret.erl", "-module(secret).");
        let mut rig = Self { launcher: None, owner, host, tap, handshake: 0 };
        rig.launch(&pack(&rig.owner, "prod"), "prod");
        rig.connect(&["--trust-simulated", &rig.host.host_key()]).ok();
        let attest = || rig.owner.donjon(&["attest", "prod", "--out", "evidence"]).ok();
        rig.handshake = rig.tap.sent_by(attest);
        assert!(rig.tap.sent_by(|| rig.deploy().ok()) > rig.handshake);
        rig
    }

    /// Gives the launcher's own address.
    fn launch(&mut self, bundle: &str, name: &str) -> String {
        self.launcher.take().map(Daemon::terminate);
        donjon_local_files::remove_folder(&self.host.home().join("enclaves")).unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        self.launcher = Some(self.host.daemon(&["launch", bundle, "--listen", &address]));
        self.tap.lead_to(&address, name);
        address
    }

    fn connect(&self, options: &[&str]) -> Outcome {
        self.owner.donjon(&[&["connect", "prod", &self.tap.address], options].concat())
    }

    fn deploy(&self) -> Outcome {
        self.owner.donjon(&["deploy", "prod", "secret.erl"])
    }

    #[track_caller]
    fn is_refused(&self, words: &str) {
        let call = || self.owner.donjon(&["call", "prod", "erlang:abs", "1"]);
        for command in [&|| self.connect(&[]), &|| self.deploy(), &call] as [&dyn Fn() -> _; 3] {
            assert_eq!(self.tap.sent_by(|| command().fails(3, words)), self.handshake);
        }
    }

    /// The genuine bundle, with a byte added to one file, which still works.
    fn changed(&self, file: &str) -> String {
        let mut genuine = tar::Archive::new(File::open(self.owner.path("prod")).unwrap());
        let mut changed = tar::Builder::new(File::create(self.host.path("changed")).unwrap());
        for mut entry in genuine.entries().unwrap().map(Result::unwrap) {
            let (path, mut bytes) = (entry.path().unwrap().into_owned(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            bytes.extend(path.ends_with(file).then_some(0));
            let mut header = entry.header().clone();
            header.set_size(bytes.len() as u64);
            changed.append_data(&mut header, path, &bytes[..]).unwrap();
        }
        changed.finish().unwrap();
        self.host.path("changed")
    }
}

#[needs(simulation)]
#[test]
fn a_changed_image_or_runtime_is_refused() {
    // There the processor does not start what differs from the signed manifest.
    let [image, runtime] = match platform() {
        Platform::Process | Platform::Vm => ["core", "beam.smp"],
        _ => [IMAGE, PROGRAM],
    };
    let mut rig = Rig::new();
    let trees = fs::read_dir(rig.host.home().join("cache/trees")).unwrap();
    let cached = trees.last().unwrap().unwrap().path().join("root").join(image);
    let draft = rig.host.file("draft", [fs::read(&cached).unwrap(), vec![0]].concat());
    fs::set_permissions(&draft, fs::metadata(&cached).unwrap().permissions()).unwrap();
    fs::rename(draft, cached).unwrap();
    let launcher = rig.launcher.as_ref().unwrap().pid();
    let genuine = enclaves_of(launcher)[0];
    signal(genuine, "KILL");
    eventually("it restarts", || enclaves_of(launcher).into_iter().find(|pid| *pid != genuine));
    rig.is_refused("its image or runtime has other bytes");

    for file in [image, runtime] {
        rig.launch(&rig.changed(file), "prod");
        rig.is_refused("its image or runtime has other bytes");
    }
}

#[test]
fn another_name_or_owner_is_refused() {
    let mut rig = Rig::new();
    let strangers = pack(&rig.host, "prod");
    for (bundle, name, words) in [
        (pack(&rig.owner, "test"), "test", "its name is test, not prod".into()),
        (strangers, "prod", format!("its owner is {}", rig.host.whoami())),
    ] {
        let address = rig.launch(&bundle, name);
        rig.is_refused(&words);
        // An honest launcher, asked for an enclave that it does not have.
        rig.owner.donjon(&["connect", "prod", &address]).fails(3, "");
    }
}

#[needs(simulation)]
#[test]
fn simulated_evidence_is_refused_from_another_host_and_where_hardware_is_expected() {
    let mut rig = Rig::new();
    let (home, name) = (Home::at(&rig.owner.home()).unwrap(), "prod".parse().unwrap());
    let genuine = Record::require(&home, &name).unwrap();

    let policy = rig.owner.file("policy.toml", format!("machines = ['{}']", "4d".repeat(16)));
    let options = ["--policy", &policy, "--trust-simulated", &rig.host.host_key()];
    let refused = || rig.connect(&options).fails(3, "hardware evidence is required");
    assert_eq!(rig.tap.sent_by(refused), rig.handshake);

    let mut for_hardware = genuine.clone();
    for_hardware.packed.as_mut().unwrap().evidence = EvidenceKind::Hardware(Tee::Sgx);
    for_hardware.save(&home, &name).unwrap();
    rig.is_refused("hardware evidence is required");
    genuine.save(&home, &name).unwrap();
    rig.deploy().ok();

    fs::remove_file(rig.host.home().join("host.key")).unwrap();
    rig.launch(&rig.owner.path("prod"), "prod");
    rig.is_refused("a host that is not trusted");
    rig.is_refused(&rig.host.host_key());
}

#[needs(no_sgx_device)]
#[test]
fn a_run_on_sgx_does_not_fall_back_to_a_process() {
    let machine = Machine::default();
    machine.file("hi.erl", "-module(hi). -export([main/1]). main(_) -> io:put_chars(\"hi\").");
    assert_eq!(machine.donjon(&["run", "hi.erl"]).ok(), "hi");
    let outcome = machine.donjon(&["run", "--platform", "sgx", "hi.erl"]).fails(1, "");
    assert!(outcome.stderr.to_lowercase().contains("sgx") && outcome.stdout.is_empty());
}

#[test]
fn a_host_that_only_the_policy_names_takes_orders() {
    let (owner, host) = (Machine::default(), Machine::default());
    let address = format!("127.0.0.1:{}", free_port());
    owner.line("pack lua --name app --out bundle").ok();
    let _launcher = host.daemon(&["launch", &owner.path("bundle"), "--listen", &address]);
    owner.file("policy.toml", format!("simulated_hosts = ['{}']", host.host_key()));
    owner.line(&format!("connect app {address} --policy policy.toml")).ok();
    owner.line("stop app").ok();
}
