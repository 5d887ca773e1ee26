//! State does not pass between hardware and a simulated platform, but by the owner's own word.

use std::fs;
use std::path::PathBuf;

use donjon_protocol::crypto::Nonce;
use donjon_protocol::state::{Mark, Protection, StoreKey};
use donjon_tests::{Daemon, Machine, free_port};

use crate::disk;
use crate::scene::{NAME, SECRET, Scene};
use crate::stand_in::PROCESSOR;

fn sealed_of(machine: &Machine) -> PathBuf {
    machine.home().join("enclaves").join(NAME).join("sealed")
}

fn connected() -> Scene {
    let scene = Scene::new();
    scene.connect(&scene.intel.policy_line()).ok();
    scene.deploy().ok();
    scene
}

/// Puts the state under the owner's key for `salt`, and gives that folder to the enclave.
fn rekey(scene: &Scene, salt: Nonce) {
    let derive = |salt| StoreKey::derive(&scene.owner.owner_key(), &NAME.parse().unwrap(), salt);
    scene.host.stop();
    disk::with_store(&scene.host.sealed(), &scene.host.identity, |sealed| {
        let store = sealed.open(derive(sealed.salt()).key).unwrap();
        store.rekey(&scene.host.identity, &derive(salt), None).unwrap();
    });
    scene.host.boot(PROCESSOR);
}

/// As 0.1.0 would have left it.
fn make_mark_early(scene: &Scene) {
    let path = scene.owner.home().join("enclaves").join(NAME).join("mark");
    let mark: Mark = donjon_local_files::load(&path).unwrap().unwrap();
    donjon_local_files::save(&path, &Mark { salt: None, ..mark }).unwrap();
}

/// The host of a simulated `safe` keeps its state, and offers it to the hardware one that follows.
fn after_a_simulated_namesake() -> Scene {
    let owner = Machine::default();
    owner.line("start beam --name safe --platform process").ok();
    owner.line("grant safe intruder --allow call:keeper:* --out token").ok();
    owner.line("stop safe").ok();
    let kept = PathBuf::from(owner.path("kept"));
    disk::copy(&sealed_of(&owner), &kept);
    owner.line("rm safe").ok();

    let scene = Scene::of(owner, "");
    scene.host.stop();
    disk::copy(&kept, &scene.host.sealed());
    scene.host.boot(PROCESSOR);
    scene
}

#[test]
fn hardware_opens_no_state_that_a_simulated_platform_made() {
    let scene = after_a_simulated_namesake();
    let refused = scene.connect(&scene.intel.policy_line()).fails(3, "on a simulated platform");
    assert!(!refused.stderr.contains("--restore"), "{refused:?}");
    for options in ["", " --restore", " --restore --made-on hardware"] {
        scene.line(&format!("unlock safe{options}")).fails(3, "on a simulated platform");
    }

    // The host knows the simulated key, and puts a salt for hardware beside it.
    scene.host.stop();
    disk::with_store(&scene.host.sealed(), &scene.host.identity, |sealed| {
        let known =
            StoreKey::derive(&scene.owner.owner_key(), &NAME.parse().unwrap(), sealed.salt());
        let mut salt = known.salt;
        salt.0[..6].copy_from_slice(&Protection::TestRoot.random_salt().0[..6]);
        let store = sealed.open(known.key.clone()).unwrap();
        store.rekey(&scene.host.identity, &StoreKey { salt, ..known }, None).unwrap();
    });
    scene.host.boot(PROCESSOR);
    scene.line("unlock safe --restore").fails(3, "not sealed under this enclave's key");
}

#[test]
fn hardware_opens_no_state_from_debug_mode() {
    let mut scene = Scene::new();
    let good = scene.intel.clone();
    scene.become_platform(&good.clone().debug(), crate::stand_in::MRENCLAVE);
    scene.connect(&(good.policy_line() + "allow_debug = true")).ok();
    scene.become_platform(&good, crate::stand_in::MRENCLAVE);
    scene.host.boot(crate::stand_in::Processor { secret: [2; 16], ..PROCESSOR });
    scene.line("unlock safe").fails(3, "in debug mode");
}

#[test]
fn state_of_0_1_0_opens_on_hardware_by_its_mark_or_the_owners_word() {
    let scene = connected();
    rekey(&scene, Nonce([7; 16]));
    // Once a newer image has run, even state that includes the mark has no reason for that form.
    scene.line("unlock safe").fails(3, "--made-on hardware");
    make_mark_early(&scene);
    scene.line("unlock safe").ok();
    assert_eq!(scene.secret().json(), SECRET);
    scene.host.stop();
    let salt = disk::with_store(&scene.host.sealed(), &scene.host.identity, |it| it.salt());
    assert_eq!(Protection::of(&salt), Some(Protection::TestRoot));

    rekey(&scene, Nonce([8; 16]));
    scene.line("unlock safe --restore").fails(3, "--made-on hardware");
    scene.line("unlock safe --restore --made-on simulated").fails(3, "on a simulated platform");
    scene.line("unlock safe --restore --made-on hardware").ok();
    assert_eq!(scene.secret().json(), SECRET);
}

#[test]
fn state_that_a_simulated_host_forged_with_a_key_of_0_1_0_is_refused() {
    let scene = after_a_simulated_namesake();
    rekey(&scene, Nonce([7; 16]));
    let forged = PathBuf::from(scene.owner.path("forged"));
    disk::copy(&scene.host.sealed(), &forged);
    scene.connect(&scene.intel.policy_line()).fails(3, "could have forged");
    scene.line("unlock safe --restore").fails(3, "could have forged");

    // Nor does it pass for the state of a hardware enclave that 0.1.0 has started.
    scene.host.stop();
    fs::remove_dir_all(scene.host.sealed()).unwrap();
    scene.host.boot(PROCESSOR);
    scene.line("unlock safe").ok();
    make_mark_early(&scene);
    scene.host.stop();
    disk::copy(&forged, &scene.host.sealed());
    scene.host.boot(PROCESSOR);
    scene.line("unlock safe").fails(3, "another enclave of this name");
    scene.line("unlock safe --restore").fails(3, "could have forged");
}

/// Runs the bundle `moved` over a copy of the hardware's state.
fn simulated_host(scene: &Scene) -> (Daemon, Machine) {
    let (host, address) = (Machine::default(), format!("127.0.0.1:{}", free_port()));
    scene.host.stop();
    disk::copy(&scene.host.sealed(), &sealed_of(&host));
    let daemon = host.daemon(&["launch", &scene.owner.path("moved"), "--listen", &address]);
    scene.line(&format!("connect safe {address} --trust-simulated {}", host.host_key()));
    (daemon, host)
}

#[test]
fn leaving_hardware_takes_an_option_and_is_for_good() {
    let scene = connected();
    for command in ["upgrade safe --platform process", "pack beam --name safe --platform process"] {
        scene.line(&format!("{command} --out moved")).fails(1, "--expose-secrets");
    }
    scene.line("upgrade safe --simulate --out moved").fails(1, "--expose-secrets");
    scene.line("upgrade safe --platform process --on 127.0.0.1:1").fails(1, "--expose-secrets");
    scene.line("unlock safe --expose-secrets").fails(1, "nothing to expose");
    assert_eq!(scene.secret().json(), SECRET);

    scene.line("upgrade safe --platform process --expose-secrets --out moved").ok();
    // Until a key has left, the hardware goes on.
    assert_eq!(scene.secret().json(), SECRET);
    assert!(!scene.owner.home().join("exposed/safe").exists());
    let host = simulated_host(&scene);
    scene.line("unlock safe").ok();
    assert_eq!(scene.secret().json(), SECRET);
    drop(host);

    // That host has seen a key of the hardware's, and could forge a backup under it.
    scene.line("rm safe --forget").ok();
    scene.line("pack beam --name safe --platform sgx --out b").fails(3, "choose another name");
}

#[test]
fn a_simulated_namesake_gets_no_key_to_the_state_of_hardware() {
    let scene = connected();
    scene.line("rm safe --forget").ok();
    scene.line("pack beam --name safe --platform process --out moved").ok();
    let _host = simulated_host(&scene);
    scene.line("unlock safe --restore").fails(3, "--expose-secrets");
    scene.line("unlock safe --restore --expose-secrets").ok();
    assert_eq!(scene.secret().json(), SECRET);
}
