//! The key store itself: many keys, idleness, and signing while a key is generated.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use donjon_protocol::keys::{KeyType, Scheme};
use donjon_session::Session;

use super::{Group, STEADY};
use crate::figure::{Target, Unit};
use crate::process::{cpu_seconds, memory};
use crate::rig::Rig;
use crate::samples::{MEGABYTE, in_turns, seconds};

const FEW: i64 = 100;
const MANY: i64 = 100_000;

pub const GROUP: Group = Group {
    name: "keys",
    title: "The key store",
    about: "Finding a key must not slow as the store grows, and starting must be linear. The \
            signer, the store and the making of a key each want a core. The idle figures leave \
            out the launcher.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("a store of P-256 keys");
    let (few, many) = (rig.amount(FEW), rig.amount(MANY));
    for (name, count) in [("few", few), ("tenth", many / 10), ("many", many)] {
        rig.launch("start", &["keys", "--name", name]);
        let mut session = rig.session(name, true);
        for index in 0..count {
            session.generate_key(label(index).as_str(), KeyType::P256).unwrap();
        }
    }

    let (mut large, mut small) = (rig.session("many", true), rig.session("few", true));
    let peer = &format!("{few} keys");
    let times = in_turns(
        rig.rounds(9),
        || find(rig, &mut large, many, few),
        || find(rig, &mut small, few, few),
    );
    rig.record(&format!("find one of {many}"), peer, &times, Unit::Seconds, Target::Ratio(STEADY));
    let times = in_turns(rig.rounds(9), || sign(rig, &mut large), || sign(rig, &mut small));
    rig.record(
        &format!("sign with one of {many}"),
        peer,
        &times,
        Unit::Seconds,
        Target::Ratio(STEADY),
    );

    let times = in_turns(rig.rounds(5), || restart(rig, "many"), || restart(rig, "tenth"));
    let peer = &format!("{} keys", many / 10);
    rig.record(&format!("start with {many}"), peer, &times, Unit::Seconds, Target::Ratio(10.0));

    let mut alone = rig.session("few", true);
    let times = in_turns(
        rig.rounds(5),
        || sign_while_generating(rig, &mut small),
        || sign(rig, &mut alone),
    );
    rig.record(
        "sign, RSA-4096 being made",
        "nothing made",
        &times,
        Unit::Seconds,
        Target::Ratio(2.0),
    );
    idle(rig, "few");
}

fn label(index: i64) -> String {
    format!("site-{index}.example.org")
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
    let (mut maker, done) = (rig.session("few", true), AtomicBool::new(false));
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
    // The audit log is sealed a second after the last request.
    std::thread::sleep(Duration::from_secs(2));
    let before = cpu_seconds(pid);
    std::thread::sleep(Duration::from_secs(rig.rounds(3) as u64));
    let busy = (cpu_seconds(pid) - before).max(0.0);
    rig.record_alone("idle CPU time", busy, Unit::Seconds, Target::AtMost(0.0));
    let resident = memory(pid, "VmRSS").unwrap();
    rig.record_alone("idle memory", resident, Unit::Bytes, Target::AtMost(15.0 * MEGABYTE));
}
