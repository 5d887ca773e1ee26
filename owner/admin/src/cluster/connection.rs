//! An owner's session with one member.

use donjon_local_files::Home;
use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Item, Member, Roster};
use donjon_protocol::crypto::{Digest, Signed};
use donjon_protocol::encoding::{Stored, encode};
use donjon_protocol::identity::Name;
use donjon_protocol::keys::KeyRef;
use donjon_protocol::session::Request;
use donjon_session::record::Location;
use donjon_session::{Error, Result, Session};
use minicbor::{Decode, Encode};

use super::ledger::{Holdings, ItemVersion, Ledger, MemberLedger, Wanted, versions};
use crate::{Enclave, Opening};

#[derive(Encode, Decode)]
struct StoredLedger(#[n(0)] Signed<MemberLedger>);

impl Stored for StoredLedger {
    const FORMAT: &'static str = "member's ledger";
}

pub struct MemberConnection {
    pub enclave: Enclave,
    pub session: Session,
    /// The member's copy of the ledger. For a member that runs 0.1.0, the copy exists only here,
    /// and ends with this connection.
    pub kept: Option<MemberLedger>,
    pub holds: Holdings,
    /// The first thing that went wrong in the latest attempt to bring the member up to date.
    pub failure: Option<Error>,
}

impl MemberConnection {
    /// The session has time limits, so that no member's host can stall a command and so keep it
    /// from the other members.
    pub fn open(enclave: Enclave) -> Result<Self> {
        let mut enclave = enclave.impatient();
        let session = enclave.open(Opening::Never)?;
        Ok(Self { enclave, session, kept: None, holds: Holdings::new(), failure: None })
    }

    /// Connects again after a restart. `enclave` says what to expect of the restarted member.
    pub fn reopen(&mut self, enclave: Enclave) -> Result<()> {
        let Self { enclave, session, .. } = Self::open(enclave)?;
        (self.enclave, self.session) = (enclave, session);
        Ok(())
    }

    pub fn name(&self) -> &Name {
        &self.enclave.name
    }

    /// Gives the value of `result`. An error is kept in `failure`, unless that has one already.
    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.failure.get_or_insert(error)).ok()
    }

    pub fn shown_roster(&self) -> Option<Roster> {
        self.session.roster()?.verify(&self.enclave.owner()).ok()
    }

    /// Fetches its copy of the ledger, if it has one of this cluster.
    pub fn recall(&mut self, ledger: &Ledger) -> Result<()> {
        if !self.session.keeps_ledger() {
            return Ok(());
        }
        let ClusterAnswer::Parcel(bytes) = self.session.cluster(ClusterRequest::Recall)? else {
            return Err(Error::unexpected());
        };
        if !bytes.is_empty() {
            let unusable = |why: String| Error::Untrusted(format!("its copy of the ledger: {why}"));
            let StoredLedger(signed) =
                StoredLedger::from_stored(&bytes).map_err(|it| unusable(it.to_string()))?;
            let kept =
                signed.verify(&self.enclave.owner()).map_err(|it| unusable(it.to_string()))?;
            self.kept = (kept.member == *self.name()
                && kept.ledger.roster.cluster == ledger.roster.cluster)
                .then_some(kept);
        }
        Ok(())
    }

    /// Adds to `ledger` all that this member knows of its cluster.
    pub fn merge_into(&self, ledger: &mut Ledger) {
        self.kept.iter().for_each(|kept| ledger.merge(&kept.ledger));
        // Nodes pass rosters on to each other.
        let accounted_for = self.kept.as_ref().map(|kept| kept.ledger.roster.serial);
        let shown = self.shown_roster().filter(|it| it.cluster == ledger.roster.cluster);
        shown
            .iter()
            .filter(|it| Some(it.serial) > accounted_for)
            .for_each(|it| ledger.merge_bare_roster(it));
    }

    /// Has the member store `ledger`, together with a note of what it holds at present.
    pub fn keep(&mut self, ledger: &Ledger) -> Result<()> {
        let next = MemberLedger::new(self.name(), ledger, &self.holds);
        if self.session.keeps_ledger() && self.kept.as_ref().map(encode) != Some(encode(&next)) {
            let signed = StoredLedger(self.enclave.key().sign(&next)).to_stored();
            self.session.cluster(ClusterRequest::Keep(signed.into()))?;
        }
        self.kept = Some(next);
        Ok(())
    }

    /// Makes the member's entry for the roster. `also_at` are addresses at which it has been
    /// reached.
    pub fn enrol(&mut self, home: &Home, also_at: &[String]) -> Result<Member> {
        let ClusterAnswer::Credentials(credentials) =
            self.session.cluster(ClusterRequest::Enrol)?
        else {
            return Err(Error::unexpected());
        };
        let addresses = match &self.enclave.record.place {
            Location::Served(address) | Location::Connected(address) => vec![address.clone()],
            Location::Unknown => Vec::new(),
            Location::Local { listen } => {
                let socket =
                    home.enclave(self.name()).join(donjon_local_files::CALLERS).join("socket");
                let is_wild = |it: &&String| it.starts_with("0.0.0.0:") || it.starts_with("[::]:");
                let port = |it: &str| it.rsplit(':').next().map(str::to_owned);
                // A wildcard address tells a peer nothing but the port.
                let public = listen.iter().find(|it| !is_wild(it)).or_else(|| {
                    also_at
                        .iter()
                        .find(|it| listen.as_deref().is_some_and(|own| port(own) == port(it)))
                });
                [socket.to_string_lossy().into()].into_iter().chain(public.cloned()).collect()
            }
        };
        let simulated_host = self.session.simulated_host();
        let serial = self.enclave.packed_as(&self.session).map_or(0, |packed| packed.serial);
        Ok(Member { name: self.name().clone(), credentials, addresses, simulated_host, serial })
    }

    /// Brings its entry in the roster up to date.
    pub fn renew_entry(&mut self, home: &Home, ledger: &mut Ledger) -> Result<()> {
        let known = ledger.roster.member(self.name()).ok_or_else(Error::unexpected)?;
        let entry = self.enrol(home, &known.addresses)?;
        match self.enclave.record.packed {
            Some(_) => {
                ledger.update(entry);
                ledger.note_record(self);
            }
            // The member's key is new with each measurement. Without a packed bundle, only the key
            // in the roster says which enclave to expect.
            None if entry.credentials.key != known.credentials.key => {
                let advice =
                    "it is not the enclave that the roster lists; sync where it was packed";
                return Err(Error::Untrusted(advice.into()));
            }
            // The record is adopted only at this point, when there is a mark of the member's state.
            // Without a mark, a packed enclave would count as new.
            None => _ = super::records::adopt_record(home, ledger, self.name())?,
        }
        Ok(())
    }

    /// Finds out what the member holds. It is asked only for the fingerprints that are not in
    /// `known`.
    pub fn take_inventory(&mut self, known: &Wanted) -> Result<()> {
        let ClusterAnswer::Inventory(inventory) =
            self.session.cluster(ClusterRequest::Inventory)?
        else {
            return Err(Error::unexpected());
        };
        let mut holds = Holdings::new();
        for (item, digest) in inventory {
            let mut known = versions(known, &item).iter().chain(self.holds.get(&item));
            let fingerprint = match (&item, known.find(|it| it.digest == digest)) {
                (_, Some(known)) => known.fingerprint,
                (Item::Key(label), None) => self.session.key_info(label)?.fingerprint(),
                _ => Digest::default(),
            };
            holds.insert(item, ItemVersion { digest, fingerprint });
        }
        self.holds = holds;
        Ok(())
    }

    /// Removes an item from the member. A key is deleted only if it is still the one that the
    /// member was seen to hold.
    pub fn remove(&mut self, item: &Item) -> Result<()> {
        match (item, self.holds.get(item)) {
            (Item::Grant(caller), Some(_)) => {
                self.session.command(Request::Revoke(caller.clone()))?
            }
            (Item::Key(label), Some(held)) => {
                let key = KeyRef { label: label.clone(), fingerprint: Some(held.fingerprint) };
                self.session.delete_key(key)?;
            }
            _ => return Ok(()),
        }
        self.holds.remove(item);
        Ok(())
    }

    /// Returns once the roster is sealed, and a rollback past it would be noticed. Gives whether the
    /// member has restarted for it.
    pub fn send_roster(&mut self, roster: Signed<Roster>) -> Result<bool> {
        let answer = self.session.cluster(ClusterRequest::Roster(roster))?;
        let restarts = matches!(answer, ClusterAnswer::Restarting);
        if restarts {
            self.session.await_end();
            self.session = self.enclave.open(Opening::Routine)?;
        }
        self.confirm().map(|()| restarts)
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.enclave.confirm(&mut self.session, false).map(drop)
    }
}
