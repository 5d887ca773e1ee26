//! The owner's changes to a cluster, in a form in which any two copies can be merged.
//!
//! Each subject is a multi-value register. A change has an id of its own, and replaces the changes
//! that its author knew of. So an older copy adds nothing to a newer one, whatever the clocks say.
//! If two changes were made without knowledge of each other, the register keeps both.

use std::collections::{BTreeMap, BTreeSet};

use donjon_protocol::crypto::{Digest, Nonce};
use donjon_protocol::identity::Name;
use minicbor::{Decode, Encode};

/// The value of a member or a key that exists.
pub const PRESENT: Option<Digest> = Some(Digest([0; 32]));
/// The id of a value that was found in place, with no record of the change that made it. Every real
/// change replaces such a value.
const ASSUMED: Nonce = Nonce([0; 16]);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum ChangeSubject {
    #[n(0)]
    Member(#[n(0)] Name),
    #[n(1)]
    Grant(#[n(0)] Name),
    /// Whether the key with this label and fingerprint exists. The fingerprint keeps a deletion
    /// from hitting another key with the same label.
    #[n(2)]
    Key(#[n(0)] String, #[n(1)] Digest),
    /// That key's certificates, and all else that is public about it.
    #[n(3)]
    Details(#[n(0)] String, #[n(1)] Digest),
    #[n(4)]
    Configuration,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Change {
    #[n(0)]
    pub time: u64,
    /// `None` for a removal.
    #[n(1)]
    pub value: Option<Digest>,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
struct Register {
    #[n(0)]
    current: BTreeMap<Nonce, Change>,
    #[n(1)]
    replaced: BTreeSet<Nonce>,
}

impl Register {
    fn add(&mut self, id: Nonce, change: Change) {
        if !self.replaced.contains(&id) {
            let held = self.current.entry(id).or_insert(change);
            *held =
                std::cmp::max_by_key(*held, change, |it| (it.time, it.value.is_none(), it.value));
        }
    }

    fn replace(&mut self, ids: impl IntoIterator<Item = Nonce>) {
        self.replaced.extend(ids);
        self.current.retain(|id, _| !self.replaced.contains(id));
    }

    fn has_diverged(&self) -> bool {
        self.current.values().map(|change| change.value).collect::<BTreeSet<_>>().len() > 1
    }
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct ChangeHistory {
    /// In milliseconds. It never goes back, and no change has a later time.
    #[n(0)]
    pub clock: u64,
    #[n(1)]
    registers: BTreeMap<ChangeSubject, Register>,
}

impl ChangeHistory {
    pub fn tick(&mut self) -> u64 {
        self.clock = (jiff::Timestamp::now().as_millisecond() as u64).max(self.clock + 1);
        self.clock
    }

    pub fn subjects(&self) -> impl Iterator<Item = &ChangeSubject> {
        self.registers.keys()
    }

    /// The change that is in force. If concurrent changes disagree, a member or a grant is removed,
    /// and a key is kept. For certificates and configurations, the later change wins.
    pub fn get(&self, subject: &ChangeSubject) -> Option<Change> {
        let register = self.registers.get(subject)?;
        let latest = *register.current.values().max_by_key(|it| (it.time, it.value))?;
        Some(match subject {
            ChangeSubject::Member(_) | ChangeSubject::Grant(_) if register.has_diverged() => {
                Change { value: None, ..latest }
            }
            ChangeSubject::Key(..) if register.has_diverged() => {
                Change { value: PRESENT, ..latest }
            }
            _ => latest,
        })
    }

    pub fn value(&self, subject: &ChangeSubject) -> Option<Digest> {
        self.get(subject)?.value
    }

    pub fn is_removed(&self, subject: &ChangeSubject) -> bool {
        self.get(subject).is_some_and(|change| change.value.is_none())
    }

    pub fn has_diverged(&self, subject: &ChangeSubject) -> bool {
        self.registers.get(subject).is_some_and(Register::has_diverged)
    }

    pub fn is_assumed(&self, subject: &ChangeSubject) -> bool {
        self.registers.get(subject).is_some_and(|it| it.current.contains_key(&ASSUMED))
    }

    /// Records a value that was found in place, with no history. Any real change replaces it, even
    /// a change that is learnt of later.
    pub fn assume(&mut self, subject: ChangeSubject, change: Change) {
        self.clock = self.clock.max(change.time);
        self.registers.entry(subject).or_default().add(ASSUMED, change);
    }

    /// Like [`ChangeHistory::assume`], but it also takes effect if the subject's changes were forgotten.
    pub fn adopt(&mut self, subject: ChangeSubject, value: Option<Digest>) {
        if self.get(&subject).is_none() {
            self.assume(subject.clone(), Change { time: 0, value });
        }
        if self.get(&subject).is_none() {
            self.record(subject, value);
        }
    }

    /// Records a change that replaces all known changes to the subject.
    pub fn record(&mut self, subject: ChangeSubject, value: Option<Digest>) {
        self.forget(&subject);
        self.record_after(&Self::default(), Nonce::random(), subject, value);
    }

    /// Records a change that replaces only the changes in `seen`. Recording it again under the same
    /// `id` has no effect.
    pub fn record_after(
        &mut self,
        seen: &Self,
        id: Nonce,
        subject: ChangeSubject,
        value: Option<Digest>,
    ) {
        let is_known = |it: &Register| it.current.contains_key(&id) || it.replaced.contains(&id);
        if self.registers.get(&subject).is_some_and(is_known) {
            return;
        }
        let (time, earlier) = (self.tick(), seen.registers.get(&subject));
        let register = self.registers.entry(subject).or_default();
        register.replace(earlier.iter().flat_map(|it| it.current.keys().copied()).chain([ASSUMED]));
        register.add(id, Change { time, value });
    }

    /// Withdraws the changes that are known, and puts none in their place.
    pub fn forget(&mut self, subject: &ChangeSubject) {
        if let Some(register) = self.registers.get_mut(subject) {
            register.replace(Vec::from_iter(register.current.keys().copied()));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.clock = self.clock.max(other.clock);
        for (subject, theirs) in &other.registers {
            let ours = self.registers.entry(subject.clone()).or_default();
            ours.replace(theirs.replaced.iter().copied());
            theirs.current.iter().for_each(|(id, change)| ours.add(*id, *change));
        }
    }

    /// The ids of the joins and expulsions that are in force.
    pub fn membership_changes(&self) -> Vec<Nonce> {
        let members = self.registers.iter().filter(|it| matches!(it.0, ChangeSubject::Member(_)));
        members.flat_map(|(_, register)| register.current.keys().copied()).collect()
    }
}

/// An id for a change that is the same on every machine that discovers the change.
pub fn change_id(origin: &impl Encode<()>) -> Nonce {
    Nonce(*Digest::labelled("donjon change 1", origin).0.first_chunk().expect("it has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn subjects() -> [ChangeSubject; 3] {
        let key = ChangeSubject::Key("web".into(), Digest::default());
        [ChangeSubject::Grant("nginx".parse().unwrap()), key, ChangeSubject::Configuration]
    }

    fn merged(mut one: ChangeHistory, other: &ChangeHistory) -> ChangeHistory {
        one.merge(other);
        one
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn copies_agree_in_any_order_and_an_older_one_changes_nothing(
            steps in prop::collection::vec((0..3usize, 0..3usize, 0..6u8), 0..30),
        ) {
            let (mut copies, mut older) = (<[ChangeHistory; 3]>::default(), Vec::new());
            for (copy, other, action) in steps {
                let subject = subjects()[other].clone();
                match action {
                    0 => copies[copy] = merged(copies[copy].clone(), &copies[other]),
                    1 => copies[copy].adopt(subject, Some(Digest([copy as u8; 32]))),
                    2 => copies[copy].forget(&subject),
                    _ => {
                        let value = (action > 3).then_some(Digest([action; 32]));
                        copies[copy].record(subject.clone(), value);
                        prop_assert_eq!(copies[copy].value(&subject), value);
                    }
                }
                older.push(copies[copy].clone());
            }
            let [a, b, c] = copies;
            let all = merged(merged(a.clone(), &b), &c);
            prop_assert_eq!(&all, &merged(c, &merged(b, &a)));
            for copy in older {
                prop_assert_eq!(&all, &merged(all.clone(), &copy));
            }
        }
    }

    #[test]
    fn where_changes_disagree_access_ends_and_keys_stay() {
        let (mut earlier, mut later) = (ChangeHistory::default(), ChangeHistory::default());
        later.clock = u64::MAX / 2;
        let [grant, key, configuration] = subjects();
        earlier.record(grant.clone(), None);
        later.record(grant.clone(), PRESENT);
        earlier.record(key.clone(), PRESENT);
        later.record(key.clone(), None);
        earlier.record(configuration.clone(), Some(Digest([2; 32])));
        later.record(configuration.clone(), Some(Digest([1; 32])));
        let both = merged(earlier, &later);
        let values = [grant, key, configuration].map(|it| both.value(&it));
        assert_eq!(values, [None, PRESENT, Some(Digest([1; 32]))]);
    }
}
