//! A program does an owner's work through the library, and the command then finds what it left.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, bail};
use donjon_admin::owner_key::Passphrase;
use donjon_local_files::Home;
use donjon_owner::deploy::{Changes, deploy};
use donjon_owner::options::{HostOptions, LaunchOptions};
use donjon_owner::{Console, Owner, UsageError, lifecycle};
use donjon_protocol::identity::{Kind, Name};
use donjon_session::Attested;
use donjon_tests::{Machine, executable};

/// Keeps what is announced, and has nobody to ask.
#[derive(Clone, Default)]
struct Unattended(Rc<RefCell<Vec<String>>>);

impl Console for Unattended {
    fn notice(&self, _: &str) {}

    fn announce(&self, name: &Name, event: &str, attested: &Attested, _: bool) -> Result<()> {
        self.0.borrow_mut().push(format!("{name} {event}, {}", attested.proof.kind()));
        Ok(())
    }

    fn progress(&self, _: &'static str) -> Box<dyn FnMut(u64, u64)> {
        Box::new(|_, _| {})
    }

    fn while_waiting(&self, _: &(dyn Fn() -> String + Sync), work: &mut dyn FnMut()) {
        work();
    }

    fn can_ask(&self) -> bool {
        false
    }

    fn confirm(&self, _: &str) -> Result<()> {
        bail!("nobody is there")
    }

    fn passphrase(&self) -> Result<Passphrase> {
        bail!("nobody is there")
    }
}

fn owner_of(machine: &Machine) -> (Owner, Unattended) {
    let console = Unattended::default();
    (Owner::new(Home::at(&machine.home()).unwrap(), executable(), console.clone()), console)
}

#[test]
fn a_program_starts_deploys_to_and_upgrades_an_enclave() {
    let machine = Machine::default();
    let ((owner, console), name) = (owner_of(&machine), "adder".parse().unwrap());
    let (launch, host) = (LaunchOptions::default(), HostOptions::default());
    lifecycle::start(&owner, Kind::Lua, &name, &launch, &host).unwrap();
    let code = machine.file("adder.lua", "return { add = function(a, b) return a + b end }");
    deploy(&owner, &name, &Changes::default(), &[PathBuf::from(code)]).unwrap();
    let larger = LaunchOptions { memory: Some(2 << 30), ..launch };
    lifecycle::upgrade(&owner, &name, &larger, &host, None).unwrap();

    assert_eq!(machine.line("call adder add 2 3").ok(), "5");
    assert_eq!(machine.line("status adder --json").json()["memory_limit"], 2u64 << 30);
    assert_eq!(
        *console.0.borrow(),
        ["adder is running, simulated", "adder is upgraded, simulated"]
    );
}

#[test]
fn a_program_packs_what_the_command_measures() {
    let machine = Machine::default();
    let ((owner, _), name) = (owner_of(&machine), "store".parse().unwrap());
    let out = machine.path("bundle");
    let out = lifecycle::PackOutputs { bundle: Some(Path::new(&out)), disk: None };
    let pack = |launch| lifecycle::pack(&owner, Some(Kind::Keys), &name, &launch, &out);
    let packed = pack(LaunchOptions::default()).unwrap().packed.unwrap();
    assert_eq!(machine.line("measure bundle").ok(), hex::encode(&**packed.measurement));

    let refusal = pack(LaunchOptions { cpus: Some(2), ..LaunchOptions::default() }).unwrap_err();
    assert!(refusal.is::<UsageError>(), "{refusal:#}");
}
