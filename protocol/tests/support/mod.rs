//! Generators for the property tests of this crate and of those that build on it.

#![allow(dead_code, reason = "each crate uses a part")]

pub mod order;

use std::collections::BTreeSet;

use donjon_protocol::crypto::{Digest, PublicKey};
use donjon_protocol::identity::{Identity, Kind, Limits, Platform, Unlock};
use donjon_protocol::value::Value;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// The same cases in every run, so that a failure needs no file to be repeated.
pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Any characters, control characters among them.
pub fn text() -> impl Strategy<Value = String> + Clone {
    vec(any::<char>(), 0..12).prop_map(String::from_iter)
}

pub fn bytes() -> impl Strategy<Value = Vec<u8>> + Clone {
    vec(any::<u8>(), 0..40)
}

/// Mostly next to a power of two, where encodings change.
pub fn integer() -> impl Strategy<Value = Value> + Clone {
    let edge = (0..=64, -2..=2i128).prop_map(|(bits, offset)| (1i128 << bits) + offset);
    let magnitude = prop_oneof![3 => edge, 1 => any::<u64>().prop_map(i128::from)];
    let small = (magnitude, any::<bool>()).prop_filter_map("a bignum", |(number, negative)| {
        (if negative { -number } else { number }).try_into().ok().map(Value::Integer)
    });
    let digits = prop_oneof![vec(any::<u8>(), 8..30), Just(vec![0xff; 8]), Just(vec![0; 8])];
    let big = (any::<bool>(), prop_oneof![1..=255u8, Just(255)], digits).prop_map(
        |(negative, first, rest)| Value::Bignum { negative, bytes: [vec![first], rest].concat() },
    );
    prop_oneof![2 => small, 1 => big]
}

/// `terms` gives the contents of [`Value::Term`].
pub fn value(terms: impl Strategy<Value = Vec<u8>> + 'static) -> impl Strategy<Value = Value> {
    let words = "\\$(bytes|atom|tuple|map|term)|nil|a";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::Bool),
        integer(),
        any::<f64>().prop_filter("not finite", |it| it.is_finite()).prop_map(Value::Float),
        text().prop_map(Value::Text),
        words.prop_map(Value::Text),
        text().prop_map(Value::Atom),
        bytes().prop_map(Value::Bytes),
        terms.prop_map(Value::Term),
    ];
    leaf.prop_recursive(4, 32, 4, move |inner| {
        let key = prop_oneof![inner.clone(), words.prop_map(Value::Text)];
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::List),
            vec(inner.clone(), 0..4).prop_map(Value::Tuple),
            vec((key, inner), 0..4).prop_map(Value::Map),
        ]
    })
}

/// What happens to a file on its way.
#[derive(Clone, Debug)]
pub enum Damage {
    Cut(Index),
    Flip(Index, u8),
    Drop(Index),
}

pub fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        any::<Index>().prop_map(Damage::Cut),
        (any::<Index>(), 0..8u8).prop_map(|(at, bit)| Damage::Flip(at, bit)),
        any::<Index>().prop_map(Damage::Drop),
    ]
}

impl Damage {
    pub fn to(&self, whole: &[u8]) -> Vec<u8> {
        let mut bytes = whole.to_vec();
        match self {
            Self::Cut(at) => bytes.truncate(at.index(whole.len())),
            Self::Flip(at, bit) => bytes[at.index(whole.len())] ^= 1 << bit,
            Self::Drop(at) => _ = bytes.remove(at.index(whole.len())),
        }
        bytes
    }
}

pub fn identity(tree: Digest) -> Identity {
    let (listen, connect) = (BTreeSet::from([443]), BTreeSet::new());
    Identity {
        kind: Kind::Beam,
        platform: Platform::Process,
        owner: PublicKey([7; 32]),
        name: Some("shop".parse().unwrap()),
        tree,
        runtime: "erts-13.1.5".into(),
        limits: Limits { memory: 1 << 30, listen, connect, ..Limits::default() },
        pin: None,
        unlock: Unlock::Platform,
        coordinator: None,
    }
}
