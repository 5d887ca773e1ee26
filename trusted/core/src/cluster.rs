//! This enclave's place in a cluster: its key, and the newest roster that its owner has signed.

use std::sync::Arc;

use donjon_protocol::cluster::{Credentials, MAX_MEMBERS, Member, Roster};
use donjon_protocol::crypto::{Digest, PublicKey, Secret, Signed};
use donjon_protocol::encoding::encode;
use donjon_protocol::fault::Fault;
use minicbor::{Decode, Encode};
use parking_lot::{Mutex, RwLock};

use crate::common::CommonParts;
use crate::handshakes::Handshakes;
use crate::image::ClusterEvent;
use donjon_store::{DerivedCipher, Store};

const MEMBERSHIP: &str = "cluster";

#[derive(Clone, Default, Encode, Decode)]
struct Membership {
    /// The member's key, with the hash of the identity that made it. An upgraded enclave makes a
    /// new key.
    #[n(0)]
    key: Option<(Secret, Digest)>,
    #[n(1)]
    roster: Option<Signed<Roster>>,
    /// The node's name. It outlasts an expulsion, because Mnesia's files belong to that name.
    #[n(2)]
    node: Option<String>,
    /// The key that all replicas share.
    #[n(3)]
    shared: Option<Secret>,
}

pub struct ClusterState {
    common: CommonParts,
    handshakes: &'static Handshakes,
    membership: RwLock<Membership>,
    /// The roster, if this enclave is on it.
    listed: RwLock<Option<Arc<Roster>>>,
    changing: Mutex<()>,
}

impl ClusterState {
    pub(crate) fn new(common: CommonParts, handshakes: &'static Handshakes) -> Self {
        let (membership, listed, changing) = Default::default();
        Self { common, handshakes, membership, listed, changing }
    }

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

    /// A cipher that is the same in all replicas.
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

    pub(crate) fn restore(&self, store: &Store) -> Result<(), Fault> {
        let mut membership: Membership = store.value(MEMBERSHIP)?;
        membership.key.take_if(|(_, maker)| *maker != self.common.identity.digest());
        self.apply(membership)
    }

    fn apply(&self, membership: Membership) -> Result<(), Fault> {
        membership.key.iter().try_for_each(|(key, _)| self.handshakes.present(key))?;
        let roster =
            membership.roster.as_ref().and_then(|it| it.verify(&self.common.identity.owner).ok());
        *self.listed.write() = roster.filter(|it| self.entry(it).is_some()).map(Arc::new);
        *self.membership.write() = membership;
        Ok(())
    }

    fn entry<'a>(&self, roster: &'a Roster) -> Option<&'a Member> {
        roster.member(self.common.identity.name.as_ref()?)
    }

    /// `edit` returns whether it has changed anything. A change takes effect only once it is
    /// sealed.
    fn amend(&self, edit: impl FnOnce(&mut Membership) -> bool) -> Result<(), Fault> {
        let (store, _one_at_a_time) = (self.common.state.store()?, self.changing.lock());
        let mut membership = self.membership.read().clone();
        if !edit(&mut membership) {
            return Ok(());
        }
        store.commit(|change| {
            change.set(MEMBERSHIP, &membership);
            Ok(())
        })?;
        self.apply(membership)?;
        self.announce_roster();
        Ok(())
    }

    /// Tells the node, if there is one, who its peers are.
    pub(crate) fn announce_roster(&self) {
        let Some(node) = self.common.image.node else { return };
        let members = self.roster().map_or(Vec::new(), |it| it.members.clone());
        let nodes = members.into_iter().map(|it| it.credentials);
        let nodes = nodes.filter_map(|it| Some((it.key, it.node?))).collect();
        let signed = self.signed_roster().map(|it| encode(&it)).unwrap_or_default();
        node.cluster_event(ClusterEvent::Roster(nodes, signed.into()));
    }

    pub(crate) fn enrol(&self) -> Result<Credentials, Fault> {
        let node = self.node().map_or_else(
            || self.common.image.node.map_or(Ok(None), |it| it.node_name()),
            |it| Ok(Some(it)),
        )?;
        self.amend(|membership| {
            let is_new = membership.key.is_none();
            membership.key.get_or_insert_with(|| (Secret::random(), self.common.identity.digest()));
            is_new
        })?;
        Ok(Credentials { key: self.key().expect("it was made above").public_key(), node })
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
        let owner = &self.common.identity.owner;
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
