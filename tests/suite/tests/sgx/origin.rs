//! State does not pass between hardware and a simulated platform, but by the owner's own word.

use std::fs;
use std::path::PathBuf;

use donjon_protocol::crypto::Nonce;
use donjon_protocol::state::{Mark, Protection, StoreKey};
use donjon_tests::{Daemon, Machine, free_port};

use crate::disk;
use crate::rig::{NAME, Rig, SECRET};
use crate::stand_in::PROCESSOR;

fn sealed_of(machine: &Machine) -> PathBuf {
    machine.home().join("enclaves").join(NAME).join("sealed")
}

fn connected() -> Rig {
    let rig = Rig::new();
    rig.connect(&rig.intel.policy_line()).ok();
    rig.deploy().ok();
    rig
}

/// Puts the state under the owner's key for `salt`, and gives that folder to the enclave.
fn rekey(rig: &Rig, salt: Nonce) {
    let derive = |salt| StoreKey::derive(&rig.owner.owner_key(), &NAME.parse().unwrap(), salt);
    rig.host.stop();
    disk::with_store(&rig.host.sealed(), &rig.host.identity, |sealed| {
        let store = sealed.open(derive(sealed.salt()).key).unwrap();
        store.rekey(&rig.host.identity, &derive(salt), None).unwrap();
    });
    rig.host.boot(PROCESSOR);
}

/// As 0.1.0 would have left it.
fn make_mark_early(rig: &Rig) {
    let path = rig.owner.home().join("enclaves").join(NAME).join("mark");
    let mark: Mark = donjon_local_files::load(&path).unwrap().unwrap();
    donjon_local_files::save(&path, &Mark { salt: None, ..mark }).unwrap();
}

/// The host of a simulated `safe` keeps its state, and offers it to the hardware one that follows.
fn after_a_simulated_namesake() -> Rig {
    let owner = Machine::default();
    owner.line("start beam --name safe --platform process").ok();
    owner.line("grant safe intruder --allow call:keeper:* --out token").ok();
    owner.line("stop safe").ok();
    let kept = PathBuf::from(owner.path("kept"));
    disk::copy(&sealed_of(&owner), &kept);
    owner.line("rm safe").ok();

    let rig = Rig::of(owner, "");
    rig.host.stop();
    disk::copy(&kept, &rig.host.sealed());
    rig.host.boot(PROCESSOR);
    rig
}

#[test]
fn hardware_opens_no_state_that_a_simulated_platform_made() {
    let rig = after_a_simulated_namesake();
    let refused = rig.connect(&rig.intel.policy_line()).fails(3, "on a simulated platform");
    assert!(!refused.stderr.contains("--restore"), "{refused:?}");
    for options in ["", " --restore", " --restore --made-on hardware"] {
        rig.line(&format!("unlock safe{options}")).fails(3, "on a simulated platform");
    }

    // The host knows the simulated key, and puts a salt for hardware beside it.
    rig.host.stop();
    disk::with_store(&rig.host.sealed(), &rig.host.identity, |sealed| {
        let known = StoreKey::derive(&rig.owner.owner_key(), &NAME.parse().unwrap(), sealed.salt());
        let mut salt = known.salt;
        salt.0[..6].copy_from_slice(&Protection::TestRoot.random_salt().0[..6]);
        let store = sealed.open(known.key.clone()).unwrap();
        store.rekey(&rig.host.identity, &StoreKey { salt, ..known }, None).unwrap();
    });
    rig.host.boot(PROCESSOR);
    rig.line("unlock safe --restore").fails(3, "not sealed under this enclave's key");
}

#[test]
fn hardware_opens_no_state_from_debug_mode() {
    let mut rig = Rig::new();
    let good = rig.intel.clone();
    rig.become_platform(&good.clone().debug(), crate::stand_in::MRENCLAVE);
    rig.connect(&(good.policy_line() + "allow_debug = true")).ok();
    rig.become_platform(&good, crate::stand_in::MRENCLAVE);
    rig.host.boot(crate::stand_in::Processor { secret: [2; 16], ..PROCESSOR });
    rig.line("unlock safe").fails(3, "in debug mode");
}

#[test]
fn state_of_0_1_0_opens_on_hardware_by_its_mark_or_the_owners_word() {
    let rig = connected();
    rekey(&rig, Nonce([7; 16]));
    // Once a newer image has run, even state that includes the mark has no reason for that form.
    rig.line("unlock safe").fails(3, "--made-on hardware");
    make_mark_early(&rig);
    rig.line("unlock safe").ok();
    assert_eq!(rig.secret().json(), SECRET);
    rig.host.stop();
    let salt = disk::with_store(&rig.host.sealed(), &rig.host.identity, |it| it.salt());
    assert_eq!(Protection::of(&salt), Some(Protection::TestRoot));

    rekey(&rig, Nonce([8; 16]));
    rig.line("unlock safe --restore").fails(3, "--made-on hardware");
    rig.line("unlock safe --restore --made-on simulated").fails(3, "on a simulated platform");
    rig.line("unlock safe --restore --made-on hardware").ok();
    assert_eq!(rig.secret().json(), SECRET);
}

#[test]
fn state_that_a_simulated_host_forged_with_a_key_of_0_1_0_is_refused() {
    let rig = after_a_simulated_namesake();
    rekey(&rig, Nonce([7; 16]));
    let forged = PathBuf::from(rig.owner.path("forged"));
    disk::copy(&rig.host.sealed(), &forged);
    rig.connect(&rig.intel.policy_line()).fails(3, "could have forged");
    rig.line("unlock safe --restore").fails(3, "could have forged");

    // Nor does it pass for the state of a hardware enclave that 0.1.0 has started.
    rig.host.stop();
    fs::remove_dir_all(rig.host.sealed()).unwrap();
    rig.host.boot(PROCESSOR);
    rig.line("unlock safe").ok();
    make_mark_early(&rig);
    rig.host.stop();
    disk::copy(&forged, &rig.host.sealed());
    rig.host.boot(PROCESSOR);
    rig.line("unlock safe").fails(3, "another enclave of this name");
    rig.line("unlock safe --restore").fails(3, "could have forged");
}

/// Runs the bundle `moved` over a copy of the hardware's state.
fn simulated_host(rig: &Rig) -> (Daemon, Machine) {
    let (host, address) = (Machine::default(), format!("127.0.0.1:{}", free_port()));
    rig.host.stop();
    disk::copy(&rig.host.sealed(), &sealed_of(&host));
    let daemon = host.daemon(&["launch", &rig.owner.path("moved"), "--listen", &address]);
    rig.line(&format!("connect safe {address} --trust-simulated {}", host.host_key()));
    (daemon, host)
}

#[test]
fn leaving_hardware_takes_an_option_and_is_for_good() {
    let rig = connected();
    for command in ["upgrade safe --platform process", "pack beam --name safe --platform process"] {
        rig.line(&format!("{command} --out moved")).fails(1, "--expose-secrets");
    }
    rig.line("upgrade safe --simulate --out moved").fails(1, "--expose-secrets");
    rig.line("upgrade safe --platform process --on 127.0.0.1:1").fails(1, "--expose-secrets");
    rig.line("unlock safe --expose-secrets").fails(1, "nothing to expose");
    assert_eq!(rig.secret().json(), SECRET);

    rig.line("upgrade safe --platform process --expose-secrets --out moved").ok();
    // Until a key has left, the hardware goes on.
    assert_eq!(rig.secret().json(), SECRET);
    assert!(!rig.owner.home().join("exposed/safe").exists());
    let host = simulated_host(&rig);
    rig.line("unlock safe").ok();
    assert_eq!(rig.secret().json(), SECRET);
    drop(host);

    // That host has seen a key of the hardware's, and could forge a backup under it.
    rig.line("rm safe --forget").ok();
    rig.line("pack beam --name safe --platform sgx --out b").fails(3, "choose another name");
}

#[test]
fn a_simulated_namesake_gets_no_key_to_the_state_of_hardware() {
    let rig = connected();
    rig.line("rm safe --forget").ok();
    rig.line("pack beam --name safe --platform process --out moved").ok();
    let _host = simulated_host(&rig);
    rig.line("unlock safe --restore").fails(3, "--expose-secrets");
    rig.line("unlock safe --restore --expose-secrets").ok();
    assert_eq!(rig.secret().json(), SECRET);
}
