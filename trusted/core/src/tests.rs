//! The parts of the core, without a launcher, a platform or a workload.

use donjon_protocol::crypto::{Nonce, Secret};
use donjon_protocol::deploy::{DataAfterFailure, Plan};
use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::grant::Grant;
use donjon_protocol::identity::{Identity, Kind, Unlock};
use donjon_protocol::session::Unlocking;
use donjon_protocol::state::StoreKey;
use donjon_protocol::workload::Contents;
use donjon_store::Store;

use crate::access::Principal;
use crate::boot::BootPlan;
use crate::deploy::{DeployLedger, Proposal, Trial};
use crate::state::CoreState;
use crate::testing::{FakeLauncher, identity};
use crate::{Core, Deployment};

const STORE_KEY: [u8; 32] = [1; 32];

fn unlock(core: &Core, key: [u8; 32]) -> Result<(), Fault> {
    let fresh = StoreKey { salt: Nonce::random(), key: Secret(key) };
    let keys =
        Unlocking { current: Some(Secret(key)), fresh, seen: None, restored: None, recorded: None };
    core.unlocker.by_owner(keys).and_then(|()| core.state.wait_until_booted())
}

/// A core with a new store, whose first boot has ended.
fn first_start(launcher: &FakeLauncher, identity: Identity) -> (&'static Core, &'static Store) {
    let core = launcher.core(identity);
    core.unlocker.unattended();
    assert!(matches!(core.state.current(), CoreState::Empty));
    unlock(core, STORE_KEY).unwrap();
    (core, core.state.store().unwrap())
}

#[test]
fn the_sealing_key_brings_back_the_grants_after_a_kill() {
    let launcher = FakeLauncher::start();
    let identity = Identity { unlock: Unlock::Platform, ..identity(Kind::Keys) };
    let (first, store) = first_start(&launcher, identity.clone());
    let key = Secret::random().public_key();
    let grant = Grant { caller: "web".parse().unwrap(), key, permits: Vec::new() };
    first.callers.grant(store, grant).unwrap();

    let second = launcher.core(identity);
    assert!(matches!(second.callers.access.identify(key), Principal::Stranger(_)));
    second.unlocker.unattended();
    second.state.wait_until_booted().unwrap();
    assert_eq!(second.callers.access.identify(key).name(), "web");
    assert!(second.state.history.last_cause().contains("was killed"));
    assert_eq!(second.deployer.report().unwrap().restarts, 1);
}

#[test]
fn a_store_that_waits_for_its_owner_opens_only_with_its_key() {
    let (launcher, identity) = (FakeLauncher::start(), identity(Kind::Keys));
    first_start(&launcher, identity.clone());

    let core = launcher.core(identity);
    core.unlocker.unattended();
    assert_eq!(unlock(core, [2; 32]).unwrap_err().kind, FaultKind::State);
    let fault = core.state.wait_until_booted().unwrap_err();
    assert!(fault.message.contains("it waits for its owner at each boot"), "{fault}");
    unlock(core, STORE_KEY).unwrap();
}

#[test]
fn an_image_is_refused_the_jobs_that_it_does_not_do() {
    let launcher = FakeLauncher::start();
    let image = launcher.core(identity(Kind::Keys)).image;
    assert_eq!(image.loader().err(), Some(Fault::failed("a keys enclave takes no code")));
    assert_eq!(image.runner().err(), Some(Fault::failed("a keys enclave runs no program")));
}

#[test]
fn three_early_crashes_in_a_row_are_a_crash_loop() {
    let launcher = FakeLauncher::start();
    let history = launcher.core(identity(Kind::Lua)).state.history;
    let loops_after = |was_asked| {
        history.note_up();
        history.note_exit("it ended", was_asked, false);
        history.is_crash_looping()
    };
    let exits = [false, false, true, false, false, false];
    assert_eq!(exits.map(loops_after), [false, false, false, false, false, true]);
    assert_eq!(history.report().restarts, 5);
}

/// Plans a boot as a core does that finds deployment 2 on trial in place of deployment 1. Returns
/// the deployment that is brought up, and what the owner is told of the data.
fn after_interrupted_trial(data: Option<u32>) -> (u64, DataAfterFailure) {
    let launcher = FakeLauncher::start();
    let (core, store) = first_start(&launcher, identity(Kind::Keys));
    let layers = |id| vec![Deployment { id, contents: Contents::default() }];
    let plan = Plan::default();
    let proposal =
        Proposal { id: 2, layers: layers(2), plan, is_other_release: true, data, is_staged: false };
    let trial = Trial { proposal, snapshot: None, began: 0, is_exposed: true };
    DeployLedger::edit(store, |ledger, _| {
        (ledger.current, ledger.trial) = (layers(1), Some(trial));
        Ok(())
    })
    .unwrap();

    let Ok(BootPlan::Resume(resumed)) = core.supervision.booter.plan(store) else {
        panic!("the trial goes on");
    };
    assert!(!core.deployed.is_on_trial());
    let outcome = DeployLedger::read(store).unwrap().verdict.unwrap();
    assert_eq!(outcome.deployment, 2);
    (resumed[0].id, outcome.failure.unwrap().1)
}

#[test]
fn an_interrupted_trial_gives_way_to_the_earlier_deployment() {
    assert!(matches!(after_interrupted_trial(None), (1, DataAfterFailure::Kept)));
}

#[test]
fn an_interrupted_rollback_stands_once_its_data_has_been_seen() {
    assert!(matches!(after_interrupted_trial(Some(1)), (2, DataAfterFailure::RolledBack)));
}
