//! What the seeds of several targets are made of. It is the same in every run.

use donjon_protocol::audit::{Batch, Entry, Event, Head};
use donjon_protocol::crypto::{Digest, Nonce, Secret};
use donjon_protocol::evidence::{Attestation, Binding, Evidence, SimulatedReport, report_data};
use donjon_protocol::identity::{Identity, Kind, Limits, Name, Pin, Platform, Unlock};
use donjon_protocol::receipt::{Action, Claim, Receipt, Subject};
use donjon_protocol::value::Value;

pub const OWNER: Secret = Secret([1; 32]);
pub const HOST: Secret = Secret([2; 32]);
pub const ENCLAVE: Secret = Secret([3; 32]);
/// What a receipt commits to, for every subject.
pub const COMMITTED: Digest = Digest([4; 32]);

pub fn name() -> Name {
    "shop".parse().unwrap()
}

pub fn identity() -> Identity {
    Identity {
        kind: Kind::Keys,
        platform: Platform::Process,
        owner: OWNER.public_key(),
        name: Some(name()),
        tree: Digest::default(),
        runtime: "erts-13.1.5".into(),
        limits: Limits {
            memory: 1 << 30,
            timeout: Some(std::time::Duration::from_millis(1500)),
            listen: [443].into(),
            connect: [80, 5432].into(),
            sockets: ["/run/shop".into()].into(),
            ..Limits::default()
        },
        pin: Some(Pin { code: COMMITTED, functions: vec!["shop:*".into()], arguments: None }),
        unlock: Unlock::Platform,
        coordinator: None,
    }
}

pub fn attestation(binding: &Binding) -> Attestation {
    let (identity, key) = (identity(), ENCLAVE.public_key());
    let report_data = report_data(binding, &key, &identity, None);
    let report = HOST.sign(&SimulatedReport { measurement: identity.digest(), report_data });
    Attestation {
        evidence: Evidence::Simulated { host: HOST.public_key(), report },
        identity,
        key,
        lowest_cpusvn: None,
    }
}

pub fn receipt() -> Receipt {
    let salts = Subject::ALL.map(|subject| (subject, Nonce([subject as u8; 16])));
    let commitments = salts.map(|(subject, salt)| (subject, subject.commit(&salt, &COMMITTED)));
    let claim = Claim { action: Action::Run(0), commitments: commitments.into(), stateful: true };
    let modules = [("main.lua".into(), COMMITTED)].into();
    Receipt { claim: ENCLAVE.sign(&claim), salts: salts.into(), modules }
}

pub fn batch(follows: Head) -> Batch {
    let (caller, operation, target) = ("web".into(), "sign".into(), "site".into());
    let event = Event { caller, operation, target, allowed: true };
    Batch { follows, entries: vec![Entry { time: 1 << 30, event, count: 3 }] }
}

/// One of each type, and then all of them in each container.
pub fn values() -> Vec<Value> {
    let mut values = vec![
        Value::Null,
        Value::Bool(true),
        (-7).into(),
        Value::Integer(u64::MAX.into()),
        Value::Bignum { negative: true, bytes: vec![0xff; 9] },
        Value::Float(0.1),
        "caf\u{e9}\n".into(),
        Value::Bytes(vec![0, 0xff]),
        Value::Atom("nil".into()),
        Value::Term(b"\x83l\0\0\0\x01a\x01a\x02".into()),
        Value::Map(vec![("$bytes".into(), "AA==".into())]),
    ];
    let pairs = (0..).zip(values.clone());
    let by_number = pairs.clone().map(|(key, value)| (key.into(), value)).collect();
    let by_name = pairs.map(|(key, value)| (Value::Text(key.to_string()), value)).collect();
    let (list, tuple) = (Value::List(values.clone()), Value::Tuple(values.clone()));
    values.extend([list, tuple, Value::Map(by_number), Value::Map(by_name)]);
    values
}
