//! Who is in a cluster, and what each replica should hold. The owner's machine and every member keep
//! a copy.

use std::collections::{BTreeMap, BTreeSet};

use donjon_protocol::cluster::{Item, Member, Roster};
use donjon_protocol::crypto::{Digest, Secret, Statement};
use donjon_protocol::identity::Name;
use minicbor::{Decode, Encode};

use super::history::{Change, ChangeHistory, ChangeSubject, PRESENT, change_id};
use super::records::Records;

/// One version of an [`Item`].
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct ItemVersion {
    /// The item's hash, as a replica's inventory gives it.
    #[n(0)]
    pub digest: Digest,
    /// The fingerprint of a key. It is zero for other items.
    #[n(1)]
    pub fingerprint: Digest,
}

pub type Holdings = BTreeMap<Item, ItemVersion>;
/// A label has several versions if several keys were made under it. Other items have one.
pub type Wanted = BTreeMap<Item, Vec<ItemVersion>>;

#[derive(Clone, Encode, Decode)]
pub struct Ledger {
    /// It lists exactly those that are members according to the history.
    #[n(0)]
    pub roster: Roster,
    #[n(1)]
    pub history: ChangeHistory,
    /// The serial of the roster that the history began with. An earlier member that is not on that
    /// roster had left by then.
    #[n(2)]
    first_serial: u64,
    #[n(3)]
    pub records: Records,
}

/// What a member keeps for its owner. It is signed, since a node may run code that could forge it.
#[derive(Clone, Encode, Decode)]
pub struct MemberLedger {
    #[n(0)]
    pub member: Name,
    #[n(1)]
    pub ledger: Ledger,
    /// What the member held when it got this copy, for each item where that was not the single
    /// version that the ledger wants.
    #[n(2)]
    pub outdated: BTreeMap<Item, Option<ItemVersion>>,
}

impl Statement for MemberLedger {
    const LABEL: &'static str = "donjon ledger 1";
}

impl MemberLedger {
    pub fn new(member: &Name, ledger: &Ledger, holds: &Holdings) -> Self {
        let wanted = ledger.wanted();
        let held = wanted.keys().chain(holds.keys()).map(|it| (it.clone(), holds.get(it).copied()));
        let outdated = held.filter(|(item, held)| versions(&wanted, item) != held.as_slice());
        Self { member: member.clone(), ledger: ledger.clone(), outdated: outdated.collect() }
    }

    /// What the owner has changed in the member since it got this copy: each item, with its version
    /// before and after.
    pub fn changes(
        &self,
        holds: &Holdings,
    ) -> Vec<(Item, Option<ItemVersion>, Option<ItemVersion>)> {
        let wanted = self.ledger.wanted();
        let items =
            BTreeSet::from_iter(wanted.keys().chain(holds.keys()).chain(self.outdated.keys()));
        let changes = items.into_iter().filter_map(|item| {
            let (wanted, now) = (versions(&wanted, item), holds.get(item).copied());
            let before = self.outdated.get(item).copied().unwrap_or(wanted.first().copied());
            let has_caught_up = now.map_or(wanted.is_empty(), |now| wanted.contains(&now));
            (now != before && !has_caught_up).then(|| (item.clone(), before, now))
        });
        changes.collect()
    }
}

pub fn versions<'a>(wanted: &'a Wanted, item: &Item) -> &'a [ItemVersion] {
    wanted.get(item).map_or(&[], Vec::as_slice)
}

impl Ledger {
    pub fn beginning_with(roster: Roster) -> Self {
        let (history, first_serial) = (ChangeHistory::default(), roster.serial);
        let mut ledger =
            Self { roster: roster.clone(), history, first_serial, records: Records::default() };
        ledger.merge_bare_roster(&roster);
        ledger
    }

    pub fn names(&self) -> Vec<Name> {
        self.roster.members.iter().map(|member| member.name.clone()).collect()
    }

    pub fn holds_keys(&self) -> bool {
        self.roster.members.iter().all(|member| member.credentials.node.is_none())
    }

    /// When it joined, if it is a member.
    pub fn joined(&self, name: &Name) -> Option<u64> {
        let subject = ChangeSubject::Member(name.clone());
        let Change { time, value } = self.history.get(&subject)?;
        value
            .and(Some(time))
            .filter(|_| time >= self.first_serial || !self.history.is_assumed(&subject))
    }

    /// It changes whenever somebody joins or leaves.
    pub fn membership(&self) -> Digest {
        let changes = self.history.membership_changes();
        Digest::labelled("donjon membership 1", &(self.roster.cluster, self.names(), changes))
    }

    pub fn common_key(&self, owner: &Secret) -> Secret {
        owner.derive("donjon replicas 2", &self.membership())
    }

    pub fn admit(&mut self, member: Member) {
        self.history.record(ChangeSubject::Member(member.name.clone()), PRESENT);
        self.update(member);
    }

    pub fn update(&mut self, member: Member) {
        let members = &mut self.roster.members;
        match members.iter_mut().find(|known| known.name == member.name) {
            Some(known) if *known == member => return,
            Some(known) => *known = member,
            None => members.push(member),
        }
        self.roster.serial = self.history.tick();
    }

    pub fn remove_member(&mut self, name: &Name) {
        self.history.record(ChangeSubject::Member(name.clone()), None);
        self.roster.members.retain(|member| member.name != *name);
        self.records.retain(|member| member != name);
        self.roster.serial = self.history.tick();
    }

    pub fn merge(&mut self, other: &Self) {
        self.history.merge(&other.history);
        self.first_serial = self.first_serial.max(other.first_serial);
        self.records.merge(&other.records);
        self.merge_roster(&other.roster);
    }

    /// Merges a roster that comes without its history. A member that joined before the roster was
    /// signed, and is not on it, was expelled.
    pub fn merge_bare_roster(&mut self, roster: &Roster) {
        for name in self.names().into_iter().filter(|name| roster.member(name).is_none()) {
            if self.joined(&name).is_some_and(|time| time < roster.serial) {
                let (seen, id) = (self.history.clone(), change_id(&(roster.serial, &name)));
                self.history.record_after(&seen, id, ChangeSubject::Member(name), None);
            }
        }
        for member in &roster.members {
            let present = Change { time: roster.serial, value: PRESENT };
            self.history.assume(ChangeSubject::Member(member.name.clone()), present);
        }
        self.merge_roster(roster);
    }

    /// The result is the newer of the two rosters if that one has the right members. Otherwise it
    /// is a new roster with a higher serial than both.
    fn merge_roster(&mut self, other: &Roster) {
        let (older, newer) = if other.serial > self.roster.serial {
            (&self.roster, other)
        } else {
            (other, &self.roster)
        };
        let others = older.members.iter().filter(|it| newer.member(&it.name).is_none());
        let members =
            newer.members.iter().chain(others).filter(|it| self.joined(&it.name).is_some());
        let mut merged = Roster { members: members.cloned().collect(), ..newer.clone() };
        self.history.clock = self.history.clock.max(merged.serial);
        if merged != *newer || older.serial == newer.serial && older != newer {
            merged.serial = self.history.tick();
        }
        self.records.retain(|name| merged.member(name).is_some());
        self.roster = merged;
    }

    pub fn wanted(&self) -> Wanted {
        let mut wanted = Wanted::new();
        for subject in self.history.subjects() {
            let (item, fingerprint) = match subject {
                ChangeSubject::Grant(caller) => (Item::Grant(caller.clone()), Digest::default()),
                ChangeSubject::Details(label, fingerprint) if self.has_key(label, *fingerprint) => {
                    (Item::Key(label.clone()), *fingerprint)
                }
                ChangeSubject::Configuration => (Item::Configuration, Digest::default()),
                _ => continue,
            };
            if let Some(digest) = self.history.value(subject) {
                wanted.entry(item).or_default().push(ItemVersion { digest, fingerprint });
            }
        }
        wanted
    }

    pub fn has_key(&self, label: &str, fingerprint: Digest) -> bool {
        self.history.value(&ChangeSubject::Key(label.into(), fingerprint)).is_some()
    }

    /// Records what has been changed in a member since it got the copy `kept`, whichever client
    /// made the change.
    pub fn record_changes(&mut self, kept: &MemberLedger, holds: &Holdings) {
        let changes = kept.changes(holds);
        let origin = (!changes.is_empty()).then(|| change_id(kept));
        for (item, before, now) in changes {
            let mut record = |subject: ChangeSubject, value| {
                let id = change_id(&(origin, &subject, value));
                self.history.record_after(&kept.ledger.history, id, subject, value);
            };
            let [old, new] = [before, now].map(|it| it.map(|version| version.fingerprint));
            if let (Item::Key(label), true) = (&item, old != new) {
                old.into_iter()
                    .for_each(|old| record(ChangeSubject::Key(label.clone(), old), None));
                new.into_iter()
                    .for_each(|new| record(ChangeSubject::Key(label.clone(), new), PRESENT));
            }
            match (item, now) {
                (Item::Grant(caller), None) => record(ChangeSubject::Grant(caller), None),
                (item, Some(now)) => record(subject_of(&item, &now), Some(now.digest)),
                _ => {}
            }
        }
    }
}

/// The subject whose value in the history is this version's digest.
pub fn subject_of(item: &Item, version: &ItemVersion) -> ChangeSubject {
    match item {
        Item::Grant(caller) => ChangeSubject::Grant(caller.clone()),
        Item::Key(label) => ChangeSubject::Details(label.clone(), version.fingerprint),
        Item::Configuration => ChangeSubject::Configuration,
    }
}
