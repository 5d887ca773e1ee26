//! The enclave and its coordinator are killed under load, and the owner never helps.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use donjon_admin::Opening;
use donjon_session::Value;
use donjon_tests::{Machine, Random, eventually};

use crate::rig::Rig;

const WRITERS: usize = 3;

/// Each new balance must be above all that were acknowledged before its call began.
fn add_until(caller: &Machine, acknowledged: &AtomicU64, is_done: &AtomicBool) {
    while !is_done.load(SeqCst) {
        let Ok(mut session) = caller.enclave_named("bank").open(Opening::Never) else {
            std::thread::sleep(Duration::from_millis(20));
            continue;
        };
        let mut before = acknowledged.load(SeqCst);
        while !is_done.load(SeqCst)
            && let Ok((balance, _)) = session.call("add", Vec::new(), false)
        {
            let Value::Integer(balance) = balance else { panic!("{balance:?}") };
            let balance = u64::try_from(balance).unwrap();
            assert!(balance > before, "{before} was acknowledged, and the next is {balance}");
            before = acknowledged.fetch_max(balance, SeqCst).max(balance);
        }
    }
}

struct EndOnDrop<'a>(&'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn kill_under_load(kills: usize) {
    let (mut rig, mut random) = (Rig::enrolled(), Random(21));
    let (acknowledged, is_done, bundle) =
        (AtomicU64::new(1), AtomicBool::new(false), rig.owner.path("bundle"));
    let Rig { host, coordinator, caller, .. } = &mut rig;
    std::thread::scope(|scope| {
        let (_end, work) = (EndOnDrop(&is_done), || add_until(caller, &acknowledged, &is_done));
        let writers = [(); WRITERS].map(|()| scope.spawn(work));
        for _ in 0..kills {
            match random.below(5) {
                0 | 1 => coordinator.start(),
                _ => host.launch(&bundle),
            }
            // Some kills hit a boot, and the others come once writes go through again.
            let before = acknowledged.load(SeqCst);
            if random.below(3) > 0 {
                eventually("it recovers", || {
                    assert!(!writers.iter().any(|it| it.is_finished()));
                    (acknowledged.load(SeqCst) > before + WRITERS as u64).then_some(())
                });
            }
            std::thread::sleep(Duration::from_micros(random.below(20_000) as u64));
        }
    });
    let acknowledged = acknowledged.into_inner();
    println!("{kills} kills, {acknowledged} acknowledged writes");
    rig.host.await_state("running");
    assert!(rig.add() > acknowledged);
    // The owner's mark is from before all those boots.
    rig.owner.line("call bank balance").ok();
}

#[test]
fn kills_of_enclave_and_coordinator_lose_nothing() {
    kill_under_load(12);
}

#[test]
#[ignore = "a soak test"]
fn soak_a_thousand_kills_of_enclave_and_coordinator_lose_nothing() {
    kill_under_load(1000);
}
