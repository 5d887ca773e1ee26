//! This enclave's place in a cluster: its key, and the newest roster that its owner has signed.

use std::sync::Arc;

use donjon_protocol::cluster::{Credentials, MAX_MEMBERS, Member, Roster};
use donjon_protocol::crypto::{Digest, PublicKey, Secret, Signed};
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use parking_lot::{Mutex, RwLock};

use crate::Enclave;
use donjon_store::{DerivedCipher, Store};

const MEMBERSHIP: &str = "cluster";

#[derive(Clone, Default, Encode, Decode)]
struct Membership {
    /// With the hash of the identity that made it. An upgraded enclave does not use the old one's.
    #[n(0)]
    key: Option<(Secret, Digest)>,
    #[n(1)]
    roster: Option<Signed<Roster>>,
    /// It outlasts an expulsion, for Mnesia's files belong to a node's name.
    #[n(2)]
    node: Option<String>,
    #[n(3)]
    shared: Option<Secret>,
}

#[derive(Default)]
pub struct Cluster {
    membership: RwLock<Membership>,
    /// The roster, if this enclave is on it.
    listed: RwLock<Option<Arc<Roster>>>,
    changing: Mutex<()>,
}

impl Cluster {
    /// The roster, for as long as this enclave is on it.
    pub fn roster(&self) -> Option<Arc<Roster>> {
        self.listed.read().clone()
    }

    pub fn signed_roster(&self) -> Option<Signed<Roster>> {
        self.membership.read().roster.clone()
    }

    pub fn key(&self) -> Option<Secret> {
        self.membership.read().key.clone().map(|(key, _)| key)
    }

    /// The node's name, once it has been a member.
    pub fn node(&self) -> Option<String> {
        self.membership.read().node.clone()
    }

    /// One that all replicas have alike.
    pub fn cipher(&self, label: &str, context: &impl Encode<()>) -> Option<DerivedCipher> {
        self.membership.read().shared.as_ref().map(|key| DerivedCipher::new(key, label, context))
    }

    pub fn lists(&self, key: &PublicKey) -> bool {
        self.listed.read().iter().flat_map(|it| &it.members).any(|it| it.credentials.key == *key)
    }

    /// The other node that holds this key.
    pub fn peer(&self, key: &PublicKey) -> Option<Member> {
        let is_peer = |it: &&Member| it.credentials.key == *key && it.credentials.node.is_some();
        self.roster()?.members.iter().find(is_peer).cloned()
    }
}

impl Enclave {
    pub(crate) fn restore_membership(&self, store: &Store) -> Result<(), Fault> {
        let mut membership: Membership = store.value(MEMBERSHIP)?;
        membership.key.take_if(|(_, maker)| *maker != self.identity.digest());
        self.assume(membership)
    }

    fn assume(&self, membership: Membership) -> Result<(), Fault> {
        membership.key.iter().try_for_each(|(key, _)| self.gate.present(key))?;
        let roster = membership.roster.as_ref().and_then(|it| it.verify(&self.identity.owner).ok());
        *self.cluster.listed.write() = roster.filter(|it| self.entry(it).is_some()).map(Arc::new);
        *self.cluster.membership.write() = membership;
        Ok(())
    }

    fn entry<'a>(&self, roster: &'a Roster) -> Option<&'a Member> {
        roster.member(self.identity.name.as_ref()?)
    }

    /// `edit` gives whether there is a change, which holds only once it is written.
    fn amend(&self, edit: impl FnOnce(&mut Membership) -> bool) -> Result<(), Fault> {
        let (store, _one_at_a_time) = (self.store()?, self.cluster.changing.lock());
        let mut membership = self.cluster.membership.read().clone();
        if !edit(&mut membership) {
            return Ok(());
        }
        store.commit(|change| {
            change.set(MEMBERSHIP, &membership);
            Ok(())
        })?;
        self.assume(membership)?;
        self.announce_roster();
        Ok(())
    }

    pub(crate) fn enrol(&self) -> Result<Credentials, Fault> {
        let node = self.cluster.node().map_or_else(|| self.image.node(), |it| Ok(Some(it)))?;
        self.amend(|membership| {
            let is_new = membership.key.is_none();
            membership.key.get_or_insert_with(|| (Secret::random(), self.identity.digest()));
            is_new
        })?;
        Ok(Credentials { key: self.cluster.key().expect("it was made above").public_key(), node })
    }

    pub(crate) fn share(&self, key: Secret) -> Result<(), Fault> {
        self.amend(|membership| {
            membership.shared.replace(key.clone()).is_none_or(|it| it.0 != key.0)
        })
    }

    /// Takes a newer roster of the same cluster, whoever brings it.
    pub(crate) fn hear_of(&self, signed: Signed<Roster>) -> Result<(), Fault> {
        self.take_roster(signed, false)
    }

    pub(crate) fn take_roster(
        &self,
        signed: Signed<Roster>,
        from_owner: bool,
    ) -> Result<(), Fault> {
        let owner = &self.identity.owner;
        let roster = signed.verify(owner).map_err(Fault::refused)?;
        if roster.members.len() > MAX_MEMBERS {
            return Err(Fault::limit(format!("a cluster may have {MAX_MEMBERS} members")));
        }
        self.amend(|membership| {
            let known = membership.roster.as_ref().and_then(|it| it.verify(owner).ok());
            let is_taken = match known.filter(|known| known.cluster == roster.cluster) {
                Some(known) => roster.serial > known.serial,
                None => from_owner,
            };
            if is_taken {
                let node = self.entry(&roster).and_then(|it| it.credentials.node.clone());
                membership.node = node.or(membership.node.take());
                membership.roster = Some(signed);
            }
            is_taken
        })
    }
}
