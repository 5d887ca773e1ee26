//! The key store itself: many keys, idleness, and signing while a key is generated.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use donjon_client::record::Record;
use donjon_client::{Enclave, Opening, Session, owner};
use donjon_home::Home;
use donjon_protocol::keys::{KeyType, Scheme};

use super::STEADY;
use crate::figure::{MEGABYTE, Unit, in_turns, print, seconds};
use crate::rig::{Rig, proc_field};

const FEW: i64 = 100;
const MANY: i64 = 100_000;
const IDLE_MEGABYTES: f64 = 15.0;

pub fn measure(rig: &Rig) {
    rig.heading("keys: a store of P-256 keys");
    let (few, many) = (rig.amount(FEW), rig.amount(MANY));
    for (name, count) in [("few", few), ("tenth", many / 10), ("many", many)] {
        rig.launch("start", &["keys", "--name", name]);
        let mut session = open(rig, name);
        for index in 0..count {
            session.generate_key(label(index).as_str(), KeyType::P256).unwrap();
        }
    }

    let (mut large, mut small) = (open(rig, "many"), open(rig, "few"));
    let peer = &format!("{few} keys");
    let times = in_turns(
        rig.rounds(9),
        || find(rig, &mut large, many, few),
        || find(rig, &mut small, few, few),
    );
    print(&format!("find one of {many}"), peer, &times, Unit::Seconds, rig.target(STEADY));
    let times = in_turns(rig.rounds(9), || sign(rig, &mut large), || sign(rig, &mut small));
    print(&format!("sign with one of {many}"), peer, &times, Unit::Seconds, rig.target(STEADY));

    let times = in_turns(rig.rounds(5), || restart(rig, "many"), || restart(rig, "tenth"));
    let peer = &format!("{} keys", many / 10);
    print(&format!("start with {many}"), peer, &times, Unit::Seconds, rig.target(10.0));

    let mut alone = open(rig, "few");
    let times = in_turns(
        rig.rounds(5),
        || sign_while_generating(rig, &mut small),
        || sign(rig, &mut alone),
    );
    print("sign, RSA-4096 being made", "nothing made", &times, Unit::Seconds, rig.target(2.0));
    idle(rig, "few");
}

fn label(index: i64) -> String {
    format!("site-{index}.example.org")
}

fn open(rig: &Rig, name: &str) -> Session {
    let (home, name) = (Home::at(&rig.machine.home()).unwrap(), name.parse().unwrap());
    let key = || owner::load_or_make(&home, || unreachable!("the key has no passphrase"));
    let mut enclave =
        Enclave::new(&home, &name, Record::require(&home, &name).unwrap(), key).unwrap();
    enclave.switchless = true;
    enclave.open(Opening::Never).unwrap()
}

/// Both stores are asked for as many different keys, spread evenly over all that they have.
fn find(rig: &Rig, session: &mut Session, keys: i64, different: i64) -> f64 {
    let labels: Vec<_> = (0..different).map(|index| label(index * keys / different)).collect();
    let calls = rig.amount(10_000);
    let asked = labels.iter().cycle().take(calls as usize);
    seconds(|| asked.for_each(|label| drop(session.key_info(label).unwrap()))) / calls as f64
}

fn sign(rig: &Rig, session: &mut Session) -> f64 {
    let (label, calls) = (label(0), rig.amount(4000));
    let sign = |_| drop(session.sign(label.as_str(), Scheme::Ecdsa, &[1; 32]).unwrap());
    seconds(|| (0..calls).for_each(sign)) / calls as f64
}

fn sign_while_generating(rig: &Rig, session: &mut Session) -> f64 {
    let (mut maker, done) = (open(rig, "few"), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                maker.generate_key("large", KeyType::Rsa(4096)).unwrap();
                maker.delete_key("large").unwrap();
            }
        });
        let time = sign(rig, session);
        done.store(true, Ordering::Relaxed);
        time
    })
}

fn restart(rig: &Rig, name: &str) -> f64 {
    rig.machine.donjon(&["stop", name]).ok();
    seconds(|| drop(rig.launch("start", &["keys", "--name", name])))
}

/// With sessions open, as a web server leaves them.
fn idle(rig: &Rig, name: &str) {
    let pid = rig.machine.pid(name);
    let nanoseconds_run = || -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let counts = threads.flat_map(|it| std::fs::read_to_string(it.path().join("schedstat")));
        counts.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    // The audit log is sealed a second after the last request.
    std::thread::sleep(Duration::from_secs(2));
    let before = nanoseconds_run();
    std::thread::sleep(Duration::from_secs(rig.rounds(3) as u64));
    let busy = nanoseconds_run().saturating_sub(before) as f64 / 1e3;
    let resident =
        proc_field(&format!("/proc/{pid}/status"), "VmRSS").unwrap() as f64 * 1024.0 / MEGABYTE;
    let verdict = |met| match (rig.platform, met) {
        (donjon_tests::Platform::Process, true) => "met",
        (donjon_tests::Platform::Process, false) => "MISSED",
        _ => "not for this platform",
    };
    println!("  {:<28}{busy:>7.1} us  target 0  {}", "idle CPU time", verdict(busy == 0.0));
    let met = resident < IDLE_MEGABYTES;
    println!(
        "  {:<28}{resident:>7.1} MB  target {IDLE_MEGABYTES} MB  {}",
        "idle memory",
        verdict(met)
    );
}
