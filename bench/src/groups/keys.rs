//! The key store itself: many keys, idleness, and signing while a key is generated.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use donjon_protocol::keys::{KeyType, Scheme};
use donjon_session::Session;

use super::{Group, STEADY};
use crate::comparison::{OURS, PEERS, Side, compare};
use crate::figure::{Target, Unit};
use crate::process::{cpu_seconds, memory};
use crate::rig::Rig;
use crate::samples::{MEGABYTE, seconds};

const FEW: i64 = 100;
const MANY: i64 = 100_000;

pub const GROUP: Group = Group {
    name: "keys",
    title: "The key store",
    about: "Signing must not slow as the store grows, and starting must be linear. The \
            signer, the store and the making of a key each want a core. The idle figures leave \
            out the launcher.",
    measure,
};

fn measure(rig: &Rig) {
    rig.table("a store of P-256 keys");
    let (few, many) = (rig.amount(FEW), rig.amount(MANY));
    let fill = |name: &str, count| {
        rig.start_afresh("keys", name, &[]);
        let mut session = rig.session(name, true);
        for index in 0..count {
            session.generate_key(label(index).as_str(), KeyType::P256).unwrap();
        }
        session
    };
    let name = |slot| format!("store{slot}");
    fill(&name(OURS), many);
    PEERS.into_iter().for_each(|slot| drop(fill(&name(slot), many / 10)));
    let side = Side::one_shot(|slot, ()| rig.restart("keys", &name(slot)));
    let times = compare(rig.plan(7, 1), &[()], &side, &side);
    let (what, peer) = (format!("start with {many}"), format!("{} keys", many / 10));
    rig.record(&what, &peer, &times[0], Unit::Seconds, Target::Ratio(10.0));

    let restarted = |slot| {
        rig.restart("keys", &name(slot));
        rig.session(&name(slot), true)
    };
    let small = Side::new(|slot| fill(&name(slot), few), |it, ()| sign(rig, it));
    let times =
        compare(rig.plan(7, 4), &[()], &Side::new(restarted, |it, ()| sign(rig, it)), &small);
    let (what, peer) = (format!("sign with one of {many}"), format!("{few} keys"));
    rig.record(&what, &peer, &times[0], Unit::Seconds, Target::Ratio(STEADY));

    let busy = Side::new(|_| fill("few", few), |it, ()| sign_while_generating(rig, it));
    let times = compare(rig.plan(5, 2), &[()], &busy, &small);
    let what = "sign, RSA-4096 being made";
    rig.record(what, "nothing made", &times[0], Unit::Seconds, Target::Ratio(2.0));

    let _open = rig.session("few", true);
    idle(rig, "few");
}

fn label(index: i64) -> String {
    format!("site-{index}.example.org")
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

/// With sessions open, as a web server leaves them.
fn idle(rig: &Rig, name: &str) {
    let pid = rig.machine.pid(name);
    // The audit log is sealed a second after the last request.
    std::thread::sleep(Duration::from_secs(2));
    let before = cpu_seconds(pid);
    assert!(before > 0.0, "the kernel does not tell the store's CPU time");
    std::thread::sleep(Duration::from_secs(rig.rounds(3) as u64));
    let busy = cpu_seconds(pid) - before;
    rig.record_alone("idle CPU time", busy, Unit::Seconds, Target::AtMost(0.0));
    let resident = memory(pid, "VmRSS").unwrap();
    rig.record_alone("idle memory", resident, Unit::Bytes, Target::AtMost(15.0 * MEGABYTE));
}
