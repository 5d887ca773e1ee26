//! How each member on another host was packed, and where it runs. The ledger carries these records,
//! so that an owner's machine that is restored from a backup can start and upgrade members that
//! were packed after the backup.

use std::collections::BTreeMap;

use donjon_local_files::{Home, Turn};
use donjon_protocol::encoding::encode;
use donjon_protocol::identity::Name;
use donjon_session::Result;
use donjon_session::record::{Location, Packed, Record, load_roster};
use minicbor::{Decode, Encode};

use super::ledger::Ledger;
use super::{ClusterOwner, LedgerFile, MemberConnection, known_roster};

#[derive(Clone, Default, Encode, Decode)]
#[cbor(transparent)]
pub struct Records(#[n(0)] BTreeMap<Name, NotedRecord>);

#[derive(Clone, Encode, Decode)]
struct NotedRecord {
    /// By the history's clock.
    #[n(0)]
    time: u64,
    #[n(1)]
    record: Record,
}

fn serial(record: &Record) -> Option<u64> {
    record.packed.as_ref().map(|packed| packed.serial)
}

fn is_remote(record: &Record) -> bool {
    matches!(record.place, Location::Served(_) | Location::Connected(_))
}

impl Records {
    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, noted)| self.insert(name, noted.clone()));
    }

    pub fn retain(&mut self, is_member: impl Fn(&Name) -> bool) {
        self.0.retain(|name, _| is_member(name));
    }

    fn insert(&mut self, name: &Name, noted: NotedRecord) {
        let rank = |it: &NotedRecord| (serial(&it.record), it.time);
        if self.0.get(name).is_none_or(|known| rank(known) < rank(&noted)) {
            self.0.insert(name.clone(), noted);
        }
    }
}

impl Ledger {
    /// Notes the bundle that the member was found to run, if that was packed here.
    pub fn note_record(&mut self, connection: &MemberConnection) {
        let (name, own) = (connection.name(), &connection.enclave.record);
        let Some(packed) =
            connection.enclave.packed_as(&connection.session).filter(|_| is_remote(own))
        else {
            return;
        };
        // A label for hardware is large, and can be made again from the rest.
        let packed = Some(Packed { label: Vec::new().into(), ..packed.clone() });
        let record = Record { packed, superseded: None, ..own.clone() };
        if self.records.0.get(name).is_none_or(|known| encode(&known.record) != encode(&record)) {
            self.records.insert(name, NotedRecord { time: self.history.tick(), record });
        }
    }

    /// The record of a member, unless the roster lists a later bundle than the record has.
    pub fn record_of(&self, name: &Name) -> Option<&Record> {
        let (member, noted) = (self.roster.member(name)?, self.records.0.get(name)?);
        (serial(&noted.record) >= Some(member.serial)).then_some(&noted.record)
    }
}

/// Replaces this machine's record of a member with the ledger's, if the ledger's is newer. Gives
/// whether it did.
pub(super) fn adopt_record(home: &Home, ledger: &Ledger, name: &Name) -> Result<bool> {
    let Some(noted @ Record { packed: Some(packed), .. }) = ledger.record_of(name) else {
        return Ok(false);
    };
    let is_outdated = || -> Result<bool> {
        let Some(own) = Record::load(home, name)? else { return Ok(false) };
        // Another enclave here may have the member's name.
        let is_member = load_roster(home, name, &packed.identity.owner)?
            .map_or(own.packed.is_none() && own.place == noted.place, |known| {
                known.cluster == ledger.roster.cluster
            });
        Ok(is_member && own.token.is_none() && is_remote(&own) && serial(&own) < serial(noted))
    };
    if !is_outdated()? {
        return Ok(false);
    }
    // Another command may be changing the record, or have changed it since it was read.
    match Turn::try_take(home, name)? {
        Some(_turn) if is_outdated()? => noted.save(home, name).map(|()| true),
        _ => Ok(false),
    }
}

/// Call this before a member is started or upgraded. If the member has not answered since this
/// machine learnt of it, its record has no bundle yet.
pub fn recover_record(owner: &dyn ClusterOwner, name: &Name) -> Result<()> {
    let Some((_, roster)) = known_roster(owner, name)? else { return Ok(()) };
    adopt_record(owner.home(), &LedgerFile::load(owner.home(), &roster)?.ledger, name).map(drop)
}
