//! Every image under mixed load and random kills: nothing acknowledged is lost, and nothing grows.
//!
//! `make soak` runs it, as root, since no one else may count an enclave's descriptors.
//! `DONJON_SOAK_SECONDS` sets its length. `DONJON_SOAK_SEED` repeats the choices of an earlier run,
//! though not their timing.

mod caller;
mod changes;
mod deployables;
mod growth;
mod heap;
mod model;
mod owner;
mod run;
mod server;
mod subject;
mod visitor;
mod watch;

use std::time::{Duration, SystemTime};

use donjon_protocol::identity::Kind;
use donjon_test_needs::needs;
use parking_lot::Mutex;

use run::Plan;
use subject::KillMode;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// This process is checked for leaks too, so it does one run at a time.
static TURN: Mutex<()> = Mutex::new(());

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is a whole number, not `{text}`")))
}

/// Gives the faults that the run has found.
fn soak(seconds: u64, kinds: &[Kind], kill_modes: &[KillMode], flaw: Option<&str>) -> Vec<String> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let seed = setting("DONJON_SOAK_SEED").unwrap_or_else(now);
    let _turn = TURN.lock();
    Plan { length: Duration::from_secs(seconds), seed, kinds, kill_modes, flaw }.run()
}

#[needs(root, releases)]
#[test]
#[ignore = "a soak test"]
fn soak_every_image_endures() {
    let kinds = [Kind::Beam, Kind::Lua, Kind::Native, Kind::Keys, Kind::Tls];
    let kill_modes = [KillMode::Never, KillMode::Enclave, KillMode::WithLauncher];
    let seconds = setting("DONJON_SOAK_SECONDS").unwrap_or(3600);
    let faults = soak(seconds, &kinds, &kill_modes, None);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[needs(root, releases)]
#[test]
#[ignore = "a soak test"]
fn soak_a_workload_that_leaks_is_found_out() {
    let faults = soak(80, &[Kind::Native], &[KillMode::Never], Some("LEAKY"));
    for what in ["memory", "heap", "files", "descriptors", "threads", "mappings"] {
        let fault = format!("native spared, workload: {what} grew");
        assert!(faults.iter().any(|it| it.starts_with(&fault)), "{fault}: {faults:#?}");
    }
}

#[needs(root, releases)]
#[test]
#[ignore = "a soak test"]
fn soak_a_workload_that_forgets_is_found_out() {
    let faults = soak(40, &[Kind::Native], &[KillMode::Enclave], Some("FORGETFUL"));
    assert!(faults.iter().any(|it| it.contains("is lost")), "{faults:#?}");
}
